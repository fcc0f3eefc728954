//! A lock's row in the report, from the futexes inside it.
//!
//! Each wait names a place, and a place's time is shared out among the stacks that were sampled
//! there, so the ranking of stacks holds however few they are.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;
use rocprofsys_proto::{Lock, PythonShare, StackShare, ThreadShare};
use rustc_hash::FxHashMap;

use super::futex::{Durations, Futex, Side, Source, Sum};
use super::{Locks, Object};
use crate::analysis::index::Index;
use crate::analysis::primitive::Primitive;
use crate::text::hex;

const MOST_PYTHON_STACKS: usize = 32;

/// Function and source, innermost first.
type Frames<'a> = Vec<(&'a str, &'a str)>;

impl Locks<'_> {
    pub(super) fn row(&self, pid: u32, address: u64, object: &Object) -> Lock {
        let Object { kind, futexes } = object;
        let total = |part: fn(&Futex) -> u64| futexes.iter().map(part).sum();
        let waiters = || futexes.iter().map(|futex| &futex.waiters);
        let holders = || futexes.iter().map(|futex| &futex.holders);
        let durations = futexes.iter().map(|futex| &futex.durations);
        let durations = durations.fold(Durations::default(), Durations::merge);
        let owners = futexes.iter().flat_map(|futex| &futex.owners);
        let owners = owners
            .filter(|_| *kind == Primitive::Mutex)
            .filter_map(|(&owner, &sum)| Some((self.index.thread_known_as(pid, owner)?, sum)));
        Lock {
            pid,
            address: hex(address),
            name: self.name(pid, address, object).unwrap_or_default(),
            kind: kind.name().into(),
            waits: total(|futex| futex.total.waits),
            wait_ns: total(|futex| futex.total.ns),
            waits_in_progress: total(|futex| futex.in_progress),
            wait_p50_ns: durations.percentile(50),
            wait_p99_ns: durations.percentile(99),
            wait_max_ns: durations.longest,
            waiters: self.stack_shares(waiters()),
            holders: self.stack_shares(holders()),
            waiter_threads: thread_shares(self.index, waiters().flat_map(threads)),
            holder_threads: thread_shares(self.index, holders().flat_map(threads).chain(owners)),
            python_holders: match kind {
                Primitive::Gil => python_shares(self.index, pid),
                _ => Vec::new(),
            },
            ..Lock::default()
        }
    }

    fn name(&self, pid: u32, address: u64, object: &Object) -> Option<String> {
        // One that was only seen in calls has its own address, like a mutex, and not a futex's.
        let layout = if object.futexes.is_empty() { Primitive::Mutex } else { object.kind };
        let mut addresses = object.futexes.iter().map(|futex| futex.address).chain([address]);
        addresses.find_map(|address| self.index.variable(pid, address, layout))
    }

    fn stack_shares<'s>(&self, sides: impl Iterator<Item = &'s Side>) -> Vec<StackShare> {
        let mut by_stack: FxHashMap<Frames, u64> = FxHashMap::default();
        for (&source, sum) in sides.flat_map(|side| &side.sources) {
            let stacks = self.stacks_at(source);
            let samples: u128 = stacks.iter().map(|(_, samples)| samples).sum();
            for (frames, own) in stacks {
                let ns = u128::from(sum.ns) * own / samples.max(1);
                *by_stack.entry(frames).or_default() += ns as u64;
            }
        }
        let share = |(frames, wait_ns): (Frames, u64)| {
            let owned =
                frames.into_iter().map(|(function, source)| (function.into(), source.into()));
            let (stack, sources) = owned.unzip::<String, String, _, _>();
            StackShare { stack, sources, wait_ns }
        };
        by_stack.into_iter().sorted_by(|a, b| (b.1, &a.0).cmp(&(a.1, &b.0))).map(share).collect()
    }

    /// Each with its number of samples.
    fn stacks_at(&self, source: Source) -> Vec<(Frames<'_>, u128)> {
        match source {
            Source::Snapshot(tid) => Vec::from_iter(self.snapshot.get(&tid).map(|thread| {
                let functions = thread.stack.iter().map(String::as_str);
                (functions.zip(thread.sources.iter().map(String::as_str)).collect(), 1)
            })),
            Source::Place(place) => {
                let seen = self.index.seen_at(place).iter();
                let counts = seen.map(|seen| (seen.stack, u128::from(seen.count)));
                let with_frames = |(stack, count)| {
                    let frames = self.index.frames(stack);
                    (frames.map(|frame| (&*frame.function, &*frame.source)).collect(), count)
                };
                counts.into_grouping_map().sum().into_iter().map(with_frames).collect()
            }
        }
    }
}

fn threads(side: &Side) -> impl Iterator<Item = (usize, Sum)> {
    side.threads.iter().map(|(&thread, &sum)| (thread, sum))
}

fn thread_shares(index: &Index, sums: impl Iterator<Item = (usize, Sum)>) -> Vec<ThreadShare> {
    let mut by_thread: BTreeMap<usize, Sum> = BTreeMap::new();
    for (thread, sum) in sums {
        *by_thread.entry(thread).or_default() += sum;
    }
    let share = |(position, sum): (usize, Sum)| {
        let thread = index.threads[position];
        ThreadShare {
            tid: thread.tid,
            name: thread.name.clone(),
            waits: sum.waits,
            wait_ns: sum.ns,
        }
    };
    by_thread.into_iter().sorted_by_key(|(_, sum)| Reverse(sum.ns)).map(share).collect()
}

fn python_shares(index: &Index, pid: u32) -> Vec<PythonShare> {
    let instalments = index.facts.gil_holders.iter().filter(|share| share.pid == pid);
    let summed = instalments
        .map(|share| (PythonShare { samples: 0, ..share.clone() }, share.samples))
        .into_grouping_map()
        .sum();
    summed
        .into_iter()
        .map(|(share, samples)| PythonShare { samples, ..share })
        .sorted_by(|a, b| (b.samples, &a.sources).cmp(&(a.samples, &b.sources)))
        .take(MOST_PYTHON_STACKS)
        .collect()
}
