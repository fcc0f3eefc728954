//! A wait with a timeout is often tried again until it succeeds, and is then really one wait.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::history::{Awaited, Sleep};

/// A descriptor's timeout looks like a disk's delay, but is longer.
const SHORTEST_POLL_NS: u64 = 50_000_000;
/// A thread that runs for over a twentieth of its timeout has gone on to something else.
const TIMEOUT_TO_WORK: u64 = 20;

/// By thread, its latest timeouts in a row.
#[derive(Default)]
pub struct Retries(FxHashMap<u32, Timeouts>);

struct Timeouts {
    address: u64,
    since: u64,
    last: Range<u64>,
}

impl Retries {
    /// Notes a thread's next sleep, and has one that succeeds begin with its first try.
    pub fn extend(&mut self, tid: u32, sleep: Sleep, end: u64) -> Sleep {
        let Sleep { address, awaited, .. } = sleep;
        let is_retry = |Timeouts { address: tried, last, .. }: &Timeouts| {
            let work_ns = sleep.since.saturating_sub(last.end);
            *tried == address && work_ns <= (last.end - last.start) / TIMEOUT_TO_WORK
        };
        let since = self.0.remove(&tid).filter(is_retry).map_or(sleep.since, |tries| tries.since);
        if sleep.waker.is_some() {
            return Sleep { since, ..sleep };
        }
        let is_poll = awaited == Awaited::Io && end - sleep.since >= SHORTEST_POLL_NS;
        if is_poll || address != 0 && awaited == Awaited::Other {
            self.0.insert(tid, Timeouts { address, since, last: sleep.since..end });
        }
        sleep
    }
}

#[cfg(test)]
mod tests {
    use super::super::history::Bond;
    use super::*;

    /// When the wait began, in ms, if the sleeps before the last timed out.
    fn since(address: u64, awaited: Awaited, sleeps: &[Range<u64>]) -> u64 {
        let mut retries = Retries::default();
        let extended = sleeps.iter().map(|times| {
            let waker = (sleeps.last() == Some(times)).then_some(1);
            let (since, bond) = (times.start * 1_000_000, Bond::Queue);
            retries.extend(7, Sleep { since, address, waker, bond, awaited }, times.end * 1_000_000)
        });
        extended.map(|sleep| sleep.since / 1_000_000).collect::<Vec<_>>()[sleeps.len() - 1]
    }

    #[test]
    fn timeouts_in_a_row_are_one_wait_but_work_or_a_disk_parts_them() {
        assert_eq!(since(8, Awaited::Other, &[0..10, 10..20, 20..23]), 0);
        assert_eq!(since(8, Awaited::Other, &[0..10, 15..25, 25..28]), 15);
        assert_eq!(since(0, Awaited::Io, &[0..100, 100..130]), 0);
        assert_eq!(since(0, Awaited::Io, &[0..10, 10..40]), 10);
    }
}
