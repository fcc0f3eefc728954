//! Spin locks change hands far more often than samples fall, so a replay cannot follow them one by
//! one. A process's spin locks are one queue instead, known by its load.

use rustc_hash::FxHashMap;

use super::script::{Activity, Script};
use super::shares::Hits;

/// Sampling noise can put one lock's load this high. Any more means that there are several.
const MOST_LOAD_OF_ONE: f64 = 1.1;
/// A thread that waits for less than this share of its time is not held up.
const LEAST_WAITING: f64 = 0.02;

/// The queue, as one thread that waits in it sees it.
#[derive(Clone, Copy)]
pub struct SpinQueue {
    /// The share of the thread's running time that it waits.
    waiting: f64,
    /// The share of the time that a lock is held, on average.
    load: f64,
    /// The candidate's share of that.
    share: f64,
}

impl SpinQueue {
    /// For each thread. `in_candidate` is for each of the script's samples.
    pub fn of_threads(script: &Script, in_candidate: &[bool]) -> Vec<Option<Self>> {
        let sample_ns = script.sample_ns();
        let mut waiting_ns = vec![0.0; script.waits.len()];
        let mut holds = FxHashMap::<u32, Hits>::default();
        for (sample, &inside) in script.samples.iter().zip(in_candidate) {
            if sample.activity == Activity::AwaitingSpinLock {
                waiting_ns[sample.thread] += sample_ns;
            } else if sample.activity == Activity::HoldingSpinLock {
                *holds.entry(script.processes[sample.thread]).or_default() += Hits::one(inside);
            }
        }
        let of_thread = |thread: usize| {
            let waiting = waiting_ns[thread] / script.running_ns[thread].max(1.0);
            let holds = holds.get(&script.processes[thread]).copied().unwrap_or_default();
            let load = holds.all * sample_ns / script.elapsed_ns.max(1) as f64;
            (waiting >= LEAST_WAITING).then(|| Self {
                waiting: waiting.min(1.0),
                load: (load / (load / MOST_LOAD_OF_ONE).ceil().max(1.0)).min(1.0),
                share: holds.share(),
            })
        };
        (0..script.waits.len()).map(of_thread).collect()
    }

    /// The share of its time that the thread saves, given the share that its own work does. Its
    /// waits shrink as the holds do. If `bounded`, the holds that are left must fit in the lock.
    pub fn saving(self, speedup: f64, own: f64, bounded: bool) -> f64 {
        let shorter_holds = speedup * self.share * self.load;
        // The lock sets the pace only as far as others, too, keep it busy.
        let saving = own + (shorter_holds * self.load - own).clamp(0.0, self.waiting);
        if bounded { saving.min(1.0 - self.load + shorter_holds) } else { saving }
    }
}
