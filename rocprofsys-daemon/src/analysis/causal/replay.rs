//! One candidate's run through the script, at every speedup at once.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::history::Awaited;
use super::ledger::{Credit, Ledger};
use super::script::{Activity, Operation, Script};

/// A stretch's own samples count as much as its class's estimate once it has this many.
const PRIOR_SAMPLES: f64 = 16.0;

/// What is imagined faster.
#[derive(Clone)]
pub struct Faster {
    /// For each of the script's samples, whether it is in the candidate.
    pub samples: Vec<bool>,
    pub awaited: Option<Awaited>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Goal {
    /// Visits to a point, or ends of a range.
    Throughput(usize),
    Latency(usize),
    /// The life of this thread.
    EndToEnd {
        thread: usize,
        elapsed_ns: u64,
    },
}

pub struct Outcome<const N: usize> {
    /// The share of time saved.
    pub gain: [f64; N],
    pub ledger: Ledger<N>,
    pub total_delay: Credit<N>,
    /// For each thread, how much of the others' credit it cost them, at the greatest speedup.
    pub blame: Vec<f64>,
    /// Whether the CPUs were the limit then.
    pub out_of_cpus: bool,
}

/// The first and last of some visits.
struct Series<const N: usize> {
    visits: f64,
    ends: [(u64, Credit<N>); 2],
}

/// How many of some samples are in the candidate.
#[derive(Clone, Copy, Default)]
struct Hits {
    inside: f64,
    all: f64,
}

impl Hits {
    fn of(samples: impl Iterator<Item = bool>) -> Self {
        samples
            .fold(Self::default(), |hits, inside| hits + Self { inside: inside.into(), all: 1.0 })
    }

    fn share(self) -> f64 {
        self.inside / self.all.max(1.0)
    }
}

impl std::ops::Add for Hits {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { inside: self.inside + other.inside, all: self.all + other.all }
    }
}

/// How much of the running time is the candidate's.
struct Shares<'a> {
    faster: &'a Faster,
    by_class: Vec<Hits>,
    /// Of the threads that wait: their samples, and their part of all the running time.
    waiting: Hits,
    waiting_weight: f64,
}

impl<'a> Shares<'a> {
    fn new(script: &Script, faster: &'a Faster) -> Self {
        let threads = script.running_ns.iter().zip(&script.waits);
        let waiting_ns: f64 = threads.filter(|(_, waits)| **waits).map(|(ns, _)| ns).sum();
        let mut shares = Self {
            faster,
            by_class: vec![Hits::default(); script.classes],
            waiting: Hits::default(),
            waiting_weight: waiting_ns / script.running_ns.iter().sum::<f64>().max(1.0),
        };
        for operation in &script.operations {
            if let Operation::Run { thread, class, ref samples, .. } = *operation {
                let hits = shares.hits(samples);
                shares.by_class[class] = shares.by_class[class] + hits;
                if script.waits[thread] {
                    shares.waiting = shares.waiting + hits;
                }
            }
        }
        shares
    }

    fn hits(&self, samples: &Range<usize>) -> Hits {
        Hits::of(self.faster.samples[samples.clone()].iter().copied())
    }

    fn of_stretch(&self, class: usize, samples: &Range<usize>) -> f64 {
        let prior =
            Hits { inside: PRIOR_SAMPLES * self.by_class[class].share(), all: PRIOR_SAMPLES };
        (self.hits(samples) + prior).share()
    }

    /// Of the work that a waiting thread with this share competes with. Threads that never wait do
    /// not shrink; they do more.
    fn of_crowd(&self, own: f64) -> f64 {
        self.waiting_weight * self.waiting.share() + (1.0 - self.waiting_weight) * own
    }
}

struct Replay<'a, const N: usize> {
    script: &'a Script,
    shares: Shares<'a>,
    goal: Goal,
    speedups: [f64; N],
    bounded: bool,
    ledger: Ledger<N>,
    blame: Vec<f64>,
    /// By thread.
    series: FxHashMap<usize, Series<N>>,
    latency_ns: i64,
    latency_saved: [f64; N],
}

/// `bounded` takes every queue to be bounded, which gives the lower of the two readings.
pub fn replay<const N: usize>(
    script: &Script,
    faster: &Faster,
    goal: Goal,
    speedups: [f64; N],
    bounded: bool,
    cpus: u32,
) -> Outcome<N> {
    let mut replay = Replay {
        script,
        shares: Shares::new(script, faster),
        goal,
        speedups,
        bounded,
        ledger: Ledger::new(script.waits.len()),
        blame: vec![0.0; script.waits.len()],
        series: FxHashMap::default(),
        latency_ns: 0,
        latency_saved: [0.0; N],
    };
    let baseline = replay.ledger.sync();
    script.operations.iter().for_each(|operation| replay.apply(operation));
    let Replay { ledger, blame, series, latency_ns, latency_saved, .. } = replay;
    let (gain, window_ns) = match goal {
        Goal::Throughput(_) => (throughput_gain(series.into_values().collect()), script.elapsed_ns),
        Goal::Latency(_) => (latency_saved.map(|saved| saved / latency_ns.max(1) as f64), 0),
        Goal::EndToEnd { thread, elapsed_ns } => {
            (ledger.local(thread).map(|saved| saved / elapsed_ns.max(1) as f64), elapsed_ns)
        }
    };
    let cap = match window_ns == 0 || matches!(faster.awaited, Some(Awaited::Lock(..))) {
        true => [1.0; N],
        false => cpu_cap(script, faster, speedups, f64::from(cpus) * window_ns as f64),
    };
    Outcome {
        gain: std::array::from_fn(|lane| gain[lane].min(cap[lane]).clamp(0.0, 1.0)),
        out_of_cpus: cap[N - 1] < gain[N - 1],
        total_delay: ledger.total_delay(baseline),
        ledger,
        blame,
    }
}

impl<const N: usize> Replay<'_, N> {
    fn apply(&mut self, operation: &Operation) {
        match *operation {
            Operation::Run { thread, running_ns, runnable_ns, class, ref samples } => {
                self.run(thread, self.shares.of_stretch(class, samples), running_ns, runnable_ns);
            }
            Operation::Await { thread, awaited, ns }
                if self.shares.faster.awaited == Some(awaited) =>
            {
                self.ledger.process(thread, self.speedups.map(|speedup| speedup * ns));
            }
            Operation::Inherit { child, parent } => self.ledger.inherit(child, parent),
            Operation::Block { thread, time } => self.ledger.preblock(thread, time),
            Operation::Wake { thread, waker, time } => {
                let by = waker.unwrap_or(thread);
                self.limit(thread, by, |ledger| ledger.postblock(thread, waker, time));
            }
            Operation::Poll { thread, peer, ns } => {
                self.limit(thread, peer, |ledger| ledger.credit(thread, peer, ns));
            }
            Operation::HoldBack { thread, by, lead_ns, certain } if certain || self.bounded => {
                self.limit(thread, by, |ledger| ledger.hold_back(thread, by, lead_ns));
            }
            Operation::Visit { thread, name, time } | Operation::Leave { thread, name, time }
                if self.goal == Goal::Throughput(name) =>
            {
                let visit = (time, self.ledger.local(thread));
                let own =
                    self.series.entry(thread).or_insert(Series { visits: 0.0, ends: [visit; 2] });
                own.visits += 1.0;
                own.ends[1] = visit;
            }
            Operation::Enter { thread, name, time } | Operation::Leave { thread, name, time }
                if self.goal == Goal::Latency(name) =>
            {
                let sign = if matches!(operation, Operation::Leave { .. }) { 1 } else { -1 };
                self.latency_ns = self.latency_ns.wrapping_add((time as i64).wrapping_mul(sign));
                for (saved, credit) in self.latency_saved.iter_mut().zip(self.ledger.local(thread))
                {
                    *saved += sign as f64 * credit;
                }
            }
            _ => {}
        }
    }

    /// On too few CPUs a thread also gains as the work around it shrinks, by at most the time that
    /// it stood in the queue.
    fn run(&mut self, thread: usize, share: f64, running_ns: f64, runnable_ns: f64) {
        let crowd = if self.script.waits[thread] { self.shares.of_crowd(share) } else { share };
        let own_ns = share * running_ns;
        let shared_ns = (crowd * (running_ns + runnable_ns) - own_ns).max(0.0);
        if own_ns + shared_ns > 0.0 {
            let saved = |speedup: f64| speedup * own_ns + (speedup * shared_ns).min(runnable_ns);
            self.ledger.process(thread, self.speedups.map(saved));
        }
    }

    /// Blames `by` for any credit that the change takes from the thread.
    fn limit(&mut self, thread: usize, by: usize, change: impl FnOnce(&mut Ledger<N>)) {
        let before = self.ledger.local(thread)[N - 1];
        change(&mut self.ledger);
        self.blame[by] += (before - self.ledger.local(thread)[N - 1]).max(0.0);
    }
}

/// The most that can be gained: however it is ordered, the work that is left must fit on the CPUs.
fn cpu_cap<const N: usize>(
    script: &Script,
    faster: &Faster,
    speedups: [f64; N],
    available_ns: f64,
) -> [f64; N] {
    let samples = script.samples.iter().zip(&faster.samples);
    let work =
        samples.filter(|(own, _)| script.waits[own.thread] && own.activity == Activity::Work);
    let work = Hits::of(work.map(|(_, &inside)| inside));
    let sample_ns = script.running_ns.iter().sum::<f64>() / script.samples.len().max(1) as f64;
    let load = (work.all * sample_ns / available_ns).min(1.0);
    speedups.map(|speedup| 1.0 - load * (1.0 - speedup * work.share()))
}

/// Threads that visit throughout each have their own rate. Short-lived ones make one series.
fn throughput_gain<const N: usize>(series: Vec<Series<N>>) -> [f64; N] {
    let merge = |a: Series<N>, b: Series<N>| Series {
        visits: a.visits + b.visits,
        ends: [
            std::cmp::min_by_key(a.ends[0], b.ends[0], |end| end.0),
            std::cmp::max_by_key(a.ends[1], b.ends[1], |end| end.0),
        ],
    };
    let span = |series: &Series<N>| series.ends[1].0 - series.ends[0].0;
    let window = series.iter().map(|s| s.ends[1].0).max().unwrap_or(0)
        - series.iter().map(|s| s.ends[0].0).min().unwrap_or(0);
    let (mut lasting, brief): (Vec<_>, Vec<_>) =
        series.into_iter().partition(|series| span(series) * 2 > window);
    lasting.extend(brief.into_iter().reduce(merge).filter(|series| span(series) > 0));
    let visits: f64 = lasting.iter().map(|series| series.visits).sum();
    let faster_visits = |lane: usize| -> f64 {
        let saved = |series: &Series<N>| {
            (series.ends[1].1[lane] - series.ends[0].1[lane]) / span(series) as f64
        };
        lasting.iter().map(|series| series.visits / (1.0 - saved(series)).max(1e-9)).sum()
    };
    std::array::from_fn(|lane| 1.0 - visits / faster_visits(lane).max(1e-9))
}

#[cfg(test)]
mod tests {
    use super::super::history::{Bond, Happening, Step};
    use super::super::script::{self, Cast};
    use super::*;

    const UNIT: u64 = 1_000_000;
    const POLLING: u32 = 9;

    /// Two threads work for 100 and 80 units in stacks 1 and 2, and the second then waits.
    fn gains(bond: Option<Bond>, stack: u32, bounded: bool, cpus: u32) -> [f64; 3] {
        let mut steps = Vec::new();
        let mut add = |time, thread, happening| steps.push(Step { time, thread, happening });
        (0..2).for_each(|thread| add(0, thread, Happening::Starts { parent: None }));
        for start in (0..50).map(|round| round * 100 * UNIT) {
            for unit in 0..100 {
                add(start + unit * UNIT + 1, 0, Happening::Sample { stack: 1 });
                if unit < 80 || bond.is_none() {
                    add(
                        start + unit * UNIT + 2,
                        1,
                        Happening::Sample { stack: if unit < 80 { 2 } else { POLLING } },
                    );
                }
            }
            let blocked = start + 80 * UNIT;
            let end = start + 100 * UNIT;
            if let Some(bond) = bond {
                add(blocked, 1, Happening::Blocks { address: 8 });
                add(
                    end,
                    1,
                    Happening::Wakes {
                        blocked,
                        runnable_ns: 0,
                        waker: Some(0),
                        bond,
                        awaited: Awaited::Other,
                        address: 8,
                    },
                );
            }
            add(end, 0, Happening::Visits { name: 1 });
        }
        steps.sort_by_key(|step| step.time);
        let activity = &|stack| {
            if stack == POLLING { Activity::Polling(Bond::Barrier) } else { Activity::Work }
        };
        let script = script::write(
            &steps,
            &Cast {
                routines: vec![0, 1],
                is_process: vec![false; 2],
                sample_period_ns: UNIT,
                activity,
            },
        );
        let faster = Faster {
            samples: script.samples.iter().map(|sample| sample.stack == stack).collect(),
            awaited: None,
        };
        replay(&script, &faster, Goal::Throughput(1), [0.1, 0.2, 0.3], bounded, cpus)
            .gain
            .map(|gain| (gain * 100.0).round())
    }

    /// The case that rocprofiler-systems tests itself with.
    #[test]
    fn at_a_barrier_the_slow_thread_gains_until_it_is_the_fast_one() {
        assert_eq!(gains(Some(Bond::Barrier), 1, false, 4), [10.0, 20.0, 20.0]);
        assert_eq!(gains(Some(Bond::Barrier), 2, false, 4), [0.0; 3]);
    }

    #[test]
    fn a_queue_gives_two_readings_and_a_lock_one() {
        assert_eq!(gains(Some(Bond::Queue), 1, true, 4), [10.0, 20.0, 20.0]);
        assert_eq!(gains(Some(Bond::Queue), 1, false, 4), [10.0, 20.0, 30.0]);
        assert_eq!(gains(Some(Bond::OneWay), 1, true, 4), [10.0, 20.0, 30.0]);
    }

    #[test]
    fn the_work_that_is_left_must_fit_on_the_cpus() {
        assert_eq!(gains(Some(Bond::Queue), 1, false, 2), [10.0, 20.0, 25.0]);
    }

    #[test]
    fn spinning_is_waiting() {
        assert_eq!(gains(None, 1, true, 4), [10.0, 20.0, 20.0]);
        assert_eq!(gains(None, 2, true, 4), [0.0; 3]);
    }
}
