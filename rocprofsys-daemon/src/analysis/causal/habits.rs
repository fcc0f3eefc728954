//! What only the whole history shows about a thread or a lock, and what one meeting means.

use rustc_hash::{FxHashMap, FxHashSet};

use super::history::{Awaited, Bond, Happening, Step};
use super::script::Activity;

/// Two threads that meet by chance take turns at waiting half of the time.
const SATURATED_FROM: f64 = 0.75;

pub struct Habits {
    /// By thread: whether it polls or makes progress, and so may be what a poller waits for.
    pub takes_part: Vec<bool>,
    /// By thread: whether its polling comes in spells too short for the samples to follow.
    pub polls_briefly: Vec<bool>,
    any_polls_briefly: bool,
    pub meets_at_barriers: Vec<bool>,
    /// The locks that go straight from each thread that waited for them to the next.
    pub saturated: FxHashSet<Awaited>,
}

#[derive(Clone, Default)]
struct Polls {
    samples: f64,
    polls: f64,
    spells: f64,
    is_polling: bool,
}

#[derive(Default)]
struct Handovers {
    all: f64,
    by_last_taker: f64,
    last_taker: Option<usize>,
}

impl Habits {
    pub fn of(steps: &[Step], threads: usize, activity: &dyn Fn(u32) -> Activity) -> Self {
        let mut takes_part = vec![false; threads];
        let mut meets_at_barriers = vec![false; threads];
        let mut polls = vec![Polls::default(); threads];
        let mut locks = FxHashMap::<Awaited, Handovers>::default();
        for &Step { thread, happening, .. } in steps {
            match happening {
                Happening::Sample { stack } => {
                    let is_polling = activity(stack) == Activity::Polling;
                    takes_part[thread] |= is_polling;
                    polls[thread].add(is_polling);
                }
                Happening::Visits { .. } => takes_part[thread] = true,
                Happening::Wakes {
                    waker: Some(waker), awaited: lock @ Awaited::Lock(..), ..
                } => {
                    locks.entry(lock).or_default().add(waker, thread);
                }
                Happening::Wakes { waker: Some(waker), bond: Bond::Barrier, .. } => {
                    (meets_at_barriers[waker], meets_at_barriers[thread]) = (true, true);
                }
                _ => {}
            }
        }
        locks.retain(|_, lock| lock.by_last_taker >= lock.all * SATURATED_FROM);
        Self {
            takes_part,
            polls_briefly: polls.iter().map(Polls::are_brief).collect(),
            any_polls_briefly: polls.iter().any(Polls::are_brief),
            meets_at_barriers,
            saturated: locks.into_keys().collect(),
        }
    }

    pub fn is_among_brief_polls(&self, thread: usize) -> bool {
        self.any_polls_briefly && self.takes_part[thread]
    }
}

impl Polls {
    fn add(&mut self, is_polling: bool) {
        self.samples += 1.0;
        self.polls += f64::from(is_polling);
        self.spells += f64::from(is_polling && !self.is_polling);
        self.is_polling = is_polling;
    }

    /// Whether there are over half as many spells as if each sample were drawn by lot.
    fn are_brief(&self) -> bool {
        self.spells * 2.0 > self.polls * (1.0 - self.polls / self.samples)
    }
}

impl Handovers {
    fn add(&mut self, from: usize, to: usize) {
        self.all += 1.0;
        self.by_last_taker += f64::from(self.last_taker.replace(to) == Some(from));
    }
}
