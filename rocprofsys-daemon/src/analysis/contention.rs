//! Whether a lock costs enough to be a finding, and the sentence that says so.

use itertools::Itertools;
use rocprofsys_proto::{Finding, Lock, PythonShare, StackShare};

use super::finding;
use super::index::Index;
use super::locks::title;
use super::primitive::{describe_frame, describe_place, own_frame};
use crate::text;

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
    let lifetimes = users
        .unique()
        .map(|thread| index.threads[thread])
        .map(|thread| index.end_of(thread).saturating_sub(thread.began))
        .collect_vec();
    let percent = text::share(
        lock.wait_ns,
        lifetimes.iter().copied().reduce(u64::saturating_add).unwrap_or(index.duration()),
    )
    .min(100.0);
    let (title, users, waited) = (
        title(&lock.kind, &lock.name, &lock.address),
        text::count(lifetimes.len(), "thread"),
        text::duration(lock.wait_ns),
    );
    let mut text = format!(
        "Waiting for {title} cost {percent:.0}% of the time of the {users} using it ({waited} in {}).",
        text::count(lock.waits, "wait")
    );
    let starved = lock
        .waiter_threads
        .first()
        .map(|worst| (worst, text::share(worst.wait_ns, index.duration())));
    let starved = starved.filter(|&(_, own)| own >= STARVED_PERCENT.max(percent * 3.0));
    if let Some((worst, own)) = starved {
        text += &format!(" Thread {} ({}) lost {own:.0}%.", worst.tid, worst.name);
    }
    let by_thread = lock
        .holder_threads
        .first()
        .filter(|holder| holder.wait_ns * 2 > lock.wait_ns)
        .map(|holder| format!(" by thread {} ({})", holder.tid, holder.name));
    if let Some(holder) = chief_python_holder(&lock.python_holders) {
        text += &format!(" It is held mostly {holder}.");
    } else if let Some(place) = chief_place(&lock.holders) {
        text += &format!(" It is held mostly in {place}{}.", by_thread.unwrap_or_default());
    } else if let Some(by_thread) = by_thread {
        text += &format!(" It is held mostly{by_thread}.");
    }
    if let Some(place) = chief_place(&lock.waiters).filter(|_| lock.kind != "gil") {
        text += &format!(" Most of the waiting is in {place}.");
    }
    (percent >= CONTENDED_PERCENT || starved.is_some()).then(|| {
        finding("contention", text, lock.waiter_threads.iter().map(|waiter| waiter.tid).collect())
    })
}

/// The function with the most waiting, over all the stacks that pass through it.
fn chief_place(shares: &[StackShare]) -> Option<String> {
    let function = |share: &StackShare| share.stack.get(own_frame(&share.stack)).cloned();
    let (chief, _) = shares
        .iter()
        .map(|share| (function(share), share.wait_ns))
        .into_grouping_map()
        .sum()
        .into_iter()
        .max_by_key(|(name, ns)| (*ns, name.clone()))?;
    shares
        .iter()
        .find(|share| function(share) == chief)
        .and_then(|share| describe_place(&share.stack, &share.sources))
}

fn chief_python_holder(shares: &[PythonShare]) -> Option<String> {
    let key = |share: &PythonShare| (share.handle, share.stack.first().cloned());
    let (chief, _) = shares
        .iter()
        .map(|share| (key(share), share.samples))
        .into_grouping_map()
        .sum()
        .into_iter()
        .max_by_key(|(key, n)| (*n, key.clone()))?;
    let share = shares.iter().find(|share| key(share) == chief)?;
    Some(format!(
        "by Python thread `{}`, in {}",
        share.thread,
        describe_frame(share.stack.first()?, share.sources.first()?)
    ))
}
