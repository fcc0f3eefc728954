//! A timeline in Perfetto's protobuf format, written as the events are read.
//!
//! Each thread has a track of calls, and beside it one of states and one of marker ranges.
//! Recordings share wall-clock time, and each host's process ids are moved to a range of their own.

mod schema;

use std::io::Write;

use anyhow::Result;
use prost::encoding::message::encode;
use rocprofsys_common::control::MAX_PIDS;
use rocprofsys_common::event::{Wait, flag, kind};
use rocprofsys_common::task::state;
use rustc_hash::{FxHashMap, FxHashSet};
use schema::{Annotation, COUNTER, INSTANT, Packet, SLICE_BEGIN, SLICE_END, Track, TrackEvent};

use crate::analysis::describe::{self, STATE_NAMES};
use crate::analysis::hsa::Hsa;
use crate::analysis::index::Index;
use crate::analysis::markers::{Marked, Markers};
use crate::analysis::pairing::Pairing;
use crate::recording::{Event, Recording};
use crate::text::hex;

/// The kinds of track. Each is numbered by a tid, a pid or a counter of its own.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
enum Lane {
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

struct Timeline<'a> {
    index: &'a Index<'a>,
    /// This recording's number among those merged.
    host: u32,
    declared: FxHashSet<u64>,
    flows: u64,
    /// When each row of overlapping ranges is free.
    rows: FxHashMap<u32, Vec<u64>>,
    numa_bytes: FxHashMap<u32, u64>,
}

pub fn write(recordings: &[Recording], out: &mut impl Write) -> Result<()> {
    for (host, recording) in (0..).zip(recordings) {
        let index = &Index::new(recording);
        let (declared, rows, numa_bytes) = Default::default();
        let (mut timeline, mut bytes) =
            (Timeline { index, host, declared, flows: 0, rows, numa_bytes }, Vec::new());
        let (mut pairing, mut markers, mut hsa) =
            (Pairing::default(), Markers::new(index), Hsa::new(index));
        timeline.declare_threads(recordings.len() > 1, &mut bytes);
        out.write_all(&std::mem::take(&mut bytes))?;
        recording.stream_events(out, |event, out| {
            if event.is_call() {
                pairing.call(event);
                match markers.call(event) {
                    Some(marked) => timeline.marker(event, marked, &markers, out),
                    None if event.header.flags & flag::RETURNS == 0 => {
                        timeline.call(event, None, None, out)
                    }
                    None => {}
                }
            } else if let Some(wait) = event.wait() {
                timeline.wait(event, wait, out);
            } else if event.header.kind == kind::RETURN {
                for open in pairing.returned(event) {
                    markers.returned(open.event(), event);
                    timeline.call(open.event(), Some(event), Some(event.header.time), out);
                    if let Some(outstanding) =
                        hsa.returned(open.event(), event, &mut markers.ranges[0])
                    {
                        timeline.count(Lane::HsaMemory, event, outstanding, out);
                    }
                }
            }
        })?;
        timeline.finish(&pairing, &markers, &mut bytes);
        out.write_all(&bytes)?;
    }
    Ok(())
}

impl Timeline<'_> {
    fn uuid(&self, lane: Lane, number: u32) -> u64 {
        u64::from(self.host) << 40 | (lane as u64) << 32 | u64::from(number)
    }

    fn id(&self, pid: u32) -> u32 {
        self.host * MAX_PIDS + pid
    }

    fn declare(&self, track: Track, out: &mut Vec<u8>) {
        encode(1, &Packet { track_descriptor: Some(track), ..Packet::default() }, out);
    }

    fn declare_threads(&mut self, with_host: bool, out: &mut Vec<u8>) {
        for process in self.index.facts.processes.values() {
            let prefix = if with_host {
                format!("{} {}: ", self.index.origin.host, process.pid)
            } else {
                String::new()
            };
            let described = schema::Process {
                pid: self.id(process.pid),
                process_name: format!("{prefix}{}", process.command),
            };
            self.declare(
                Track {
                    uuid: self.uuid(Lane::Process, process.pid),
                    process: Some(described),
                    ..Track::default()
                },
                out,
            );
        }
        for thread in &self.index.threads {
            let (uuid, described) = (
                self.uuid(Lane::Calls, thread.tid),
                schema::Thread {
                    pid: self.id(thread.pid),
                    tid: self.id(thread.tid),
                    thread_name: thread.name.clone(),
                },
            );
            if self.declared.insert(uuid) {
                self.declare(Track { uuid, thread: Some(described), ..Track::default() }, out);
            }
        }
    }

    /// A track below a process, declared when it is first used.
    fn track(&mut self, lane: Lane, pid: u32, number: u32, out: &mut Vec<u8>) -> u64 {
        let uuid = self.uuid(lane, number);
        if self.declared.insert(uuid) {
            let thread = self
                .index
                .thread_at(number, u64::MAX)
                .map_or("", |thread| &self.index.threads[thread].name);
            let name = match lane {
                Lane::States => format!("{thread} {number} state"),
                Lane::Ranges => format!("{thread} {number} ranges"),
                Lane::Overlapping => "overlapping ranges".into(),
                Lane::HsaMemory => "HSA pool memory".into(),
                Lane::NumaMemory => "libnuma memory".into(),
                Lane::Losses => format!("not recorded on {}", self.index.origin.host),
                Lane::Process | Lane::Calls => format!("thread {number}"),
            };
            let counter = matches!(lane, Lane::HsaMemory | Lane::NumaMemory)
                .then_some(schema::Counter { unit: 3 });
            self.declare(
                Track {
                    uuid,
                    name: Some(name),
                    parent_uuid: (pid != 0).then(|| self.uuid(Lane::Process, pid)),
                    counter,
                    ..Track::default()
                },
                out,
            );
        }
        uuid
    }

    fn emit(&self, track: u64, kind: u32, time: u64, event: TrackEvent, out: &mut Vec<u8>) {
        let timestamp = Some(
            self.index
                .origin
                .started_unix_ns
                .wrapping_add(time)
                .wrapping_sub(self.index.origin.started),
        );
        let track_event = Some(TrackEvent { r#type: Some(kind), track_uuid: Some(track), ..event });
        encode(
            1,
            &Packet {
                timestamp,
                trusted_packet_sequence_id: Some(self.host + 1),
                track_event,
                track_descriptor: None,
            },
            out,
        );
    }

    /// A slice, or without an end an instant.
    fn slice(
        &self,
        track: u64,
        start: u64,
        end: Option<u64>,
        event: TrackEvent,
        out: &mut Vec<u8>,
    ) {
        self.emit(track, if end.is_some() { SLICE_BEGIN } else { INSTANT }, start, event, out);
        end.into_iter().for_each(|end| {
            self.emit(track, SLICE_END, end.max(start), TrackEvent::default(), out)
        });
    }

    fn count(&mut self, lane: Lane, event: Event, bytes: u64, out: &mut Vec<u8>) {
        let track = self.track(lane, event.header.pid, event.header.pid, out);
        self.emit(
            track,
            COUNTER,
            event.header.time,
            TrackEvent { counter_value: Some(bytes), ..TrackEvent::default() },
            out,
        );
    }

    fn call(&mut self, call: Event, done: Option<Event>, end: Option<u64>, out: &mut Vec<u8>) {
        let (header, described) = (call.header, describe::call(self.index, call, done, 0));
        let change = match described.function.as_str() {
            "numa_free" => Some(call.argument(1).wrapping_neg()),
            _ if done.is_none_or(|done| done.word(1) == 0) => None,
            "numa_realloc" => Some(call.argument(2).wrapping_sub(call.argument(1))),
            name => name.starts_with("numa_alloc").then(|| call.argument(0)),
        };
        if let Some(change) = change {
            let bytes = self.numa_bytes.entry(header.pid).or_default();
            *bytes = bytes.saturating_add_signed(change as i64);
            self.count(Lane::NumaMemory, done.unwrap_or(call), self.numa_bytes[&header.pid], out);
        }
        let arguments = described
            .arguments
            .into_iter()
            .map(|argument| (argument.name, argument.value))
            .chain(described.result.map(|result| ("return".into(), result)));
        let debug_annotations =
            arguments.map(|(name, string_value)| Annotation { name, string_value }).collect();
        let track = self.track(Lane::Calls, header.pid, header.tid, out);
        self.slice(
            track,
            header.time,
            end,
            TrackEvent { debug_annotations, ..named(described.function) },
            out,
        );
    }

    fn marker(&mut self, event: Event, marked: Marked, markers: &Markers, out: &mut Vec<u8>) {
        let header = event.header;
        let (name, lane, number, start, end) = match marked {
            Marked::Point { name } => (name, Lane::Ranges, header.tid, header.time, None),
            Marked::Range { name, tid, start, nested: true } => {
                (name, Lane::Ranges, tid, start, Some(header.time))
            }
            Marked::Range { name, start, .. } => {
                let rows = self.rows.entry(header.pid).or_default();
                let row = rows.iter().position(|&free| free <= start).unwrap_or(rows.len());
                rows.resize(rows.len().max(row + 1), 0);
                rows[row] = header.time;
                (
                    name,
                    Lane::Overlapping,
                    (row as u32).wrapping_mul(MAX_PIDS) + header.pid,
                    start,
                    Some(header.time),
                )
            }
        };
        let track = self.track(lane, header.pid, number, out);
        self.slice(track, start, end, named(markers.ranges[name].name.clone()), out);
    }

    fn wait_name(&self, pid: u32, state: u32, address: u64, place: u64) -> String {
        if !state::is_futex(state) {
            return STATE_NAMES.get(state as usize).unwrap_or(&"").to_string();
        }
        let kind = self.index.primitive(pid, address, place, state == state::LOCK);
        let variable = self
            .index
            .name(pid, address)
            .map(|name| kind.variable(&name.symbol, name.offset, address));
        format!("{} {}", kind.name(), variable.unwrap_or_else(|| hex(kind.object(address))))
    }

    fn wait(&mut self, event: Event, wait: &Wait, out: &mut Vec<u8>) {
        let (header, state) = (event.header, u32::from(event.header.code));
        let (start, woken) =
            (header.time.saturating_sub(wait.duration), header.time.saturating_sub(wait.runnable));
        let (track, name) = (
            self.track(Lane::States, header.pid, header.tid, out),
            self.wait_name(header.pid, state, wait.address, wait.place),
        );
        self.emit(track, SLICE_BEGIN, start, named(name.clone()), out);
        let waker = self.index.thread_at(wait.waker, woken).map(|waker| self.index.threads[waker]);
        self.flows += 1;
        let flow = waker.map(|_| u64::from(self.host) << 48 | self.flows);
        if let Some(waker) = waker {
            let theirs = self.track(Lane::Calls, waker.pid, waker.tid, out);
            self.slice(
                theirs,
                woken.saturating_sub(1),
                None,
                TrackEvent { flow_id: flow, ..named(format!("wakes from {name}")) },
                out,
            );
        }
        if state != state::RUNNABLE && wait.runnable > 0 {
            self.slice(
                track,
                woken,
                Some(header.time),
                TrackEvent { terminating_flow_id: flow, ..named("runnable".into()) },
                out,
            );
        }
        self.emit(track, SLICE_END, header.time, TrackEvent::default(), out);
    }

    /// Adds what was still going on at the end, and what is missing.
    fn finish(&mut self, pairing: &Pairing, markers: &Markers, out: &mut Vec<u8>) {
        let (index, until) = (self.index, self.index.facts.until);
        for thread in index.threads.iter().filter(|thread| thread.ended == 0) {
            pairing
                .around(thread.pid, thread.tid)
                .for_each(|open| self.call(open.event(), None, Some(until), out));
            if thread.state > state::RUNNABLE {
                let track = self.track(Lane::States, thread.pid, thread.tid, out);
                self.slice(
                    track,
                    thread.since,
                    Some(until),
                    named(self.wait_name(thread.pid, thread.state, thread.address, thread.place)),
                    out,
                );
            }
        }
        for (tid, name, start) in markers.still_open() {
            if let Some(thread) = index.thread_at(tid, start).map(|thread| index.threads[thread]) {
                let track = self.track(Lane::Ranges, thread.pid, tid, out);
                self.slice(
                    track,
                    start,
                    Some(index.end_of(thread)),
                    named(markers.ranges[name].name.clone()),
                    out,
                );
            }
        }
        for missed in &index.facts.missed {
            let (track, lost) =
                (self.track(Lane::Losses, 0, 0, out), missed.events.values().sum::<u64>());
            self.slice(
                track,
                missed.since,
                Some(missed.until),
                named(format!("{lost} events lost")),
                out,
            );
        }
        for gap in &index.facts.gaps {
            let track = self.track(Lane::Losses, gap.pid, gap.pid, out);
            self.slice(
                track,
                gap.start_ns,
                Some(gap.end_ns.unwrap_or(until)),
                named(gap.reason.clone()),
                out,
            );
        }
    }
}

fn named(name: String) -> TrackEvent {
    TrackEvent { name: Some(name), ..TrackEvent::default() }
}
