//! Each lock's waits: how long they took, who waited and who held it. Times and counts are exact.

mod contention;
mod futex;
mod holds;
mod row;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use contention::contention;
use futex::{Futex, Source, Sum};
pub use holds::Holds;
use itertools::Itertools;
use rocprofsys_common::event::{Header, Wait};
use rocprofsys_common::task::state;
use rocprofsys_proto::{Finding, Lock, ThreadFact, ThreadState};
use rustc_hash::FxHashMap;

use super::index::Index;
use super::primitive::{GIL_VARIABLE, Primitive};
use crate::recording::Event;

const MOST_FINDINGS: usize = 5;

/// The time that a thread's recorded waits explain.
#[derive(Clone, Copy, Default)]
pub struct Explained {
    pub on_locks_ns: u64,
    pub lock_shaped_ns: u64,
}

pub struct Locks<'a> {
    index: &'a Index<'a>,
    /// By process and address.
    futexes: FxHashMap<(u32, u64), Futex>,
    snapshot: FxHashMap<u32, &'a ThreadState>,
    /// By position in the index.
    last_wake: Vec<u64>,
    pub explained: Vec<Explained>,
}

/// What the programmer would call one lock. It may hold several futexes, or have had no wait.
struct Object {
    kind: Primitive,
    futexes: Vec<Futex>,
}

struct Waiter {
    pid: u32,
    /// By position in the index.
    thread: Option<usize>,
    source: Source,
    state: u32,
}

/// A lock's name in a sentence.
pub fn title(kind: &str, name: &str, address: &str) -> String {
    match (kind, name) {
        ("gil", _) => "Python's GIL".into(),
        ("join", _) => "a thread to exit".into(),
        (_, "") => format!("the {kind} at {address}"),
        _ => format!("`{name}`"),
    }
}

pub fn name_or_address(lock: &Lock) -> &str {
    if lock.name.is_empty() { &lock.address } else { &lock.name }
}

/// A short name for a row or a frame, such as `mutex ledger`.
pub fn label(lock: &Lock) -> String {
    match lock.kind.as_str() {
        "gil" => lock.name.clone(),
        kind => format!("{kind} {}", name_or_address(lock)),
    }
}

impl<'a> Locks<'a> {
    pub fn new(index: &'a Index) -> Self {
        let seen = index.facts.snapshots.last().into_iter().flat_map(|last| &last.threads);
        let steady = seen.filter(|thread| thread.steady);
        Self {
            index,
            futexes: FxHashMap::default(),
            snapshot: steady.map(|thread| (thread.tid, thread)).collect(),
            last_wake: vec![0; index.threads.len()],
            explained: vec![Explained::default(); index.threads.len()],
        }
    }

    pub fn waited(&mut self, event: Event, wait: &Wait) {
        let Header { time, pid, tid, code, .. } = *event.header;
        if !state::is_futex(code.into()) {
            return;
        }
        let thread = self.index.thread_at(tid, time);
        let waker = self.index.thread_at(wait.waker, time);
        if let Some(thread) = thread {
            self.last_wake[thread] = time;
        }
        let waiter = Waiter { pid, thread, source: Source::Place(wait.place), state: code.into() };
        let futex = self.add_wait(waiter, wait.address, wait.duration);
        let mut held = Sum { waits: 1, ns: wait.duration };
        // A thread that wants the GIL polls for it, and whoever at last lets go held it all along.
        if let Some(unanswered) = &mut futex.unanswered {
            held.ns += unanswered.remove(&tid).unwrap_or(0);
            if wait.waker == 0 {
                unanswered.insert(tid, held.ns);
            }
        }
        if wait.waker != 0 {
            futex.holders.add(Source::Place(wait.waker_place), waker, held);
        } else if wait.owner != 0 {
            *futex.owners.entry(wait.owner).or_default() += held;
        }
    }

    /// The locks, worst first, and the findings about them.
    pub fn finish(&mut self, holds: &Holds) -> (Vec<Lock>, Vec<Finding>) {
        self.add_waits_without_events();
        // A missing unlock would make one hold of two.
        let has_all_calls = !self.index.lost_calls_or_returns();
        let mut rows = Vec::new();
        for ((pid, address), object) in self.take_objects(holds) {
            let mut lock = self.row(pid, address, &object);
            if let Some(held) = holds.locks.get(&(pid, address)) {
                lock.acquisitions = Some(held.acquisitions);
                (lock.hold_ns, lock.hold_max_ns) = held.ns.filter(|_| has_all_calls).unzip();
            }
            let sides = object.futexes.iter().flat_map(|futex| [&futex.waiters, &futex.holders]);
            let users = sides.flat_map(|side| side.threads.keys().copied());
            let finding = object.kind.is_lock().then(|| contention(self.index, &lock, users));
            rows.push((object.kind, lock, finding.flatten()));
        }
        rows.sort_by_cached_key(|(kind, lock, _)| {
            let is_unknown = *kind == Primitive::Futex;
            Reverse((lock.waits > 0, kind.is_lock(), is_unknown, lock.wait_ns, lock.hold_ns))
        });
        let findings = rows.iter_mut().filter_map(|(.., finding)| finding.take());
        let findings = findings.take(MOST_FINDINGS).collect();
        (rows.into_iter().map(|(_, lock, _)| lock).collect(), findings)
    }

    fn futex(&mut self, pid: u32, address: u64) -> &mut Futex {
        self.futexes.entry((pid, address)).or_insert_with(|| {
            let is_gil = self.index.symbol(pid, address) == GIL_VARIABLE;
            Futex { address, unanswered: is_gil.then(FxHashMap::default), ..Futex::default() }
        })
    }

    fn add_wait(&mut self, waiter: Waiter, address: u64, ns: u64) -> &mut Futex {
        let lock_shaped_ns = if waiter.state == state::LOCK { ns } else { 0 };
        if let Some(thread) = waiter.thread {
            self.explained[thread].lock_shaped_ns += lock_shaped_ns;
        }
        let futex = self.futex(waiter.pid, address);
        let sum = Sum { waits: 1, ns };
        futex.total += sum;
        futex.lock_shaped_ns += lock_shaped_ns;
        futex.durations.add(ns);
        futex.waiters.add(waiter.source, waiter.thread, sum);
        futex
    }

    /// Those still in progress, and those that were lost.
    fn add_waits_without_events(&mut self) {
        let index = self.index;
        for (position, thread) in index.threads.iter().enumerate() {
            let has_woken = thread.ended != 0 || self.last_wake[position] > thread.since;
            if state::is_futex(thread.state) && !has_woken {
                self.add_wait_in_progress(position, thread);
            }
        }
        for lost in index.facts.missed.iter().flat_map(|missed| &missed.waits) {
            self.futex(lost.pid, lost.address).total += Sum { waits: lost.waits, ns: lost.wait_ns };
        }
    }

    fn add_wait_in_progress(&mut self, position: usize, thread: &ThreadFact) {
        let index = self.index;
        let seen = self.snapshot.get(&thread.tid).copied();
        let source = seen.map_or(Source::Place(thread.place), |_| Source::Snapshot(thread.tid));
        let waiter =
            Waiter { pid: thread.pid, thread: Some(position), source, state: thread.state };
        let ns = index.facts.until.saturating_sub(thread.since);
        let futex = self.add_wait(waiter, thread.address, ns);
        futex.in_progress += 1;
        if let Some(owner) = seen.and_then(|seen| seen.waits_on.as_ref()?.owner_tid) {
            let position = index.thread_at(owner, index.facts.until);
            futex.holders.add(Source::Snapshot(owner), position, Sum { waits: 1, ns });
        }
    }

    /// By process and address.
    fn take_objects(&mut self, holds: &Holds) -> BTreeMap<(u32, u64), Object> {
        let mut objects = BTreeMap::new();
        let mut gils = FxHashMap::default();
        let futexes = std::mem::take(&mut self.futexes);
        for ((pid, _), futex) in futexes.into_iter().sorted_by_key(|(key, _)| *key) {
            let kind = self.kind(pid, &futex, holds);
            let address = match kind {
                Primitive::Gil => *gils.entry(pid).or_insert(kind.object(futex.address)),
                _ => kind.object(futex.address),
            };
            for (&thread, sum) in futex.waiters.threads.iter().filter(|_| kind.is_lock()) {
                self.explained[thread].on_locks_ns += sum.ns;
            }
            let object = Object { kind, futexes: Vec::new() };
            objects.entry((pid, address)).or_insert(object).futexes.push(futex);
        }
        for (&key, held) in &holds.locks {
            objects.entry(key).or_insert(Object { kind: held.kind, futexes: Vec::new() });
        }
        objects
    }

    /// From the stack with the most waiting.
    fn kind(&self, pid: u32, futex: &Futex, holds: &Holds) -> Primitive {
        let (index, address) = (self.index, futex.address);
        let lock_shaped = futex.lock_shaped_ns * 2 > futex.total.ns;
        let with_stacks = futex.waiters.sources.iter().filter(|(source, _)| match source {
            Source::Place(place) => !index.seen_at(*place).is_empty(),
            Source::Snapshot(_) => true,
        });
        let kind = match with_stacks.max_by_key(|(_, sum)| sum.ns).map(|(source, _)| *source) {
            Some(Source::Snapshot(tid)) => {
                Primitive::of(&self.snapshot[&tid].stack, lock_shaped, index.symbol(pid, address))
            }
            Some(Source::Place(place)) => index.primitive(pid, address, place, lock_shaped),
            None => index.primitive(pid, address, index.any_place_of(pid, address), lock_shaped),
        };
        match kind {
            // Python's locks are semaphores.
            Primitive::Semaphore if futex.is_taken_in_turns() => Primitive::Mutex,
            Primitive::Futex => holds.locks.get(&(pid, address)).map_or(kind, |held| held.kind),
            _ => kind,
        }
    }
}
