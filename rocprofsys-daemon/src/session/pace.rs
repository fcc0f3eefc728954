//! Keeping a recurring chore to a share of the time.

use std::time::Duration;

use crate::probe::now;

pub struct Pace {
    percent: f64,
    horizon_ns: u64,
    longest_rest_ns: u64,
    /// The time until which the chore has used up its share.
    spent_until: u64,
}

impl Pace {
    pub fn new(percent: f64) -> Self {
        Self { percent, horizon_ns: 0, longest_rest_ns: u64::MAX, spent_until: 0 }
    }

    /// Lets the chore take its share of the coming `horizon` all at once.
    pub fn in_bursts(self, horizon: Duration) -> Self {
        Self { horizon_ns: horizon.as_nanos() as u64, ..self }
    }

    /// For a chore that must not be put off for long by one slow turn on a crowded host.
    pub fn at_least_every(self, period: Duration) -> Self {
        Self { longest_rest_ns: period.as_nanos() as u64, ..self }
    }

    pub fn is_due(&self) -> bool {
        self.spent_until <= now() + self.horizon_ns
    }

    /// Counts the time since `start` as spent on the chore.
    pub fn charge(&mut self, start: u64) {
        let rest_ns = ((now() - start) as f64 * 100.0 / self.percent) as u64;
        self.spent_until =
            self.spent_until.max(start).saturating_add(rest_ns.min(self.longest_rest_ns));
    }

    pub fn run<T>(&mut self, chore: impl FnOnce() -> T) -> T {
        let start = now();
        let outcome = chore();
        self.charge(start);
        outcome
    }
}
