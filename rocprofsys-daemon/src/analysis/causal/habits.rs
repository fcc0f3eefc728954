//! What only the whole history shows: which waits set a thread's pace, and which are chance.

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::history::{Awaited, Bond, Happening, Sleep, Step};
use super::script::{Activity, Cast};

/// Two threads that meet at a lock by chance take turns at waiting half of the time.
const TURNS_WHEN_SATURATED: f64 = 0.75;
/// A lock that goes without a handover for this many average waits has most likely been free.
const LONGEST_HOLD_IN_WAITS: f64 = 20.0;
/// Waits that come to no more than this share of a thread's life, in all, do not pace it.
const MINOR_WAITING: f64 = 0.02;
/// A thread with less than this share of its life on a CPU is not what others spin for.
const BUSY_FROM: f64 = 0.1;
/// A thread that sleeps by itself for this much more of its life than another keeps its own pace.
const IDLER_BY: f64 = 0.25;

pub struct Habits {
    pub threads: Vec<Habit>,
    /// How many threads take part.
    takers: usize,
    any_polls_briefly: bool,
    /// The locks that go straight from each thread that waited for them to the next.
    saturated: FxHashSet<Awaited>,
}

pub struct Habit {
    is_busy: bool,
    /// Whether it is busy, and polls or makes progress.
    takes_part: bool,
    pub polls_often: bool,
    /// Whether its polling comes in spells too short for the samples to follow.
    pub polls_briefly: bool,
    pub meets_at_barriers: bool,
    /// The share of its life in sleeps that no thread ends.
    idleness: f64,
    minor_wakers: FxHashSet<usize>,
}

#[derive(Clone, Default)]
struct Tally {
    life: [u64; 2],
    polls: Polls,
    makes_progress: bool,
    meets_at_barriers: bool,
    idle_ns: u64,
    /// By waker.
    waited_ns: FxHashMap<usize, u64>,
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
    times: Vec<u64>,
    waited_ns: u64,
    by_last_taker: usize,
    last_taker: Option<usize>,
}

impl Habits {
    pub fn of(steps: &[Step], cast: &Cast) -> Self {
        let mut tallies = vec![Tally::default(); cast.routines.len()];
        let mut locks = FxHashMap::<Awaited, Handovers>::default();
        for &Step { time, thread, happening } in steps {
            let own = &mut tallies[thread];
            match happening {
                Happening::Starts { .. } => own.life[0] = time,
                Happening::Exits => own.life[1] = time,
                Happening::Sample { stack } => {
                    own.polls.add((cast.activity)(stack) == Activity::Polling)
                }
                Happening::Visits { .. } => own.makes_progress = true,
                Happening::Wakes(Sleep { waker: None, since, .. }) => {
                    own.idle_ns += time.saturating_sub(since)
                }
                Happening::Wakes(Sleep { waker: Some(waker), since, bond, awaited, .. }) => {
                    *own.waited_ns.entry(waker).or_default() += time.saturating_sub(since);
                    if let Awaited::Lock(..) = awaited {
                        locks.entry(awaited).or_default().add([waker, thread], since, time);
                    } else if bond == Bond::Barrier {
                        own.meets_at_barriers = true;
                        tallies[waker].meets_at_barriers = true;
                    }
                }
                _ => {}
            }
        }
        let elapsed_ns = steps.last().map_or(0, |last| last.time - steps[0].time);
        locks.retain(|_, lock| lock.is_saturated(elapsed_ns));
        let threads = tallies.iter().map(|own| own.habit(cast.sample_period_ns)).collect_vec();
        Self {
            takers: threads.iter().filter(|thread| thread.takes_part).count(),
            any_polls_briefly: threads.iter().any(|thread| thread.polls_briefly),
            threads,
            saturated: locks.into_keys().collect(),
        }
    }

    pub fn is_among_brief_polls(&self, thread: usize) -> bool {
        self.any_polls_briefly && self.threads[thread].takes_part
    }

    /// Pollers wait for others that poll or make progress. One that has none waits for any worker.
    pub fn may_be_polled_for(&self, thread: usize) -> bool {
        self.threads[thread].takes_part || self.takers == 1 && self.threads[thread].is_busy
    }

    /// The waker, if it only happened to be in the way.
    pub fn met_by_chance(&self, thread: usize, sleep: Sleep) -> Option<usize> {
        let own = &self.threads[thread];
        sleep.waker.filter(|&waker| match sleep.awaited {
            Awaited::Lock(..) => {
                !self.saturated.contains(&sleep.awaited)
                    || own.minor_wakers.contains(&waker)
                    || self.threads[waker].idleness > own.idleness + IDLER_BY
            }
            _ => sleep.bond == Bond::Queue && own.minor_wakers.contains(&waker),
        })
    }
}

impl Tally {
    fn habit(&self, sample_period_ns: u64) -> Habit {
        let life_ns = self.life[1].saturating_sub(self.life[0]).max(1) as f64;
        let share = |samples: f64| samples * sample_period_ns as f64 / life_ns;
        let is_busy = share(self.polls.samples) >= BUSY_FROM;
        let polls_often = is_busy && share(self.polls.polls) > MINOR_WAITING;
        let least_first = self.waited_ns.iter().sorted_by_key(|&(waker, ns)| (ns, waker));
        let minor_wakers = least_first.scan(0, |total_ns, (&waker, ns)| {
            *total_ns += ns;
            (*total_ns as f64 <= life_ns * MINOR_WAITING).then_some(waker)
        });
        Habit {
            is_busy,
            takes_part: polls_often || is_busy && self.makes_progress,
            polls_often,
            polls_briefly: polls_often && self.polls.are_brief(),
            meets_at_barriers: self.meets_at_barriers,
            idleness: self.idle_ns as f64 / life_ns,
            minor_wakers: minor_wakers.collect(),
        }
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
    fn add(&mut self, [from, to]: [usize; 2], since: u64, time: u64) {
        self.times.push(time);
        self.waited_ns += time.saturating_sub(since);
        self.by_last_taker += usize::from(self.last_taker.replace(to) == Some(from));
    }

    fn is_saturated(&self, elapsed_ns: u64) -> bool {
        let handovers = self.times.len() as f64;
        let longest_hold = self.waited_ns as f64 / handovers * LONGEST_HOLD_IN_WAITS;
        let gaps = self.times.iter().tuple_windows().map(|(earlier, later)| later - earlier);
        let busy_ns: u64 = gaps.filter(|&gap| gap as f64 <= longest_hold).sum();
        self.by_last_taker as f64 >= handovers * TURNS_WHEN_SATURATED && busy_ns * 2 >= elapsed_ns
    }
}
