//! Whether a lock costs enough to be a finding, and the sentence that says so.

use std::hash::Hash;

use itertools::Itertools;
use rocprofsys_proto::{Finding, Lock, PythonShare, StackShare};

use super::title;
use crate::analysis::finding;
use crate::analysis::index::Index;
use crate::analysis::primitive::{describe_frame, describe_place, own_frame};
use crate::text::{count, duration, share};

/// Waiting counts as contention from this share of its threads' time.
const CONTENDED_PERCENT: f64 = 10.0;
/// Or from this share of the session for one thread, however many idle ones use the lock too.
const STARVED_PERCENT: f64 = 40.0;
const NOTABLE_NS: u64 = 20_000_000;

/// `users` are the waiters and holders, by position in the index.
pub fn contention(
    index: &Index,
    lock: &Lock,
    users: impl Iterator<Item = usize>,
) -> Option<Finding> {
    if lock.wait_ns < NOTABLE_NS.max(index.duration() / 50) {
        return None;
    }
    let users = users.unique().map(|position| index.threads[position]).collect_vec();
    let lifetimes = users.iter().map(|thread| index.end_of(thread).saturating_sub(thread.began));
    let thread_ns = lifetimes.reduce(u64::saturating_add).unwrap_or(index.duration());
    let percent = share(lock.wait_ns, thread_ns).min(100.0);
    let starved = lock.waiter_threads.first().and_then(|worst| {
        let own = share(worst.wait_ns, index.duration());
        (own >= STARVED_PERCENT.max(percent * 3.0))
            .then(|| format!("Thread {} ({}) lost {own:.0}%.", worst.tid, worst.name))
    });
    if percent < CONTENDED_PERCENT && starved.is_none() {
        return None;
    }
    let process = match index.facts.processes.len() {
        1 => String::new(),
        _ => format!(" in process {}", lock.pid),
    };
    let cost = format!(
        "Waiting for {} cost {percent:.0}% of the time of the {} using it{process} ({} in {}).",
        title(&lock.kind, &lock.name, &lock.address),
        count(users.len(), "thread"),
        duration(lock.wait_ns),
        count(lock.waits, "wait")
    );
    let held = chief_holder(lock).map(|holder| format!("It is held mostly {holder}."));
    let waited = chief_place(&lock.waiters).filter(|_| lock.kind != "gil");
    let waited = waited.map(|place| format!("Most of the waiting is in {place}."));
    let text = [Some(cost), starved, held, waited].into_iter().flatten().join(" ");
    Some(finding("contention", text, lock.waiter_threads.iter().map(|waiter| waiter.tid).collect()))
}

fn chief_holder(lock: &Lock) -> Option<String> {
    let place = chief_place(&lock.holders).map(|place| format!("in {place}"));
    let thread = lock.holder_threads.first().filter(|holder| holder.wait_ns * 2 > lock.wait_ns);
    let thread = thread.map(|holder| format!("by thread {} ({})", holder.tid, holder.name));
    let native = place.into_iter().chain(thread).reduce(|place, thread| place + " " + &thread);
    chief_python_holder(&lock.python_holders).or(native)
}

/// The function with the most waiting, over all the stacks that pass through it.
fn chief_place(shares: &[StackShare]) -> Option<String> {
    let chief =
        heaviest(shares, |share| (share.stack.get(own_frame(&share.stack)), share.wait_ns))?;
    describe_place(&chief.stack, &chief.sources)
}

fn chief_python_holder(shares: &[PythonShare]) -> Option<String> {
    let chief = heaviest(shares, |share| ((share.handle, share.stack.first()), share.samples))?;
    let frame = describe_frame(chief.stack.first()?, chief.sources.first()?);
    Some(format!("by Python thread `{}`, in {frame}", chief.thread))
}

/// The first item of the group that weighs the most. `weigh` gives an item's group and weight.
fn heaviest<'a, T, Group: Copy + Hash + Ord>(
    items: &'a [T],
    weigh: impl Fn(&'a T) -> (Group, u64),
) -> Option<&'a T> {
    let weights = items.iter().map(&weigh).into_grouping_map().sum();
    let (chief, _) = weights.into_iter().max_by_key(|&(group, weight)| (weight, group))?;
    items.iter().find(|item| weigh(item).0 == chief)
}
