//! Too few CPUs. A thread's time awake then shrinks as all the work around it does, by at most the
//! time that it stands in the run queue.

use rustc_hash::FxHashMap;

use super::ledger::lesser;
use super::script::Script;
use super::shares::Hits;

/// A thread since it last woke. Times are in nanoseconds.
#[derive(Clone, Copy)]
pub struct Spell {
    /// The candidate's share of the work that is done while the thread is awake.
    crowd: f64,
    running: Hits,
    queued_ns: f64,
}

impl Spell {
    /// For each thread. `in_candidate` is for each of the script's samples.
    pub fn of_threads(script: &Script, in_candidate: &[bool]) -> Vec<Self> {
        let mut own = FxHashMap::<u64, Hits>::default();
        let mut waiting_before = vec![Hits::default(); script.samples.len() + 1];
        for (sample, &inside) in script.samples.iter().zip(in_candidate) {
            *own.entry(script.routines[sample.thread]).or_default() += Hits::one(inside);
            if script.waits[sample.thread] {
                waiting_before[sample.order + 1] = Hits::one(inside);
            }
        }
        for order in 0..script.samples.len() {
            let earlier = waiting_before[order];
            waiting_before[order + 1] += earlier;
        }
        let mut crowds = FxHashMap::<u64, Hits>::default();
        for (thread, samples) in &script.spells {
            let routine = script.routines[*thread];
            let waiting = match script.waits[*thread] {
                true => waiting_before[samples.end] - waiting_before[samples.start],
                false => Hits::default(),
            };
            // Threads that never wait do not shrink; they do more. Among them, a thread needs
            // fewer turns only as its own work shrinks.
            let all = samples.len() as f64;
            let own = own.get(&routine).map_or(0.0, |own| own.share());
            let inside = waiting.inside + own * (all - waiting.all);
            *crowds.entry(routine).or_default() += Hits { inside, all };
        }
        let of_routine =
            |routine| Self::new(crowds.get(routine).map_or(0.0, |crowd| crowd.share()));
        script.routines.iter().map(of_routine).collect()
    }

    fn new(crowd: f64) -> Self {
        Self { crowd, running: Hits::default(), queued_ns: 0.0 }
    }

    pub fn end(&mut self) {
        *self = Self::new(self.crowd);
    }

    /// Adds to it, and gives for a speedup the queueing that is saved thereby.
    pub fn extend(&mut self, running: Hits, queued_ns: f64) -> impl Fn(f64) -> f64 + use<> {
        let before = self.saved();
        self.running += running;
        self.queued_ns += queued_ns;
        let after = self.saved();
        move |speedup| after(speedup) - before(speedup)
    }

    fn saved(self) -> impl Fn(f64) -> f64 {
        let awake_ns = self.running.all + self.queued_ns;
        let beyond_own = (self.crowd * awake_ns - self.running.inside).max(0.0);
        move |speedup| lesser(speedup * beyond_own, self.queued_ns)
    }
}
