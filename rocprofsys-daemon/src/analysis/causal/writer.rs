//! From a history to a script.
//!
//! A thread's running time is cut into stretches wherever it meets another thread. A stretch is
//! often shorter than the gap between samples, and since the ledger takes minimums, that noise
//! would read as lost gain. So stretches that begin and end alike pool their samples.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::habits::Habits;
use super::history::{Awaited, Bond, Happening, Sleep, Step};
use super::script::{Activity, Cast, Operation, Sample, Script};

/// How far ahead a queue or a polling loop lets a thread run. It absorbs jitter, not a trend.
const SLACK_NS: f64 = 20e6;
/// Wake-ups that one thread makes this close together are one release of a barrier.
const SAME_RELEASE_NS: u64 = 500_000;
/// A polling sample is set against this many working threads, drawn by lot. All of them would
/// cost the square of the CPUs.
const MOST_PEERS: usize = 3;

/// What begins or ends a stretch, with its futex or marker.
#[derive(Clone, Copy, Default, Eq, Hash, PartialEq)]
enum Edge {
    #[default]
    Starts,
    Spawns,
    Preempted,
    Blocks(u64),
    Wakes(u64),
    WakesAnother(u64),
    Joins,
    Visits(usize),
    Enters(usize),
    Leaves(usize),
    Polls,
    IsPolledFor,
    IsWaitedFor(u64),
    Exits,
}

#[derive(Clone, Default)]
struct Cursor {
    /// When its stretch began, or `None` while it is off the CPU.
    since: Option<u64>,
    opening: Edge,
    /// The order of the first sample after it woke, or `None` while it sleeps.
    first_sample: Option<usize>,
    samples: Vec<Sample>,
    ranges: Vec<usize>,
    last_sample: Option<(u64, Activity)>,
    /// When it last took or released each lock, as far as sleeps show, and whether it holds it.
    locks: FxHashMap<Awaited, (u64, bool)>,
    /// Children that exited without waking it, each with the time.
    unreaped: Vec<(usize, u64)>,
    parent: Option<usize>,
    exited: Option<u64>,
}

struct Writer<'a> {
    cast: &'a Cast<'a>,
    habits: Habits,
    began: u64,
    script: Script,
    cursors: Vec<Cursor>,
    classes: FxHashMap<(u64, (Edge, Option<Edge>)), usize>,
    /// The threads with a sample in about the last period.
    on_cpu: Vec<usize>,
    samples_so_far: usize,
    /// The last thread to leave a CPU, and when.
    last_to_leave: Option<(usize, u64)>,
}

pub fn write(steps: &[Step], cast: &Cast) -> Script {
    let threads = cast.routines.len();
    let script =
        Script { waits: vec![false; threads], running_ns: vec![0.0; threads], ..Script::default() };
    let mut writer = Writer {
        cast,
        habits: Habits::of(steps, cast),
        began: steps.first().map_or(0, |first| first.time),
        script,
        cursors: vec![Cursor::default(); threads],
        classes: FxHashMap::default(),
        on_cpu: Vec::new(),
        samples_so_far: 0,
        last_to_leave: None,
    };
    let mut released = FxHashMap::default();
    for (position, step) in steps.iter().enumerate() {
        if let Happening::Wakes(Sleep { waker: Some(waker), bond: Bond::Barrier, .. }) =
            step.happening
            && released.get(&waker).is_none_or(|&until| step.time > until)
        {
            released.insert(waker, writer.meet(waker, &steps[position..]));
        }
        writer.step(step);
    }
    // A thread that sleeps at the end may have had a sample on its way there.
    let strays = writer.cursors.into_iter().flat_map(|cursor| cursor.samples);
    writer.script.samples.extend(strays);
    let elapsed_ns = steps.last().map_or(0, |last| last.time - writer.began);
    Script {
        classes: writer.classes.len(),
        processes: cast.processes.clone(),
        routines: cast.routines.clone(),
        elapsed_ns,
        ..writer.script
    }
}

impl Writer<'_> {
    fn push(&mut self, operation: Operation) {
        self.script.operations.push(operation);
    }

    /// Ends a running thread's stretch, and begins its next.
    fn cut(&mut self, thread: usize, time: u64, edge: Edge) {
        let cursor = &mut self.cursors[thread];
        let Some(since) = &mut cursor.since else { return };
        let running_ns = time.saturating_sub(std::mem::replace(since, time)) as f64;
        // A stretch that was picked for ending at a sample would have more than its share of them.
        let is_blurred = self.habits.is_among_brief_polls(thread);
        let edges = (cursor.opening, (!is_blurred).then_some(edge));
        if !(is_blurred && matches!(edge, Edge::Polls | Edge::IsPolledFor)) {
            cursor.opening = edge;
        }
        let next = self.classes.len();
        let class = *self.classes.entry((self.cast.routines[thread], edges)).or_insert(next);
        let first = self.script.samples.len();
        self.script.samples.append(&mut cursor.samples);
        let samples = first..self.script.samples.len();
        self.script.running_ns[thread] += running_ns;
        self.push(Operation::Run { thread, running_ns, class, samples });
    }

    fn take_cpu(&mut self, thread: usize, time: u64, ns: f64, awaited: Option<Awaited>) {
        let meets = |thread: usize| self.habits.threads[thread].meets_at_barriers;
        let left = self.last_to_leave.filter(|&(other, left)| left == time && meets(other));
        let behind = left.filter(|_| meets(thread)).map(|(other, _)| other);
        self.cursors[thread].since = Some(time);
        self.push(Operation::Queue { thread, behind, ns });
        self.script.operations.extend(awaited.map(|awaited| Operation::Await {
            thread,
            awaited,
            ns,
        }));
    }

    fn leave_cpu(&mut self, thread: usize, time: u64, edge: Edge) {
        self.cut(thread, time, edge);
        self.cursors[thread].since = None;
        self.last_to_leave = Some((thread, time));
    }

    fn wake(&mut self, thread: usize, edge: Edge) {
        self.cursors[thread].opening = edge;
        self.cursors[thread].first_sample = Some(self.samples_so_far);
    }

    fn fall_asleep(&mut self, thread: usize, time: u64, edge: Edge) {
        self.leave_cpu(thread, time, edge);
        let first = self.cursors[thread].first_sample.take();
        self.script.spells.extend(first.map(|first| (thread, first..self.samples_so_far)));
    }

    /// A barrier opens at the latest virtual arrival, so every sleeper first holds the waker back.
    /// Gives the time of the last wake-up of this release.
    fn meet(&mut self, waker: usize, following: &[Step]) -> u64 {
        let mut last = following[0].time;
        let mut met = Vec::new();
        self.cut(waker, last, Edge::WakesAnother(0));
        for step in following {
            if step.time > last + SAME_RELEASE_NS {
                break;
            }
            if let Happening::Wakes(Sleep { waker: Some(same), bond: Bond::Barrier, since, .. }) =
                step.happening
                && same == waker
            {
                if met.contains(&step.thread) || since > following[0].time {
                    break;
                }
                met.push(step.thread);
                last = step.time;
                self.push(Operation::HoldBack {
                    thread: waker,
                    by: step.thread,
                    lead_ns: step.time.saturating_sub(since) as f64,
                    certain: true,
                });
            }
        }
        last
    }

    fn step(&mut self, &Step { time, thread, happening }: &Step) {
        match happening {
            Happening::Starts { parent } => {
                if let Some(parent) = parent {
                    self.cut(parent, time, Edge::Spawns);
                    self.reap(parent, time);
                    self.push(Operation::Inherit { child: thread, parent });
                }
                self.wake(thread, Edge::Starts);
                self.cursors[thread].since = Some(time);
                self.cursors[thread].parent = parent;
            }
            Happening::Sample { stack } => self.sample(thread, time, stack),
            Happening::Preempted => self.leave_cpu(thread, time, Edge::Preempted),
            Happening::Runs { queued_ns, awaited } => {
                self.take_cpu(thread, time, queued_ns as f64, awaited)
            }
            Happening::Blocks(sleep) => self.block(thread, time, sleep),
            Happening::Wakes(sleep) => self.unblock(thread, time, sleep),
            Happening::Joins { other } => {
                self.cut(thread, time, Edge::Joins);
                let lead_ns =
                    self.cursors[other].exited.map_or(0, |exit| time.saturating_sub(exit)) as f64;
                self.push(Operation::HoldBack { thread, by: other, lead_ns, certain: true });
            }
            Happening::Visits { name } => {
                self.cut(thread, time, Edge::Visits(name));
                self.reap(thread, time);
                self.push(Operation::Visit { thread, name, time });
            }
            Happening::Enters { name } => {
                self.cut(thread, time, Edge::Enters(name));
                self.cursors[thread].ranges.push(name);
                self.push(Operation::Enter { thread, name, time });
            }
            Happening::Leaves { name } => {
                self.cut(thread, time, Edge::Leaves(name));
                self.cursors[thread].ranges.pop_if(|innermost| *innermost == name);
                self.push(Operation::Leave { thread, name, time });
            }
            Happening::Exits => self.exit(thread, time),
        }
    }

    fn exit(&mut self, thread: usize, time: u64) {
        self.fall_asleep(thread, time, Edge::Exits);
        self.reap(thread, time);
        let cursor = &mut self.cursors[thread];
        cursor.exited = Some(time);
        let Some(parent) = cursor.parent else { return };
        // Its parent's next child takes its place, which is as good as waiting.
        self.script.waits[thread] = true;
        if self.cast.is_process[thread] {
            self.cursors[parent].unreaped.push((thread, time));
        }
    }

    fn block(&mut self, thread: usize, time: u64, sleep: Sleep) {
        match self.habits.met_by_chance(thread, sleep) {
            Some(holder) => {
                self.cut(holder, time, Edge::IsWaitedFor(sleep.address));
                self.push(Operation::BumpInto { thread, holder });
            }
            None => self.script.waits[thread] = true,
        }
        self.fall_asleep(thread, time, Edge::Blocks(sleep.address));
        self.push(Operation::Block { thread, time: sleep.since });
    }

    fn unblock(&mut self, thread: usize, time: u64, sleep: Sleep) {
        let Sleep { waker, awaited, .. } = sleep;
        let ns = time.saturating_sub(sleep.since) as f64;
        let by_chance = self.habits.met_by_chance(thread, sleep);
        match waker {
            Some(waker) => self.release(waker, time, sleep, by_chance.is_some()),
            None => self.push(Operation::Await { thread, awaited, ns }),
        }
        match (by_chance, waker) {
            (Some(holder), _) => {
                let elapsed_ns = (time - self.began) as f64;
                self.push(Operation::GetPast { thread, holder, ns, elapsed_ns });
            }
            (None, Some(waker)) if sleep.bond == Bond::Queue => {
                let lead_ns = ns + SLACK_NS;
                self.push(Operation::HoldBack {
                    thread: waker,
                    by: thread,
                    lead_ns,
                    certain: false,
                });
            }
            _ => {}
        }
        self.push(Operation::Wake { thread, waker: waker.xor(by_chance), time });
        self.wake(thread, Edge::Wakes(sleep.address));
        let cursor = &mut self.cursors[thread];
        cursor
            .locks
            .extend(matches!(awaited, Awaited::Lock(..)).then_some((awaited, (time, true))));
        cursor.unreaped.retain(|&(child, _)| Some(child) != waker);
    }

    /// The waker's side of a wake-up.
    fn release(&mut self, waker: usize, time: u64, sleep: Sleep, by_chance: bool) {
        self.cut(waker, time, Edge::WakesAnother(sleep.address));
        self.script.waits[waker] |= sleep.bond != Bond::OneWay && !by_chance;
        if let awaited @ Awaited::Lock(..) = sleep.awaited {
            // It has held the lock since it last woke for it, or at least since the sleeper came.
            let held_since = match self.cursors[waker].locks.insert(awaited, (time, false)) {
                Some((taken, true)) if !by_chance => taken,
                released => sleep.since.max(released.map_or(0, |(time, _)| time)),
            };
            let ns = time.saturating_sub(held_since) as f64;
            self.push(Operation::Await { thread: waker, awaited, ns });
        }
    }

    /// No probe sees `wait` return at once, but a parent that goes on has most likely called it.
    fn reap(&mut self, parent: usize, time: u64) {
        for (child, exit) in std::mem::take(&mut self.cursors[parent].unreaped) {
            self.push(Operation::HoldBack {
                thread: parent,
                by: child,
                lead_ns: time.saturating_sub(exit) as f64,
                certain: false,
            });
        }
    }

    fn sample(&mut self, thread: usize, time: u64, stack: u32) {
        let activity = (self.cast.activity)(stack);
        let period = self.cast.sample_period_ns;
        let cursor = &mut self.cursors[thread];
        cursor.samples.push(Sample {
            order: self.samples_so_far,
            thread,
            stack,
            activity,
            range: cursor.ranges.last().copied().unwrap_or(0),
        });
        self.samples_so_far += 1;
        cursor.last_sample = Some((time, activity));
        self.on_cpu.retain(|&other| {
            other != thread
                && self.cursors[other]
                    .last_sample
                    .is_some_and(|(seen, _)| seen + period * 3 / 2 > time)
        });
        if activity == Activity::Polling && self.habits.threads[thread].polls_often {
            self.poll(thread, time);
        }
        self.on_cpu.push(thread);
    }

    /// A polling sample is one period of waiting, for the threads that were working at the time.
    fn poll(&mut self, thread: usize, time: u64) {
        let is_working = |other: &&usize| {
            self.cursors[**other].last_sample.is_some_and(|(_, seen)| seen != Activity::Polling)
        };
        let working = self.on_cpu.iter().filter(is_working).copied();
        let mut peers = Vec::from_iter(working.filter(|&own| self.habits.may_be_polled_for(own)));
        let first = FxBuildHasher.hash_one(time) as usize % peers.len().max(1);
        peers.rotate_left(first);
        peers.truncate(MOST_PEERS);
        self.cut(thread, time, Edge::Polls);
        peers.iter().for_each(|&peer| self.cut(peer, time, Edge::IsPolledFor));
        let ns = self.cast.sample_period_ns as f64;
        self.push(Operation::Poll { thread, peers: peers.as_slice().into(), ns });
        for peer in peers {
            // The credit of a thread whose own waits go unseen is out of date.
            let lead_ns = if self.habits.threads[peer].polls_briefly { SLACK_NS } else { 0.0 };
            self.push(Operation::HoldBack { thread, by: peer, lead_ns, certain: true });
            self.push(Operation::HoldBack {
                thread: peer,
                by: thread,
                lead_ns: SLACK_NS,
                certain: false,
            });
        }
    }
}
