//! From a history to the ledger's operations, which then serve every candidate and speedup.
//!
//! A thread's running time is cut into stretches wherever it meets another thread. A stretch is
//! often shorter than the gap between samples, and since the ledger takes minimums, that noise
//! would read as lost gain. So stretches that begin and end alike pool their samples.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::history::{Awaited, Bond, Happening, Step};

/// How far ahead a queue or a polling loop lets a thread run. It absorbs jitter, not a trend.
const SLACK_NS: f64 = 20e6;
/// Wake-ups that one thread makes this close together are one release of a barrier.
const SAME_RELEASE_NS: u64 = 500_000;

/// What a sampled thread was doing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    Work,
    /// Spinning until other threads arrive, or until one lets go of a lock.
    Polling(Bond),
    AwaitingGpu,
}

#[derive(Clone, Copy)]
pub struct Sample {
    pub thread: usize,
    pub stack: u32,
    pub activity: Activity,
    /// The innermost marker range, or 0.
    pub range: usize,
}

pub enum Operation {
    Run {
        thread: usize,
        running_ns: f64,
        runnable_ns: f64,
        class: usize,
        samples: Range<usize>,
    },
    Inherit {
        child: usize,
        parent: usize,
    },
    Block {
        thread: usize,
        time: u64,
    },
    Wake {
        thread: usize,
        waker: Option<usize>,
        time: u64,
    },
    Poll {
        thread: usize,
        peer: usize,
        ns: f64,
    },
    /// `certain` is false where only one reading of the recording has this limit.
    HoldBack {
        thread: usize,
        by: usize,
        lead_ns: f64,
        certain: bool,
    },
    /// Time that passes faster if what is awaited is the candidate.
    Await {
        thread: usize,
        awaited: Awaited,
        ns: f64,
    },
    Visit {
        thread: usize,
        name: usize,
        time: u64,
    },
    Enter {
        thread: usize,
        name: usize,
        time: u64,
    },
    Leave {
        thread: usize,
        name: usize,
        time: u64,
    },
}

#[derive(Default)]
pub struct Script {
    pub operations: Vec<Operation>,
    /// Grouped by stretch.
    pub samples: Vec<Sample>,
    pub classes: usize,
    /// For each thread, whether it ever waits. One that does not takes all the CPU it can get.
    pub waits: Vec<bool>,
    pub running_ns: Vec<f64>,
    pub elapsed_ns: u64,
}

/// What begins or ends a stretch, with its futex or marker.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
enum Edge {
    Starts,
    Spawns,
    Blocks(u64),
    Wakes(u64),
    WakesAnother(u64),
    Joins,
    Visits(usize),
    Enters(usize),
    Leaves(usize),
    Polls,
    IsPolledFor,
    Exits,
}

#[derive(Clone, Default)]
struct Cursor {
    /// `None` while it sleeps.
    since: Option<(u64, Edge)>,
    runnable_ns: u64,
    samples: Vec<Sample>,
    ranges: Vec<usize>,
    last_sample: Option<(u64, Activity)>,
    /// Whether it has polled or made progress, and so may be what a poller waits for.
    takes_part: bool,
    /// When it last took or released each lock, as far as sleeps show, and whether it holds it.
    locks: FxHashMap<Awaited, (u64, bool)>,
    /// Children that exited without waking it, each with the time.
    unreaped: Vec<(usize, u64)>,
    parent: Option<usize>,
    exited: Option<u64>,
}

/// What the script needs to know besides the steps.
pub struct Cast<'a> {
    /// For each thread, a number shared by those with the same start routine.
    pub routines: Vec<u64>,
    pub is_process: Vec<bool>,
    pub sample_period_ns: u64,
    pub activity: &'a dyn Fn(u32) -> Activity,
}

struct Writer<'a> {
    cast: &'a Cast<'a>,
    script: Script,
    cursors: Vec<Cursor>,
    classes: FxHashMap<(u64, Edge, Edge), usize>,
    /// The threads with a sample in about the last period.
    on_cpu: Vec<usize>,
}

pub fn write(steps: &[Step], cast: &Cast) -> Script {
    let threads = cast.routines.len();
    let script =
        Script { waits: vec![false; threads], running_ns: vec![0.0; threads], ..Script::default() };
    let mut writer = Writer {
        cast,
        script,
        cursors: vec![Cursor::default(); threads],
        classes: FxHashMap::default(),
        on_cpu: Vec::new(),
    };
    for step in steps {
        writer.cursors[step.thread].takes_part |= match step.happening {
            Happening::Sample { stack } => matches!((cast.activity)(stack), Activity::Polling(_)),
            happening => matches!(happening, Happening::Visits { .. }),
        };
    }
    let mut released = FxHashMap::default();
    for (position, step) in steps.iter().enumerate() {
        if let Happening::Wakes { waker: Some(waker), bond: Bond::Barrier, .. } = step.happening
            && released.get(&waker).is_none_or(|&until| step.time > until)
        {
            released.insert(waker, writer.meet(waker, &steps[position..]));
        }
        writer.step(step);
    }
    let elapsed_ns =
        steps.first().zip(steps.last()).map_or(0, |(first, last)| last.time - first.time);
    Script { classes: writer.classes.len(), elapsed_ns, ..writer.script }
}

impl Writer<'_> {
    fn push(&mut self, operation: Operation) {
        self.script.operations.push(operation);
    }

    /// Ends a running thread's stretch, and begins its next.
    fn cut(&mut self, thread: usize, time: u64, edge: Edge) {
        let cursor = &mut self.cursors[thread];
        let Some((since, opening)) = cursor.since else { return };
        cursor.since = Some((time, edge));
        let elapsed = time.saturating_sub(since);
        let runnable = std::mem::take(&mut cursor.runnable_ns).min(elapsed);
        let next = self.classes.len();
        let first = self.script.samples.len();
        let class =
            *self.classes.entry((self.cast.routines[thread], opening, edge)).or_insert(next);
        self.script.samples.append(&mut cursor.samples);
        let running_ns = (elapsed - runnable) as f64;
        let samples = first..self.script.samples.len();
        self.script.running_ns[thread] += running_ns;
        self.push(Operation::Run {
            thread,
            running_ns,
            runnable_ns: runnable as f64,
            class,
            samples,
        });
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
            if let Happening::Wakes { waker: Some(same), bond: Bond::Barrier, blocked, .. } =
                step.happening
                && same == waker
            {
                if met.contains(&step.thread) || blocked > following[0].time {
                    break;
                }
                met.push(step.thread);
                last = step.time;
                self.push(Operation::HoldBack {
                    thread: waker,
                    by: step.thread,
                    lead_ns: step.time.saturating_sub(blocked) as f64,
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
                self.cursors[thread].since = Some((time, Edge::Starts));
                self.cursors[thread].parent = parent;
            }
            Happening::Sample { stack } => self.sample(thread, time, stack),
            Happening::Preempted { ns } => self.cursors[thread].runnable_ns += ns,
            Happening::Blocks { address } => {
                self.cut(thread, time, Edge::Blocks(address));
                self.cursors[thread].since = None;
                self.script.waits[thread] = true;
                self.push(Operation::Block { thread, time });
            }
            Happening::Wakes { blocked, runnable_ns, waker, bond, awaited, address } => {
                let slept_ns = time.saturating_sub(blocked) as f64;
                match waker {
                    Some(waker) => {
                        self.before_waking(waker, thread, blocked..time, bond, awaited, address)
                    }
                    None => self.push(Operation::Await { thread, awaited, ns: slept_ns }),
                }
                self.push(Operation::Wake { thread, waker, time });
                let cursor = &mut self.cursors[thread];
                cursor.since = Some((time, Edge::Wakes(address)));
                cursor.runnable_ns = runnable_ns;
                cursor.locks.extend(
                    matches!(awaited, Awaited::Lock(..)).then_some((awaited, (time, true))),
                );
                cursor.unreaped.retain(|&(child, _)| Some(child) != waker);
            }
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
        self.cut(thread, time, Edge::Exits);
        self.reap(thread, time);
        let cursor = &mut self.cursors[thread];
        cursor.since = None;
        cursor.exited = Some(time);
        let Some(parent) = cursor.parent else { return };
        // Its parent's next child takes its place, which is as good as waiting.
        self.script.waits[thread] = true;
        if self.cast.is_process[thread] {
            self.cursors[parent].unreaped.push((thread, time));
        }
    }

    fn before_waking(
        &mut self,
        waker: usize,
        sleeper: usize,
        sleep: Range<u64>,
        bond: Bond,
        awaited: Awaited,
        address: u64,
    ) {
        self.cut(waker, sleep.end, Edge::WakesAnother(address));
        self.script.waits[waker] |= bond != Bond::OneWay;
        if let Awaited::Lock(..) = awaited {
            // It has held the lock since it last woke for it, or at least since the sleeper came.
            let held_since = match self.cursors[waker].locks.insert(awaited, (sleep.end, false)) {
                Some((taken, true)) => taken,
                released => sleep.start.max(released.map_or(0, |(time, _)| time)),
            };
            self.push(Operation::Await {
                thread: waker,
                awaited,
                ns: sleep.end.saturating_sub(held_since) as f64,
            });
        }
        if bond == Bond::Queue {
            let lead_ns = sleep.end.saturating_sub(sleep.start) as f64 + SLACK_NS;
            self.push(Operation::HoldBack { thread: waker, by: sleeper, lead_ns, certain: false });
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

    /// A polling sample is one period of waiting, for the threads that were working at the time.
    fn sample(&mut self, thread: usize, time: u64, stack: u32) {
        let activity = (self.cast.activity)(stack);
        let period = self.cast.sample_period_ns;
        let cursor = &mut self.cursors[thread];
        cursor.samples.push(Sample {
            thread,
            stack,
            activity,
            range: cursor.ranges.last().copied().unwrap_or(0),
        });
        cursor.last_sample = Some((time, activity));
        self.on_cpu.retain(|&other| {
            other != thread
                && self.cursors[other]
                    .last_sample
                    .is_some_and(|(seen, _)| seen + period * 3 / 2 > time)
        });
        if let Activity::Polling(bond) = activity {
            let is_working = |other: &&usize| {
                matches!(
                    self.cursors[**other].last_sample,
                    Some((_, Activity::Work | Activity::AwaitingGpu))
                )
            };
            let (known, others): (Vec<usize>, Vec<usize>) = self
                .on_cpu
                .iter()
                .filter(is_working)
                .partition(|&&other| self.cursors[other].takes_part);
            self.cut(thread, time, Edge::Polls);
            let mut ns = period as f64;
            for peer in if known.is_empty() { others } else { known } {
                self.cut(peer, time, Edge::IsPolledFor);
                self.push(Operation::Poll { thread, peer, ns: std::mem::take(&mut ns) });
                if bond != Bond::OneWay {
                    self.push(Operation::HoldBack {
                        thread: peer,
                        by: thread,
                        lead_ns: SLACK_NS,
                        certain: false,
                    });
                }
            }
        }
        self.on_cpu.push(thread);
    }
}
