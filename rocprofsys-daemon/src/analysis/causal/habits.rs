//! What only the whole history shows: which waits set a thread's pace, and which are chance.

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::history::{Awaited, Bond, Happening, Sleep, Step};
use super::script::Activity;

/// Two threads that meet at a lock by chance take turns at waiting half of the time.
const TURNS_WHEN_SATURATED: f64 = 0.75;
/// A lock that goes without a handover for this many average waits has most likely been free.
const LONGEST_HOLD_IN_WAITS: f64 = 20.0;
/// Those whom a thread awaits for no more than this share of its life, in all, do not pace it.
const MINOR_WAITING: f64 = 0.02;

pub struct Habits {
    // These are by thread.
    /// Whether it polls or makes progress, and so may be what a poller waits for.
    pub takes_part: Vec<bool>,
    /// Whether its polling comes in spells too short for the samples to follow.
    pub polls_briefly: Vec<bool>,
    pub meets_at_barriers: Vec<bool>,
    any_polls_briefly: bool,
    /// The locks that go straight from each thread that waited for them to the next.
    saturated: FxHashSet<Awaited>,
    /// Sleepers and wakers at a queue.
    minor_pairs: FxHashSet<(usize, usize)>,
}

#[derive(Clone, Default)]
struct Thread {
    life: [u64; 2],
    polls: Polls,
    makes_progress: bool,
    meets_at_barriers: bool,
    /// At queues, by waker.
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
    pub fn of(steps: &[Step], threads: usize, activity: &dyn Fn(u32) -> Activity) -> Self {
        let mut threads = vec![Thread::default(); threads];
        let mut locks = FxHashMap::<Awaited, Handovers>::default();
        for &Step { time, thread, happening } in steps {
            let own = &mut threads[thread];
            match happening {
                Happening::Starts { .. } => own.life[0] = time,
                Happening::Exits => own.life[1] = time,
                Happening::Sample { stack } => own.polls.add(activity(stack) == Activity::Polling),
                Happening::Visits { .. } => own.makes_progress = true,
                Happening::Wakes(Sleep { waker: Some(waker), since, bond, awaited, .. }) => {
                    if let Awaited::Lock(..) = awaited {
                        locks.entry(awaited).or_default().add([waker, thread], since, time);
                    } else if bond == Bond::Queue {
                        *own.waited_ns.entry(waker).or_default() += time.saturating_sub(since);
                    } else if bond == Bond::Barrier {
                        own.meets_at_barriers = true;
                        threads[waker].meets_at_barriers = true;
                    }
                }
                _ => {}
            }
        }
        let elapsed_ns = steps.last().map_or(0, |last| last.time - steps[0].time);
        locks.retain(|_, lock| lock.is_saturated(elapsed_ns));
        let each = |habit: fn(&Thread) -> bool| threads.iter().map(habit).collect_vec();
        let polls_briefly = each(|thread| thread.polls.are_brief());
        let minor_pairs = threads
            .iter()
            .enumerate()
            .flat_map(|(sleeper, thread)| thread.minor_wakers().map(move |waker| (sleeper, waker)));
        Self {
            takes_part: each(|thread| thread.makes_progress || thread.polls.polls > 0.0),
            any_polls_briefly: polls_briefly.contains(&true),
            polls_briefly,
            meets_at_barriers: each(|thread| thread.meets_at_barriers),
            saturated: locks.into_keys().collect(),
            minor_pairs: minor_pairs.collect(),
        }
    }

    pub fn is_among_brief_polls(&self, thread: usize) -> bool {
        self.any_polls_briefly && self.takes_part[thread]
    }

    /// The waker, if it only happened to be in the way.
    pub fn met_by_chance(&self, thread: usize, sleep: Sleep) -> Option<usize> {
        sleep.waker.filter(|&waker| match sleep.awaited {
            Awaited::Lock(..) => !self.saturated.contains(&sleep.awaited),
            _ => sleep.bond == Bond::Queue && self.minor_pairs.contains(&(thread, waker)),
        })
    }
}

impl Thread {
    fn minor_wakers(&self) -> impl Iterator<Item = usize> {
        let allowed_ns = self.life[1].saturating_sub(self.life[0]) as f64 * MINOR_WAITING;
        let least_first = self.waited_ns.iter().sorted_by_key(|&(waker, ns)| (ns, waker));
        least_first.scan(0, move |total_ns, (&waker, ns)| {
            *total_ns += ns;
            (*total_ns as f64 <= allowed_ns).then_some(waker)
        })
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
