//! The delay ledger of Coz and rocprofiler-systems, run over a recording instead of a program.
//!
//! They imitate a speedup by pausing every other thread, and a thread's local delay says how much
//! of that it has been excused. Here nothing is paused: the local delay is the time that the thread
//! would have saved, its credit. One ledger keeps `N` speedups side by side.
//! docs/causal.md sets each operation beside its counterpart.

/// Nanoseconds, for each speedup.
pub type Credit<const N: usize> = [f64; N];

/// A thread that saved all of its time would take a lock infinitely often.
const LEAST_INTERVAL: f64 = 0.1;

pub struct Ledger<const N: usize> {
    local: Vec<Credit<N>>,
    blocked_since: Vec<u64>,
    /// For a thread that has bumped into a lock's holder, that one's credit at the time.
    of_holder: Vec<Credit<N>>,
    global: Credit<N>,
}

fn combine<const N: usize>(into: &mut Credit<N>, other: Credit<N>, rule: impl Fn(f64, f64) -> f64) {
    into.iter_mut().zip(other).for_each(|(own, other)| *own = rule(*own, other));
}

// Unlike `f64::min`, these need not think of NaN, and so become one instruction.
pub fn lesser(a: f64, b: f64) -> f64 {
    if a < b { a } else { b }
}

fn greater(a: f64, b: f64) -> f64 {
    if a > b { a } else { b }
}

impl<const N: usize> Ledger<N> {
    pub fn new(threads: usize) -> Self {
        let local = vec![[0.0; N]; threads];
        Self { of_holder: local.clone(), local, blocked_since: vec![0; threads], global: [0.0; N] }
    }

    pub fn local(&self, thread: usize) -> Credit<N> {
        self.local[thread]
    }

    /// The most that any thread has saved since `baseline` was the global delay.
    pub fn total_delay(&self, baseline: Credit<N>) -> Credit<N> {
        std::array::from_fn(|lane| self.global[lane] - baseline[lane])
    }

    /// The thread has run in the candidate, and saved this much.
    pub fn process(&mut self, thread: usize, saved: Credit<N>) {
        combine(&mut self.local[thread], saved, |own, saved| own + saved);
        combine(&mut self.global, self.local[thread], greater);
    }

    pub fn preblock(&mut self, thread: usize, time: u64) {
        self.blocked_since[thread] = time;
    }

    /// The thread resumes when its waker would have woken it, or at once if that would have been
    /// before it blocked. After a timer or a device, the credit stays as it was.
    pub fn postblock(&mut self, thread: usize, waker: Option<usize>, time: u64) {
        if let Some(waker) = waker {
            self.credit(thread, waker, time.saturating_sub(self.blocked_since[thread]) as f64);
        }
    }

    /// The thread finds a lock taken by chance. In a faster run it would meet some other hold, so
    /// the two credits say nothing of each other. Only what the holder saves from now on does.
    pub fn bump_into(&mut self, thread: usize, holder: usize) {
        self.of_holder[thread] = self.local[holder];
    }

    /// A shorter hold is both met less often and left sooner. A holder that has got ahead in the
    /// `elapsed_ns` so far takes the lock more often, so the wait may also grow.
    pub fn get_past(&mut self, thread: usize, holder: usize, waited_ns: f64, elapsed_ns: f64) {
        let mut saved = self.local[holder];
        combine(&mut saved, self.of_holder[thread], |now, before| {
            let hold = 1.0 - ((now - before) / waited_ns.max(1.0)).clamp(0.0, 1.0);
            let interval = greater(1.0 - now / elapsed_ns.max(1.0), LEAST_INTERVAL);
            waited_ns * (1.0 - hold * hold / interval)
        });
        self.process(thread, saved);
    }

    /// The thread rises towards the highest of others' credits, as far as its spare time allows.
    pub fn catch_up(&mut self, thread: usize, others: &[usize], spare_ns: f64) {
        let mut highest = self.local[thread];
        others.iter().for_each(|&other| combine(&mut highest, self.local[other], greater));
        combine(&mut self.local[thread], highest, |own, highest| lesser(own + spare_ns, highest));
    }

    /// The thread takes another's credit, as far as the time that it had to spare allows.
    pub fn credit(&mut self, thread: usize, from: usize, spare_ns: f64) {
        let theirs = self.local[from];
        combine(&mut self.local[thread], theirs, |own, theirs| lesser(own + spare_ns, theirs));
    }

    /// The thread cannot get further ahead of another than this, as at a barrier or a full queue.
    pub fn hold_back(&mut self, thread: usize, by: usize, lead_ns: f64) {
        let theirs = self.local[by];
        combine(&mut self.local[thread], theirs, |own, theirs| lesser(own, theirs + lead_ns));
    }

    pub fn inherit(&mut self, child: usize, parent: usize) {
        self.local[child] = self.local[parent];
    }

    /// Levels every credit at the start of a window, and gives the global delay.
    pub fn sync(&mut self) -> Credit<N> {
        self.local.fill(self.global);
        self.global
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn credits_equal_the_time_that_a_faster_program_saves(
            steps in prop::collection::vec((0..4usize, 0..4usize, 0..1000u64, any::<bool>()), 0..60)
        ) {
            compare_with_a_simulation(steps);
        }
    }

    /// Runs the faster program on its own clocks. Each step has a thread work, perhaps in the
    /// candidate, and then wait for another.
    fn compare_with_a_simulation(steps: Vec<(usize, usize, u64, bool)>) {
        const SPEEDUPS: [f64; 3] = [0.0, 0.25, 1.0];
        let mut ledger = Ledger::<3>::new(4);
        let mut real = [0u64; 4];
        let mut faster = [[0.0f64; 3]; 4];
        for (thread, other, work, in_candidate) in steps {
            let saved =
                SPEEDUPS.map(|speedup| if in_candidate { speedup * work as f64 } else { 0.0 });
            ledger.process(thread, saved);
            real[thread] += work;
            faster[thread] =
                std::array::from_fn(|lane| faster[thread][lane] + work as f64 - saved[lane]);
            if real[other] >= real[thread] {
                ledger.preblock(thread, real[thread]);
                ledger.postblock(thread, Some(other), real[other]);
            } else {
                ledger.hold_back(thread, other, (real[thread] - real[other]) as f64);
            }
            real[thread] = real[thread].max(real[other]);
            faster[thread] =
                std::array::from_fn(|lane| faster[thread][lane].max(faster[other][lane]));

            let [none, some, all] = ledger.local(thread);
            assert_eq!([none, some, all], faster[thread].map(|time| real[thread] as f64 - time));
            assert!(none == 0.0 && some <= all && all <= ledger.total_delay([0.0; 3])[2]);
        }
        let baseline = ledger.sync();
        assert!((0..4).all(|thread| ledger.local(thread) == baseline));
        assert_eq!(ledger.total_delay(baseline), [0.0; 3]);
    }

    #[test]
    fn a_timer_forgives_nothing_and_a_child_inherits() {
        let mut ledger = Ledger::<1>::new(3);
        ledger.process(0, [30.0]);
        ledger.preblock(1, 0);
        ledger.postblock(1, None, 100);
        ledger.inherit(2, 0);
        assert_eq!([0, 1, 2].map(|thread| ledger.local(thread)), [[30.0], [0.0], [30.0]]);
    }
}
