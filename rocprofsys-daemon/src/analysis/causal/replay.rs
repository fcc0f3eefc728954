//! One candidate's run through the script, at every speedup at once.

use std::array::from_fn;

use rustc_hash::FxHashMap;

use super::crowding::Spell;
use super::history::Awaited;
use super::ledger::{Credit, Ledger};
use super::script::{Operation, Script};
use super::shares::{Hits, Shares};
use super::spin_locks::SpinQueue;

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

struct Replay<'a, const N: usize> {
    awaited: Option<Awaited>,
    shares: Shares<'a>,
    goal: Goal,
    speedups: [f64; N],
    bounded: bool,
    ledger: Ledger<N>,
    // These are by thread.
    spin_queues: Vec<Option<SpinQueue>>,
    spells: Vec<Spell>,
    blame: Vec<f64>,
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
        awaited: faster.awaited,
        shares: Shares::new(script, &faster.samples),
        spells: Spell::of_threads(script, &faster.samples),
        goal,
        speedups,
        bounded,
        ledger: Ledger::new(script.waits.len()),
        spin_queues: SpinQueue::of_threads(script, &faster.samples),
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
        gain: from_fn(|lane| gain[lane].min(cap[lane]).clamp(0.0, 1.0)),
        out_of_cpus: cap[N - 1] < gain[N - 1],
        total_delay: ledger.total_delay(baseline),
        ledger,
        blame,
    }
}

impl<const N: usize> Replay<'_, N> {
    fn apply(&mut self, operation: &Operation) {
        match *operation {
            Operation::Run { thread, running_ns, class, ref samples } => {
                self.run(thread, self.shares.of_stretch(class, samples), running_ns);
            }
            // The scheduler is slow to move threads that woke together, so they keep their turns.
            Operation::Queue { thread, behind: Some(other), ns } => {
                self.ledger.catch_up(thread, &[other], ns)
            }
            Operation::Queue { thread, behind: None, ns } => {
                let saved = self.spells[thread].extend(Hits::default(), ns);
                self.save(thread, saved);
            }
            Operation::Await { thread, awaited, ns } if self.awaited == Some(awaited) => {
                self.save(thread, |speedup| speedup * ns);
            }
            Operation::Inherit { child, parent } => self.ledger.inherit(child, parent),
            Operation::Block { thread, time } => {
                self.ledger.preblock(thread, time);
                self.spells[thread].end();
            }
            Operation::BumpInto { thread, holder } => self.ledger.bump_into(thread, holder),
            Operation::GetPast { thread, holder, ns, elapsed_ns } => {
                self.ledger.get_past(thread, holder, ns, elapsed_ns)
            }
            Operation::Wake { thread, waker, time } => {
                let by = waker.unwrap_or(thread);
                self.limit(thread, by, |ledger| ledger.postblock(thread, waker, time));
            }
            Operation::Poll { thread, ref peers, ns } => self.ledger.catch_up(thread, peers, ns),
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

    fn run(&mut self, thread: usize, share: f64, running_ns: f64) {
        let running = Hits { inside: share * running_ns, all: running_ns };
        let queueing = self.spells[thread].extend(running, 0.0);
        match (self.spin_queues[thread], self.bounded) {
            (None, _) => self.save(thread, |speedup| speedup * running.inside + queueing(speedup)),
            (Some(queue), bounded) => self.save(thread, |speedup| {
                queue.saving(speedup, speedup * share, bounded) * running_ns + queueing(speedup)
            }),
        }
    }

    fn save(&mut self, thread: usize, saved: impl Fn(f64) -> f64) {
        self.ledger.process(thread, from_fn(|lane| saved(self.speedups[lane])));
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
    let work = samples.filter(|(own, _)| script.waits[own.thread] && own.activity.is_work());
    let work = Hits::of(work.map(|(_, &inside)| inside));
    let load = (work.all * script.sample_ns() / available_ns).min(1.0);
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
    from_fn(|lane| 1.0 - visits / faster_visits(lane).max(1e-9))
}
