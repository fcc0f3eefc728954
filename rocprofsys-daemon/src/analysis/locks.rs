//! Each lock's waits: how long they took, who waited and who held it.
//!
//! Times and counts are exact. Each wait names a place, and a place's time is shared out among
//! the stacks that were sampled there, so the ranking of stacks holds however few they are.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use itertools::Itertools;
use rocprofsys_common::event::Wait;
use rocprofsys_common::task::state;
use rocprofsys_proto::{Finding, Lock, PythonShare, StackShare, ThreadShare, ThreadState};
use rustc_hash::FxHashMap;

use super::contention::contention;
use super::holds::Holds;
use super::index::Index;
use super::primitive::{GIL_VARIABLE, Primitive};
use crate::recording::Event;
use crate::text::hex;

const MOST_PYTHON_STACKS: usize = 32;
/// Keeps a float's exponent and five bits more, so a percentile is right to about 2%.
const BUCKET_SHIFT: u32 = 18;

#[derive(Clone, Copy, Default)]
struct Sum {
    waits: u64,
    ns: u64,
}

impl AddAssign for Sum {
    fn add_assign(&mut self, other: Self) {
        (self.waits, self.ns) = (self.waits + other.waits, self.ns + other.ns);
    }
}

/// Where a stack is to be found.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
enum Source {
    Place(u64),
    /// The closing snapshot of this thread.
    Snapshot(u32),
}

/// The waiters or the holders.
#[derive(Default)]
struct Side {
    sources: FxHashMap<Source, Sum>,
    /// By position in the index.
    threads: FxHashMap<usize, Sum>,
}

impl Side {
    fn add(&mut self, source: Option<Source>, thread: Option<usize>, sum: Sum) {
        if let Some(source) = source.filter(|&source| source != Source::Place(0)) {
            *self.sources.entry(source).or_default() += sum;
        }
        if let Some(thread) = thread {
            *self.threads.entry(thread).or_default() += sum;
        }
    }
}

#[derive(Default)]
struct Futex {
    total: Sum,
    lock_shaped_ns: u64,
    in_progress: u64,
    max_ns: u64,
    buckets: FxHashMap<u32, u64>,
    waiters: Side,
    holders: Side,
    /// Waits that timed out, by what the owner field held.
    owners: FxHashMap<u32, Sum>,
    /// For the GIL, each thread's waits that timed out since it was last woken.
    unanswered: Option<FxHashMap<u32, u64>>,
}

/// The time that a thread's recorded waits explain.
#[derive(Clone, Copy, Default)]
pub struct Explained {
    pub on_locks_ns: u64,
    pub lock_shaped_ns: u64,
}

pub struct Locks<'a> {
    index: &'a Index<'a>,
    futexes: FxHashMap<(u32, u64), Futex>,
    snapshot: FxHashMap<u32, &'a ThreadState>,
    /// By position in the index.
    last_wake: Vec<u64>,
    pub explained: Vec<Explained>,
}

pub fn title(kind: &str, name: &str, address: &str) -> String {
    match (kind, name) {
        ("gil", _) => "Python's GIL".into(),
        ("join", _) => "a thread to exit".into(),
        (_, "") => format!("the {kind} at {address}"),
        _ => format!("`{name}`"),
    }
}

/// A short name for a row or a frame, such as `mutex ledger`.
pub fn label(lock: &Lock) -> String {
    match (lock.kind.as_str(), lock.name.as_str()) {
        ("gil", name) => name.into(),
        (kind, "") => format!("{kind} {}", lock.address),
        (kind, name) => format!("{kind} {name}"),
    }
}

impl<'a> Locks<'a> {
    pub fn new(index: &'a Index) -> Self {
        let snapshot =
            index.facts.snapshots.last().into_iter().flat_map(|snapshot| &snapshot.threads);
        Self {
            index,
            futexes: FxHashMap::default(),
            snapshot: snapshot
                .filter(|thread| thread.steady)
                .map(|thread| (thread.tid, thread))
                .collect(),
            last_wake: vec![0; index.threads.len()],
            explained: vec![Explained::default(); index.threads.len()],
        }
    }

    fn futex(&mut self, pid: u32, address: u64) -> &mut Futex {
        self.futexes.entry((pid, address)).or_insert_with(|| {
            let is_gil =
                self.index.name(pid, address).is_some_and(|name| name.symbol == GIL_VARIABLE);
            Futex { unanswered: is_gil.then(FxHashMap::default), ..Futex::default() }
        })
    }

    pub fn waited(&mut self, event: Event, wait: &Wait) {
        let (header, index) = (event.header, self.index);
        if !state::is_futex(header.code.into()) {
            return;
        }
        let (thread, mut sum) =
            (index.thread_at(header.tid, header.time), Sum { waits: 1, ns: wait.duration });
        if let Some(thread) = thread {
            self.last_wake[thread] = header.time;
        }
        let futex = self.add_wait(
            header.pid,
            wait.address,
            header.code.into(),
            Source::Place(wait.place),
            thread,
            wait.duration,
        );
        // A thread that wants the GIL polls for it, and whoever at last lets go held it all along.
        if let Some(unanswered) = &mut futex.unanswered {
            sum.ns += unanswered.remove(&header.tid).unwrap_or(0);
            unanswered.extend((wait.waker == 0).then_some((header.tid, sum.ns)));
        }
        if wait.waker != 0 {
            futex.holders.add(
                Some(Source::Place(wait.waker_place)),
                index.thread_at(wait.waker, header.time),
                sum,
            );
        } else if wait.owner != 0 {
            *futex.owners.entry(wait.owner).or_default() += sum;
        }
    }

    fn add_wait(
        &mut self,
        pid: u32,
        address: u64,
        state: u32,
        source: Source,
        thread: Option<usize>,
        ns: u64,
    ) -> &mut Futex {
        let lock_shaped_ns = if state == state::LOCK { ns } else { 0 };
        if let Some(thread) = thread {
            self.explained[thread].lock_shaped_ns += lock_shaped_ns;
        }
        let (futex, sum) = (self.futex(pid, address), Sum { waits: 1, ns });
        futex.total += sum;
        (futex.lock_shaped_ns, futex.max_ns) =
            (futex.lock_shaped_ns + lock_shaped_ns, futex.max_ns.max(ns));
        *futex.buckets.entry((ns as f32).to_bits() >> BUCKET_SHIFT).or_default() += 1;
        futex.waiters.add(Some(source), thread, sum);
        futex
    }

    /// Adds the waits that have no event: those in progress, and those that were lost.
    fn add_the_rest(&mut self) {
        let index = self.index;
        for (position, thread) in index.threads.iter().enumerate() {
            if !state::is_futex(thread.state)
                || thread.ended != 0
                || self.last_wake[position] > thread.since
            {
                continue;
            }
            let (ns, seen) = (
                index.facts.until.saturating_sub(thread.since),
                self.snapshot.get(&thread.tid).copied(),
            );
            let source = if seen.is_some() {
                Source::Snapshot(thread.tid)
            } else {
                Source::Place(thread.place)
            };
            let futex =
                self.add_wait(thread.pid, thread.address, thread.state, source, Some(position), ns);
            futex.in_progress += 1;
            if let Some(owner) = seen.and_then(|seen| seen.waits_on.as_ref()?.owner_tid) {
                futex.holders.add(
                    Some(Source::Snapshot(owner)),
                    index.thread_at(owner, index.facts.until),
                    Sum { waits: 1, ns },
                );
            }
        }
        for lost in index.facts.missed.iter().flat_map(|missed| &missed.waits) {
            self.futex(lost.pid, lost.address).total += Sum { waits: lost.waits, ns: lost.wait_ns };
        }
    }

    fn kind(&self, pid: u32, address: u64, futex: &Futex, holds: &Holds) -> Primitive {
        let lock_shaped = futex.lock_shaped_ns * 2 > futex.total.ns;
        let has_stack = |source: &Source| !matches!(source, Source::Place(place) if self.index.seen_at(*place).is_empty());
        let chief = futex
            .waiters
            .sources
            .iter()
            .filter(|(source, _)| has_stack(source))
            .max_by_key(|(_, sum)| sum.ns);
        let variable = self.index.name(pid, address).map_or("", |name| &name.symbol);
        let kind = match chief.map(|(source, _)| *source) {
            Some(Source::Snapshot(tid)) => {
                Primitive::of(&self.snapshot[&tid].stack, lock_shaped, variable)
            }
            Some(Source::Place(place)) => self.index.primitive(pid, address, place, lock_shaped),
            None => self.index.primitive(
                pid,
                address,
                self.index.any_place_of(pid, address),
                lock_shaped,
            ),
        };
        // Python's locks are semaphores. One is a lock if those who wait for it also release it.
        let both = futex
            .waiters
            .threads
            .iter()
            .filter(|(thread, _)| futex.holders.threads.contains_key(thread))
            .map(|(_, sum)| sum.ns)
            .collect_vec();
        if kind == Primitive::Semaphore
            && both.len() >= 2
            && both.iter().sum::<u64>() * 10 >= futex.total.ns * 8
        {
            return Primitive::Mutex;
        }
        holds
            .locks
            .get(&(pid, address))
            .filter(|_| kind == Primitive::Futex)
            .map_or(kind, |held| held.kind)
    }

    pub fn finish(&mut self, holds: &Holds) -> (Vec<Lock>, Vec<Finding>) {
        self.add_the_rest();
        let has_all_calls = !self.index.lost_calls_or_returns();
        let mut objects: BTreeMap<_, (Primitive, Vec<_>)> = BTreeMap::new();
        let mut gils = FxHashMap::default();
        for ((pid, address), futex) in
            std::mem::take(&mut self.futexes).into_iter().sorted_by_key(|(key, _)| *key)
        {
            let kind = self.kind(pid, address, &futex, holds);
            let object = if kind == Primitive::Gil {
                *gils.entry(pid).or_insert(kind.object(address))
            } else {
                kind.object(address)
            };
            for (&thread, sum) in futex.waiters.threads.iter().filter(|_| kind.is_lock()) {
                self.explained[thread].on_locks_ns += sum.ns;
            }
            objects.entry((pid, object)).or_insert((kind, Vec::new())).1.push((address, futex));
        }
        for (&key, held) in &holds.locks {
            objects.entry(key).or_insert((held.kind, Vec::new()));
        }
        let described = objects.into_iter().map(|((pid, object), (kind, futexes))| {
            let mut lock = self.describe(pid, object, kind, &futexes);
            if let Some(held) = holds.locks.get(&(pid, object)) {
                // A missing unlock would make one hold of two.
                let (total, longest) = held.ns.filter(|_| has_all_calls).unzip();
                (lock.acquisitions, lock.hold_ns, lock.hold_max_ns) =
                    (Some(held.acquisitions), total, longest);
            }
            let users = futexes
                .iter()
                .flat_map(|(_, futex)| [&futex.waiters, &futex.holders])
                .flat_map(|side| side.threads.keys().copied());
            let finding = kind.is_lock().then(|| contention(self.index, &lock, users)).flatten();
            let rank = (
                lock.waits == 0,
                !kind.is_lock(),
                kind != Primitive::Futex,
                !lock.wait_ns,
                !lock.hold_ns.unwrap_or(0),
            );
            (rank, lock, finding)
        });
        let (locks, findings): (Vec<_>, Vec<_>) = described
            .sorted_by_key(|(rank, ..)| *rank)
            .map(|(_, lock, finding)| (lock, finding))
            .unzip();
        (locks, findings.into_iter().flatten().take(5).collect())
    }

    fn describe(&self, pid: u32, object: u64, kind: Primitive, futexes: &[(u64, Futex)]) -> Lock {
        let all = || futexes.iter().map(|(_, futex)| futex);
        let mut addresses = futexes.iter().map(|(address, _)| *address).chain([object]);
        let name = addresses.find_map(|address| Some((self.index.name(pid, address)?, address)));
        let max_ns = all().map(|futex| futex.max_ns).max().filter(|&ns| ns > 0);
        let buckets = all().flat_map(|futex| &futex.buckets).sorted().collect_vec();
        let percentile = |percent: u64| {
            let (rank, mut seen) = (
                (buckets.iter().map(|(_, waits)| **waits).sum::<u64>() * percent).div_ceil(100),
                0,
            );
            let (bucket, _) = buckets.iter().find(|(_, waits)| {
                seen += **waits;
                seen >= rank
            })?;
            Some(
                (f32::from_bits(*bucket << BUCKET_SHIFT | 1 << (BUCKET_SHIFT - 1)) as u64)
                    .min(max_ns?),
            )
        };
        let owners = all()
            .flat_map(|futex| &futex.owners)
            .filter(|_| kind == Primitive::Mutex)
            .filter_map(|(&owner, &sum)| {
                Some((
                    self.index
                        .threads
                        .iter()
                        .position(|thread| (thread.pid, thread.local_tid) == (pid, owner))?,
                    sum,
                ))
            });
        let threads = |side: fn(&Futex) -> &Side| {
            all().flat_map(move |futex| &side(futex).threads).map(|(&thread, &sum)| (thread, sum))
        };
        Lock {
            pid,
            address: hex(object),
            name: match name {
                Some((name, address)) if futexes.is_empty() => {
                    Primitive::Mutex.variable(&name.symbol, name.offset, address)
                }
                Some((name, address)) => kind.variable(&name.symbol, name.offset, address),
                None => String::new(),
            },
            kind: kind.name().into(),
            waits: all().map(|futex| futex.total.waits).sum(),
            wait_ns: all().map(|futex| futex.total.ns).sum(),
            waits_in_progress: all().map(|futex| futex.in_progress).sum(),
            wait_p50_ns: percentile(50),
            wait_p99_ns: percentile(99),
            wait_max_ns: max_ns,
            waiters: self.stack_shares(all().map(|futex| &futex.waiters)),
            holders: self.stack_shares(all().map(|futex| &futex.holders)),
            waiter_threads: self.thread_shares(threads(|futex| &futex.waiters)),
            holder_threads: self.thread_shares(threads(|futex| &futex.holders).chain(owners)),
            python_holders: if kind == Primitive::Gil {
                self.python_shares(pid)
            } else {
                Vec::new()
            },
            ..Lock::default()
        }
    }

    fn stack_shares<'s>(&self, sides: impl Iterator<Item = &'s Side>) -> Vec<StackShare> {
        let mut by_stack: FxHashMap<Vec<(&str, &str)>, u64> = FxHashMap::default();
        for (source, sum) in sides.flat_map(|side| &side.sources) {
            match *source {
                Source::Snapshot(tid) => {
                    if let Some(thread) = self.snapshot.get(&tid) {
                        let frames = thread
                            .stack
                            .iter()
                            .zip(&thread.sources)
                            .map(|(function, source)| (function.as_str(), source.as_str()));
                        *by_stack.entry(frames.collect()).or_default() += sum.ns;
                    }
                }
                Source::Place(place) => {
                    let counts = self
                        .index
                        .seen_at(place)
                        .iter()
                        .into_grouping_map_by(|seen| seen.stack)
                        .fold(0, |n, _, seen| n + u128::from(seen.count));
                    let samples: u128 = counts.values().sum();
                    for (stack, count) in counts {
                        let frames = self
                            .index
                            .frames(stack)
                            .map(|frame| (frame.function.as_str(), frame.source.as_str()));
                        *by_stack.entry(frames.collect()).or_default() +=
                            (u128::from(sum.ns) * count / samples.max(1)) as u64;
                    }
                }
            }
        }
        let share = |(frames, wait_ns): (Vec<(&str, &str)>, u64)| {
            let (stack, sources) = frames
                .into_iter()
                .map(|(function, source)| (function.to_owned(), source.to_owned()))
                .unzip();
            StackShare { stack, sources, wait_ns }
        };
        by_stack.into_iter().sorted_by(|a, b| (b.1, &a.0).cmp(&(a.1, &b.0))).map(share).collect()
    }

    fn thread_shares(&self, sums: impl Iterator<Item = (usize, Sum)>) -> Vec<ThreadShare> {
        let mut by_thread: BTreeMap<usize, Sum> = BTreeMap::new();
        sums.for_each(|(thread, sum)| *by_thread.entry(thread).or_default() += sum);
        let share = |(thread, sum): (usize, Sum)| {
            let thread = self.index.threads[thread];
            ThreadShare {
                tid: thread.tid,
                name: thread.name.clone(),
                waits: sum.waits,
                wait_ns: sum.ns,
            }
        };
        by_thread.into_iter().sorted_by_key(|(_, sum)| !sum.ns).map(share).collect()
    }

    fn python_shares(&self, pid: u32) -> Vec<PythonShare> {
        let shares = self.index.facts.gil_holders.iter().filter(|share| share.pid == pid);
        let summed = shares
            .map(|share| (PythonShare { samples: 0, ..share.clone() }, share.samples))
            .into_grouping_map()
            .sum();
        let shares = summed.into_iter().map(|(share, samples)| PythonShare { samples, ..share });
        shares
            .sorted_by(|a, b| (b.samples, &a.sources).cmp(&(a.samples, &b.sources)))
            .take(MOST_PYTHON_STACKS)
            .collect()
    }
}
