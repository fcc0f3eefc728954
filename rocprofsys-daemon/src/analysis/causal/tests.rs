//! Each rule of the replay, on a made-up history whose answer is plain.

use super::history::{Awaited, Bond, Happening, Sleep, Step};
use super::replay::{Faster, Goal, replay};
use super::script::{Activity, Cast};
use super::writer;

/// The sampling period, and the unit of time.
const UNIT: u64 = 1_000_000;
const LOCK: Awaited = Awaited::Lock(1, 8);
// Stacks.
const A: u32 = 1;
const B: u32 = 2;
const POLLING: u32 = 3;
const UNDER_SPIN_LOCK: u32 = 4;
const AT_SPIN_LOCK: u32 = 5;

struct Job {
    steps: Vec<Step>,
    threads: usize,
    cpus: u32,
    bounded: bool,
}

impl Job {
    fn new(threads: usize) -> Self {
        let mut job = Self { steps: Vec::new(), threads, cpus: 128, bounded: true };
        (0..threads).for_each(|thread| job.add(0, thread, Happening::Starts { parent: None }));
        job
    }

    fn add(&mut self, time: u64, thread: usize, happening: Happening) {
        self.steps.push(Step { time: time * UNIT, thread, happening });
    }

    fn run(&mut self, thread: usize, stack: u32, start: u64, end: u64) {
        let sample = |unit| {
            let time = unit * UNIT + 1 + thread as u64;
            Step { time, thread, happening: Happening::Sample { stack } }
        };
        self.steps.extend((start..end).map(sample));
    }

    fn sleep(&mut self, thread: usize, until: (usize, Bond, Awaited), start: u64, end: u64) {
        let (waker, bond, awaited) = until;
        let sleep = Sleep { since: start * UNIT, address: 8, waker: Some(waker), bond, awaited };
        self.add(start, thread, Happening::Blocks(sleep));
        self.add(end, thread, Happening::Wakes(sleep));
        self.add(end, thread, Happening::Runs { queued_ns: 0, awaited: None });
    }

    fn queue(&mut self, thread: usize, start: u64, end: u64) {
        self.add(start, thread, Happening::Preempted);
        self.add(end, thread, Happening::Runs { queued_ns: (end - start) * UNIT, awaited: None });
    }

    fn visit(&mut self, thread: usize, time: u64) {
        self.add(time, thread, Happening::Visits { name: 1 });
    }

    /// In percent, at speedups of 10, 20 and 30%.
    fn gains(&self, stack: u32) -> [f64; 3] {
        let mut steps = self.steps.clone();
        steps.sort_by_key(Step::order);
        let end = steps[steps.len() - 1].time;
        let exit = |thread| Step { time: end, thread, happening: Happening::Exits };
        steps.extend((0..self.threads).map(exit));
        let cast = Cast {
            routines: (0..self.threads as u64).collect(),
            processes: vec![1; self.threads],
            is_process: vec![false; self.threads],
            sample_period_ns: UNIT,
            activity: &|stack| match stack {
                POLLING => Activity::Polling,
                UNDER_SPIN_LOCK => Activity::HoldingSpinLock,
                AT_SPIN_LOCK => Activity::AwaitingSpinLock,
                _ => Activity::Work,
            },
        };
        let script = writer::write(&steps, &cast);
        let samples = script.samples.iter().map(|sample| sample.stack == stack).collect();
        let faster = Faster { samples, awaited: None };
        let speedups = [0.1, 0.2, 0.3];
        let outcome =
            replay(&script, &faster, Goal::Throughput(1), speedups, self.bounded, self.cpus);
        outcome.gain.map(|gain| (gain * 100.0).round())
    }
}

/// When each of 500 rounds starts.
fn rounds(length: u64) -> impl Iterator<Item = u64> {
    (0..500).map(move |round| round * length)
}

/// Two threads work for 100 units in A and 80 in B, and the second then waits.
fn unequal_pair(bond: Option<Bond>) -> Job {
    let mut job = Job::new(2);
    for start in rounds(100) {
        job.run(0, A, start, start + 100);
        job.run(1, B, start, start + 80);
        match bond {
            Some(bond) => job.sleep(1, (0, bond, Awaited::Other), start + 80, start + 100),
            None => job.run(1, POLLING, start + 80, start + 100),
        }
        job.visit(0, start + 100);
    }
    job
}

/// The case that rocprofiler-systems tests itself with.
#[test]
fn at_a_barrier_the_slow_thread_gains_until_it_is_the_fast_one() {
    let job = unequal_pair(Some(Bond::Barrier));
    assert_eq!([job.gains(A), job.gains(B)], [[10.0, 20.0, 20.0], [0.0; 3]]);
}

#[test]
fn a_queue_gives_two_readings_and_an_exit_one() {
    let job = unequal_pair(Some(Bond::Queue));
    assert_eq!(job.gains(A), [10.0, 20.0, 20.0]);
    assert_eq!(Job { bounded: false, ..job }.gains(A), [10.0, 20.0, 30.0]);
    assert_eq!(unequal_pair(Some(Bond::OneWay)).gains(A), [10.0, 20.0, 30.0]);
}

#[test]
fn the_work_that_is_left_must_fit_on_the_cpus() {
    let job = Job { bounded: false, cpus: 2, ..unequal_pair(Some(Bond::Queue)) };
    assert_eq!(job.gains(A), [10.0, 20.0, 25.0]);
}

#[test]
fn spinning_is_waiting() {
    let job = unequal_pair(None);
    assert_eq!([job.gains(A), job.gains(B)], [[10.0, 20.0, 20.0], [0.0; 3]]);
}

#[test]
fn a_thread_that_runs_or_spins_only_now_and_then_holds_nobody_back() {
    let mut job = unequal_pair(None);
    job.threads += 1;
    job.add(0, 2, Happening::Starts { parent: None });
    job.run(2, POLLING, 40_010, 40_011);
    job.run(2, B, 45_090, 45_091);
    assert_eq!(job.gains(A), [10.0, 20.0, 20.0]);
}

/// As with OpenMP: one thread alone does A for 30% of each step, all do B for 60%, and each polls
/// for the rest. Steps are far shorter than a period, so each sample is as if drawn by lot.
#[test]
fn a_serial_part_gains_though_no_sample_shows_who_waited_for_it() {
    let mut job = Job::new(64);
    let mut lot = 1u64;
    for time in 0..5000 {
        for thread in 0..64 {
            lot = lot.wrapping_mul(6364136223846793005).wrapping_add(1);
            let stack = match (lot >> 33) % 10 {
                0..6 => B,
                6..9 if thread == 0 => A,
                _ => POLLING,
            };
            job.run(thread, stack, time, time + 1);
        }
        job.visit(0, time + 1);
    }
    let [serial, parallel] = [A, B].map(|stack| job.gains(stack)[2]);
    assert!(
        (8.0..=10.0).contains(&serial) && (17.0..=21.0).contains(&parallel),
        "{serial} {parallel}"
    );
}

#[test]
fn a_lock_that_is_never_free_absorbs_what_is_saved_outside_it() {
    let mut job = Job::new(2);
    for (turn, start) in rounds(10).enumerate() {
        let (holder, other) = (turn % 2, 1 - turn % 2);
        job.run(holder, A, start, start + 10);
        job.run(other, B, start, start + 6);
        job.sleep(other, (holder, Bond::OneWay, LOCK), start + 6, start + 10);
        job.visit(holder, start + 10);
    }
    assert_eq!([job.gains(A), job.gains(B)], [[10.0, 20.0, 30.0], [0.0; 3]]);
}

#[test]
fn a_lock_that_is_met_by_chance_costs_only_its_waits() {
    let mut job = Job { cpus: 2, ..Job::new(2) };
    for start in rounds(100) {
        job.run(0, A, start, start + 90);
        job.run(1, B, start, start + 100);
        job.sleep(0, (1, Bond::OneWay, LOCK), start + 90, start + 100);
        job.visit(0, start + 100);
    }
    assert_eq!([job.gains(A), job.gains(B)], [[9.0, 18.0, 27.0], [1.0, 2.0, 3.0]]);
}

/// Now and then thread 1 crosses thread 0, a few times in a row.
#[test]
fn a_background_thread_that_is_seldom_in_the_way_takes_no_gain() {
    for (bond, awaited) in [(Bond::OneWay, LOCK), (Bond::Queue, Awaited::Other)] {
        let mut job = Job::new(2);
        for start in rounds(400) {
            for turn in 0..8 {
                let (time, thread) = (start + turn as u64, turn % 2);
                job.sleep(thread, (1 - thread, bond, awaited), time, time + 1);
            }
            job.run(0, A, start + 8, start + 400);
            job.visit(0, start + 400);
        }
        assert_eq!(job.gains(A), [10.0, 20.0, 29.0], "{bond:?}");
    }
}

#[test]
fn a_busy_spin_lock_sets_the_pace() {
    let mut job = Job::new(2);
    for (turn, start) in rounds(10).enumerate() {
        let (holder, other) = (turn % 2, 1 - turn % 2);
        job.run(holder, UNDER_SPIN_LOCK, start, start + 10);
        job.run(other, B, start, start + 6);
        job.run(other, AT_SPIN_LOCK, start + 6, start + 10);
        job.visit(holder, start + 10);
    }
    assert_eq!([job.gains(UNDER_SPIN_LOCK), job.gains(B)], [[10.0, 20.0, 30.0], [0.0; 3]]);
}

#[test]
fn beside_a_thread_that_never_waits_only_ones_own_work_counts() {
    let mut job = Job { cpus: 1, ..Job::new(2) };
    for start in rounds(10) {
        job.run(0, A, start, start + 5);
        job.queue(1, start, start + 5);
        job.visit(0, start + 5);
        job.run(1, B, start + 5, start + 10);
        job.queue(0, start + 5, start + 10);
    }
    assert_eq!([job.gains(A), job.gains(B)], [[10.0, 20.0, 30.0], [0.0; 3]]);
}

/// Threads 0 and 1 share a CPU, and take longer than thread 2 on the other.
#[test]
fn threads_of_one_barrier_keep_their_cpus() {
    let mut job = Job { cpus: 2, ..Job::new(3) };
    for start in rounds(20) {
        job.run(0, A, start, start + 10);
        job.queue(1, start, start + 10);
        job.run(1, A, start + 10, start + 20);
        job.run(2, B, start, start + 10);
        for early in [2, 0] {
            job.sleep(early, (1, Bond::Barrier, Awaited::Other), start + 10, start + 20);
        }
        job.visit(1, start + 20);
    }
    assert_eq!([job.gains(A), job.gains(B)], [[10.0, 20.0, 30.0], [0.0; 3]]);
}
