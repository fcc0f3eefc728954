//! A timeline in Perfetto's protobuf format, written as the events are read.
//!
//! Each thread has a track of calls, and beside it one of states and one of marker ranges.
//! Recordings share wall-clock time, and each host's process ids are moved to a range of their own.

mod schema;
mod tracks;

use std::io::Write;

use anyhow::Result;
use rocprofsys_common::control::MAX_PIDS;
use rocprofsys_common::event::{Header, Wait, flag, kind};
use rocprofsys_common::task::state;
use rustc_hash::FxHashMap;
use schema::{Annotation, TrackEvent};
use tracks::{Lane, Tracks};

use crate::analysis::describe::{self, state_name};
use crate::analysis::hsa::Hsa;
use crate::analysis::index::Index;
use crate::analysis::markers::{Marked, Markers};
use crate::analysis::pairing::Pairing;
use crate::recording::{Event, Recording};
use crate::text::hex;

struct Timeline<'a> {
    index: &'a Index<'a>,
    tracks: Tracks<'a>,
    pairing: Pairing,
    markers: Markers<'a>,
    hsa: Hsa<'a>,
    /// By process: when each row of overlapping ranges is free.
    rows: FxHashMap<u32, Vec<u64>>,
    numa_bytes: FxHashMap<u32, u64>,
}

pub fn write(recordings: &[Recording], out: &mut impl Write) -> Result<()> {
    for (host, recording) in (0..).zip(recordings) {
        let index = &Index::new(recording);
        let mut timeline = Timeline {
            index,
            tracks: Tracks::new(index, host, recordings.len() > 1),
            pairing: Pairing::default(),
            markers: Markers::new(index),
            hsa: Hsa::new(index),
            rows: FxHashMap::default(),
            numa_bytes: FxHashMap::default(),
        };
        recording.stream_events(out, |event, bytes| {
            timeline.add(event);
            bytes.append(&mut timeline.tracks.bytes);
        })?;
        timeline.add_the_unfinished();
        timeline.add_the_missing();
        out.write_all(&timeline.tracks.bytes)?;
    }
    Ok(())
}

impl Timeline<'_> {
    fn add(&mut self, event: Event) {
        let header = event.header;
        if event.is_call() {
            self.pairing.call(event);
            match self.markers.call(event) {
                Some(marked) => self.marker(header, marked),
                None if header.flags & flag::RETURNS == 0 => self.call(event, None, None),
                None => {}
            }
        } else if let Some(wait) = event.wait() {
            self.wait(header, wait);
        } else if header.kind == kind::RETURN {
            for open in self.pairing.returned(event) {
                let call = open.event();
                self.markers.returned(call, event);
                self.call(call, Some(event), Some(header.time));
                if let Some(bytes) = self.hsa.returned(call, event, &mut self.markers.ranges[0]) {
                    self.tracks.count(Lane::HsaMemory, header.pid, header.time, bytes);
                }
            }
        }
    }

    fn call(&mut self, call: Event, done: Option<Event>, end: Option<u64>) {
        let Header { time, pid, tid, .. } = *call.header;
        let described = describe::call(self.index, call, done, 0);
        if let Some(change) = numa_change(&described.function, call, done) {
            let bytes = self.numa_bytes.entry(pid).or_default();
            *bytes = bytes.saturating_add_signed(change as i64);
            self.tracks.count(Lane::NumaMemory, pid, done.unwrap_or(call).header.time, *bytes);
        }
        let arguments = described.arguments.into_iter().map(|own| (own.name, own.value));
        let result = described.result.map(|result| ("return".into(), result));
        let annotations =
            arguments.chain(result).map(|(name, string_value)| Annotation { name, string_value });
        let event =
            TrackEvent { debug_annotations: annotations.collect(), ..named(described.function) };
        let track = self.tracks.get(Lane::Calls, pid, tid);
        self.tracks.slice(track, time, end, event);
    }

    fn marker(&mut self, &Header { time, pid, tid, .. }: &Header, marked: Marked) {
        let (name, start, end) = match marked {
            Marked::Point { name } => (name, time, None),
            Marked::Range { name, start, .. } => (name, start, Some(time)),
        };
        let track = match marked {
            Marked::Range { nested: false, .. } => self.free_row(pid, start, time),
            _ => self.tracks.get(Lane::Ranges, pid, tid),
        };
        self.tracks.slice(track, start, end, named(self.markers.ranges[name].name.clone()));
    }

    fn free_row(&mut self, pid: u32, start: u64, end: u64) -> u64 {
        let rows = self.rows.entry(pid).or_default();
        let row = rows.iter().position(|&free| free <= start).unwrap_or(rows.len());
        rows.resize(rows.len().max(row + 1), 0);
        rows[row] = end;
        self.tracks.get(Lane::Overlapping, pid, (row as u32).wrapping_mul(MAX_PIDS) | pid)
    }

    fn wait_name(&self, pid: u32, state: u32, address: u64, place: u64) -> String {
        if !state::is_futex(state) {
            return state_name(state).into();
        }
        let kind = self.index.primitive(pid, address, place, state == state::LOCK);
        let variable = self.index.variable(pid, address, kind);
        format!("{} {}", kind.name(), variable.unwrap_or_else(|| hex(kind.object(address))))
    }

    fn wait(&mut self, &Header { time, pid, tid, code, .. }: &Header, wait: &Wait) {
        let name = self.wait_name(pid, code.into(), wait.address, wait.place);
        let woken = time.saturating_sub(wait.runnable);
        let track = self.tracks.get(Lane::States, pid, tid);
        self.tracks.begin(track, time.saturating_sub(wait.duration), named(name.clone()));
        let waker = self.index.thread_at(wait.waker, woken).map(|own| self.index.threads[own]);
        let flow = waker.map(|_| self.tracks.new_flow());
        if let Some(waker) = waker {
            let theirs = self.tracks.get(Lane::Calls, waker.pid, waker.tid);
            let event = TrackEvent { flow_id: flow, ..named(format!("wakes from {name}")) };
            self.tracks.slice(theirs, woken.saturating_sub(1), None, event);
        }
        if u32::from(code) != state::RUNNABLE && wait.runnable > 0 {
            let event = TrackEvent { terminating_flow_id: flow, ..named("runnable".into()) };
            self.tracks.slice(track, woken, Some(time), event);
        }
        self.tracks.end(track, time);
    }

    fn add_the_unfinished(&mut self) {
        let index = self.index;
        let until = Some(index.facts.until);
        let pairing = std::mem::take(&mut self.pairing);
        for thread in index.threads.iter().filter(|thread| thread.ended == 0) {
            for open in pairing.around(thread.pid, thread.tid) {
                self.call(open.event(), None, until);
            }
            if thread.state > state::RUNNABLE {
                let name = self.wait_name(thread.pid, thread.state, thread.address, thread.place);
                let track = self.tracks.get(Lane::States, thread.pid, thread.tid);
                self.tracks.slice(track, thread.since, until, named(name));
            }
        }
        for (tid, name, start) in self.markers.still_open() {
            let Some(position) = index.thread_at(tid, start) else { continue };
            let thread = index.threads[position];
            let track = self.tracks.get(Lane::Ranges, thread.pid, tid);
            let event = named(self.markers.ranges[name].name.clone());
            self.tracks.slice(track, start, Some(index.end_of(thread)), event);
        }
    }

    fn add_the_missing(&mut self) {
        let facts = self.index.facts;
        for missed in &facts.missed {
            let track = self.tracks.get(Lane::Losses, 0, 0);
            let name = format!("{} events lost", missed.events.values().sum::<u64>());
            self.tracks.slice(track, missed.since, Some(missed.until), named(name));
        }
        for gap in &facts.gaps {
            let track = self.tracks.get(Lane::Losses, gap.pid, gap.pid);
            let end = gap.end_ns.or(Some(facts.until));
            self.tracks.slice(track, gap.start_ns, end, named(gap.reason.clone()));
        }
    }
}

/// By how many bytes a libnuma call changed the memory that its process holds.
fn numa_change(function: &str, call: Event, done: Option<Event>) -> Option<u64> {
    match function {
        "numa_free" => Some(call.argument(1).wrapping_neg()),
        _ if done.is_none_or(|done| done.word(1) == 0) => None,
        "numa_realloc" => Some(call.argument(2).wrapping_sub(call.argument(1))),
        name => name.starts_with("numa_alloc").then(|| call.argument(0)),
    }
}

fn named(name: String) -> TrackEvent {
    TrackEvent { name: Some(name), ..TrackEvent::default() }
}
