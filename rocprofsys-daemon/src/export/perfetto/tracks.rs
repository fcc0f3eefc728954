//! One recording's tracks, and the packets that put things on them.

use prost::encoding::message::encode;
use rocprofsys_common::control::MAX_PIDS;
use rustc_hash::FxHashSet;

use super::schema::{self, COUNTER, INSTANT, Packet, SLICE_BEGIN, SLICE_END, Track, TrackEvent};
use crate::analysis::index::Index;

const UNIT_BYTES: u32 = 3;

/// The kinds of track. Each is numbered by a tid, a pid or a counter of its own.
#[derive(Clone, Copy)]
pub enum Lane {
    Process = 1,
    Calls,
    States,
    Ranges,
    /// Ranges that may overlap, on as many rows as that takes.
    Overlapping,
    HsaMemory,
    NumaMemory,
    Losses,
}

pub struct Tracks<'a> {
    index: &'a Index<'a>,
    /// This recording's number among those merged.
    host: u32,
    declared: FxHashSet<u64>,
    flows: u64,
    /// Packets not yet written.
    pub bytes: Vec<u8>,
}

impl<'a> Tracks<'a> {
    /// Declares every process and thread.
    pub fn new(index: &'a Index, host: u32, is_merged: bool) -> Self {
        let mut tracks =
            Self { index, host, declared: FxHashSet::default(), flows: 0, bytes: Vec::new() };
        let moved = |id: u32| (host * MAX_PIDS).wrapping_add(id);
        for process in index.facts.processes.values() {
            let process_name = match is_merged {
                true => format!("{} {}: {}", index.origin.host, process.pid, process.command),
                false => process.command.clone(),
            };
            let uuid = tracks.uuid(Lane::Process, process.pid);
            let process = Some(schema::Process { pid: moved(process.pid), process_name });
            tracks.declare(Track { uuid, process, ..Track::default() });
        }
        for thread in &index.threads {
            let uuid = tracks.uuid(Lane::Calls, thread.tid);
            let thread_name = thread.name.clone();
            let thread =
                schema::Thread { pid: moved(thread.pid), tid: moved(thread.tid), thread_name };
            if tracks.declared.insert(uuid) {
                tracks.declare(Track { uuid, thread: Some(thread), ..Track::default() });
            }
        }
        tracks
    }

    /// A track below a process, declared when it is first used.
    pub fn get(&mut self, lane: Lane, pid: u32, number: u32) -> u64 {
        let uuid = self.uuid(lane, number);
        if self.declared.insert(uuid) {
            let is_counter = matches!(lane, Lane::HsaMemory | Lane::NumaMemory);
            self.declare(Track {
                uuid,
                name: Some(self.name(lane, number)),
                parent_uuid: (pid != 0).then(|| self.uuid(Lane::Process, pid)),
                counter: is_counter.then_some(schema::Counter { unit: UNIT_BYTES }),
                ..Track::default()
            });
        }
        uuid
    }

    pub fn new_flow(&mut self) -> u64 {
        self.flows += 1;
        u64::from(self.host) << 48 | self.flows
    }

    pub fn begin(&mut self, track: u64, time: u64, event: TrackEvent) {
        self.emit(track, SLICE_BEGIN, time, event);
    }

    pub fn end(&mut self, track: u64, time: u64) {
        self.emit(track, SLICE_END, time, TrackEvent::default());
    }

    /// A slice, or without an end an instant.
    pub fn slice(&mut self, track: u64, start: u64, end: Option<u64>, event: TrackEvent) {
        let Some(end) = end else { return self.emit(track, INSTANT, start, event) };
        self.begin(track, start, event);
        self.end(track, end.max(start));
    }

    pub fn count(&mut self, lane: Lane, pid: u32, time: u64, bytes: u64) {
        let track = self.get(lane, pid, pid);
        let event = TrackEvent { counter_value: Some(bytes), ..TrackEvent::default() };
        self.emit(track, COUNTER, time, event);
    }

    fn uuid(&self, lane: Lane, number: u32) -> u64 {
        u64::from(self.host) << 40 | (lane as u64) << 32 | u64::from(number)
    }

    fn name(&self, lane: Lane, number: u32) -> String {
        let thread = self.index.thread_at(number, u64::MAX);
        let thread = thread.map_or("", |position| &self.index.threads[position].name);
        match lane {
            Lane::States => format!("{thread} {number} state"),
            Lane::Ranges => format!("{thread} {number} ranges"),
            Lane::Overlapping => "overlapping ranges".into(),
            Lane::HsaMemory => "HSA pool memory".into(),
            Lane::NumaMemory => "libnuma memory".into(),
            Lane::Losses => format!("not recorded on {}", self.index.origin.host),
            Lane::Process | Lane::Calls => format!("thread {number}"),
        }
    }

    fn declare(&mut self, track: Track) {
        encode(1, &Packet { track_descriptor: Some(track), ..Packet::default() }, &mut self.bytes);
    }

    fn emit(&mut self, track: u64, kind: u32, time: u64, event: TrackEvent) {
        let origin = self.index.origin;
        let packet = Packet {
            timestamp: Some(origin.started_unix_ns.wrapping_add(time).wrapping_sub(origin.started)),
            trusted_packet_sequence_id: Some(self.host + 1),
            track_event: Some(TrackEvent { r#type: Some(kind), track_uuid: Some(track), ..event }),
            track_descriptor: None,
        };
        encode(1, &packet, &mut self.bytes);
    }
}
