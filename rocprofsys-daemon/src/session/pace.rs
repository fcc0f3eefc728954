//! Keeping a recurring chore to a share of the time.

use std::time::Duration;

use crate::probe::now;

pub struct Pace {
    percent: f64,
    horizon_ns: u64,
    /// The time until which the chore has used up its share.
    spent_until: u64,
}

impl Pace {
    /// The chore may take its share of the coming `horizon` all at once.
    pub fn new(percent: f64, horizon: Duration) -> Self {
        Self { percent, horizon_ns: horizon.as_nanos() as u64, spent_until: 0 }
    }

    pub fn is_due(&self) -> bool {
        self.spent_until <= now() + self.horizon_ns
    }

    /// Counts the time since `start` as spent on the chore.
    pub fn charge(&mut self, start: u64) {
        let paid_off_in = (now() - start) as f64 * 100.0 / self.percent;
        self.spent_until = self.spent_until.max(start).saturating_add(paid_off_in as u64);
    }

    pub fn run<T>(&mut self, chore: impl FnOnce() -> T) -> T {
        let start = now();
        let outcome = chore();
        self.charge(start);
        outcome
    }
}
