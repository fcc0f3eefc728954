//! One candidate's run through the script, at every speedup at once.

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

/// The candidate's share of the samples of each class, and of the threads that wait.
fn shares(script: &Script, faster: &Faster) -> (Vec<f64>, f64) {
    let (mut classes, mut waiting) = (vec![[0.0; 2]; script.classes], [0.0; 2]);
    for operation in &script.operations {
        if let Operation::Run { thread, class, samples, .. } = operation {
            let found = [
                faster.samples[samples.clone()].iter().filter(|&&inside| inside).count() as f64,
                samples.len() as f64,
            ];
            for sum in [Some(&mut classes[*class]), script.waits[*thread].then_some(&mut waiting)]
                .into_iter()
                .flatten()
            {
                *sum = [sum[0] + found[0], sum[1] + found[1]];
            }
        }
    }
    let share = |[inside, all]: [f64; 2]| inside / all.max(1.0);
    (classes.into_iter().map(share).collect(), share(waiting))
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
    let (threads, (class_shares, waiting_share)) = (script.waits.len(), shares(script, faster));
    let all_ns: f64 = script.running_ns.iter().sum();
    let waiting_weight = script
        .running_ns
        .iter()
        .zip(&script.waits)
        .filter(|(_, waits)| **waits)
        .map(|(ns, _)| ns)
        .sum::<f64>()
        / all_ns.max(1.0);
    let (mut ledger, mut blame) = (Ledger::<N>::new(threads), vec![0.0; threads]);
    let baseline = ledger.sync();
    let mut series: FxHashMap<usize, Series<N>> = FxHashMap::default();
    let (mut latency_saved, mut latency_ns) = ([0.0; N], 0i64);
    for operation in &script.operations {
        let mut limit =
            |ledger: &mut Ledger<N>, thread: usize, by: usize, apply: &dyn Fn(&mut Ledger<N>)| {
                let before = ledger.local(thread)[N - 1];
                apply(ledger);
                blame[by] += (before - ledger.local(thread)[N - 1]).max(0.0);
            };
        match *operation {
            Operation::Run { thread, running_ns, runnable_ns, class, ref samples } => {
                let inside =
                    faster.samples[samples.clone()].iter().filter(|&&inside| inside).count() as f64;
                let share = (inside + PRIOR_SAMPLES * class_shares[class])
                    / (samples.len() as f64 + PRIOR_SAMPLES);
                // On too few CPUs a thread gains as the work around it shrinks, by at most the time
                // that it stood in the queue. Threads that never wait do not shrink; they do more.
                let crowd = if script.waits[thread] {
                    waiting_weight * waiting_share + (1.0 - waiting_weight) * share
                } else {
                    share
                };
                let (own_ns, crowded_ns) = (share * running_ns, crowd * (running_ns + runnable_ns));
                let shared_ns = (crowded_ns - own_ns).max(0.0);
                if own_ns + shared_ns > 0.0 {
                    ledger.process(
                        thread,
                        speedups.map(|speedup| {
                            speedup * own_ns + (speedup * shared_ns).min(runnable_ns)
                        }),
                    );
                }
            }
            Operation::Await { thread, awaited, ns } if faster.awaited == Some(awaited) => {
                ledger.process(thread, speedups.map(|speedup| speedup * ns))
            }
            Operation::Inherit { child, parent } => ledger.inherit(child, parent),
            Operation::Block { thread, time } => ledger.preblock(thread, time),
            Operation::Wake { thread, waker, time } => {
                limit(&mut ledger, thread, waker.unwrap_or(thread), &|ledger| {
                    ledger.postblock(thread, waker, time)
                })
            }
            Operation::Poll { thread, peer, ns } => {
                limit(&mut ledger, thread, peer, &|ledger| ledger.credit(thread, peer, ns))
            }
            Operation::HoldBack { thread, by, lead_ns, certain } if certain || bounded => {
                limit(&mut ledger, thread, by, &|ledger| ledger.hold_back(thread, by, lead_ns))
            }
            Operation::Visit { thread, name, time } | Operation::Leave { thread, name, time }
                if goal == Goal::Throughput(name) =>
            {
                let visit = (time, ledger.local(thread));
                let own = series.entry(thread).or_insert(Series { visits: 0.0, ends: [visit; 2] });
                (own.visits, own.ends[1]) = (own.visits + 1.0, visit);
            }
            Operation::Enter { thread, name, time } | Operation::Leave { thread, name, time }
                if goal == Goal::Latency(name) =>
            {
                let sign = if matches!(operation, Operation::Leave { .. }) { 1 } else { -1 };
                latency_ns = latency_ns.wrapping_add((time as i64).wrapping_mul(sign));
                latency_saved
                    .iter_mut()
                    .zip(ledger.local(thread))
                    .for_each(|(sum, credit)| *sum += sign as f64 * credit);
            }
            _ => {}
        }
    }
    let (gain, window_ns) = match goal {
        Goal::Throughput(_) => (throughput_gain(series.into_values().collect()), script.elapsed_ns),
        Goal::Latency(_) => (latency_saved.map(|saved| saved / latency_ns.max(1) as f64), 0),
        Goal::EndToEnd { thread, elapsed_ns } => {
            (ledger.local(thread).map(|saved| saved / elapsed_ns.max(1) as f64), elapsed_ns)
        }
    };
    // However it is ordered, the work that is left must fit on the CPUs.
    let is_work = |(sample, _): &(&super::script::Sample, &bool)| {
        script.waits[sample.thread] && sample.activity == Activity::Work
    };
    let work = script
        .samples
        .iter()
        .zip(&faster.samples)
        .filter(is_work)
        .fold([0.0; 2], |[all, inside], (_, &is)| [all + 1.0, inside + f64::from(u8::from(is))]);
    let load = (all_ns * work[0]
        / script.samples.len().max(1) as f64
        / (f64::from(cpus) * window_ns as f64))
        .min(1.0);
    let has_cap = window_ns > 0 && !matches!(faster.awaited, Some(Awaited::Lock(..)));
    let cap = speedups.map(|speedup| {
        if has_cap { 1.0 - load * (1.0 - speedup * work[1] / work[0].max(1.0)) } else { 1.0 }
    });
    Outcome {
        gain: std::array::from_fn(|lane| gain[lane].min(cap[lane]).clamp(0.0, 1.0)),
        out_of_cpus: cap[N - 1] < gain[N - 1],
        total_delay: ledger.total_delay(baseline),
        ledger,
        blame,
    }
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
            let (blocked, end) = (start + 80 * UNIT, start + 100 * UNIT);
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
