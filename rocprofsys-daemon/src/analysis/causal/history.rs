//! What each thread did, in time order, as far as a replay cares.

use rocprofsys_common::event::{Header, kind};
use rocprofsys_common::task::state;
use rustc_hash::FxHashMap;

use crate::analysis::index::Index;
use crate::analysis::markers::{Marked, Markers};
use crate::analysis::pairing::Pairing;
use crate::analysis::primitive::Primitive;
use crate::recording::{Event, Recording};

/// A replay takes some 170 bytes for each step. A sleep is three steps.
pub const MAX_STEPS: usize = 9_000_000;

/// What a wake-up says about the two threads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bond {
    /// A lock or an exit: the waker does not need the sleeper.
    OneWay,
    Barrier,
    /// A condition, semaphore or pipe. If its queue is bounded, the waker cannot run far ahead.
    Queue,
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Awaited {
    /// By process and address.
    Lock(u32, u64),
    Gpu,
    Io,
    Other,
}

#[derive(Clone, Copy, Debug)]
pub enum Happening {
    Starts {
        parent: Option<usize>,
    },
    Sample {
        stack: u32,
    },
    Preempted,
    /// It has waited its turn, and has a CPU again.
    Runs {
        queued_ns: u64,
        /// The lock, if that is what it took turns at.
        awaited: Option<Awaited>,
    },
    Blocks {
        address: u64,
        /// The lock that it waits for, and the thread that will release it.
        behind: Option<(Awaited, usize)>,
    },
    Wakes {
        blocked: u64,
        waker: Option<usize>,
        bond: Bond,
        awaited: Awaited,
        address: u64,
    },
    /// It has seen another thread's exit, perhaps without having to wait.
    Joins {
        other: usize,
    },
    /// `name` is a position in [`History::names`].
    Visits {
        name: usize,
    },
    Enters {
        name: usize,
    },
    Leaves {
        name: usize,
    },
    Exits,
}

#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub time: u64,
    /// A position in the index.
    pub thread: usize,
    pub happening: Happening,
}

impl Step {
    /// One thread leaves a CPU and the next takes it at the same instant.
    pub fn order(&self) -> (u64, bool) {
        (self.time, matches!(self.happening, Happening::Runs { .. }))
    }
}

pub struct History {
    pub steps: Vec<Step>,
    /// Of markers and progress functions.
    pub names: Vec<String>,
    pub damaged_blocks: usize,
}

struct Reader<'a> {
    index: &'a Index<'a>,
    steps: Vec<Step>,
    primitives: FxHashMap<(u32, u64, u64), Primitive>,
    /// By process and lock. Some locks have several futexes, and the first one seen stands for all.
    first_futexes: FxHashMap<(u32, u64), u64>,
    by_handle: FxHashMap<(u32, u64), Vec<usize>>,
}

impl History {
    pub fn read(recording: &Recording, index: &Index) -> Self {
        let mut reader = Reader {
            index,
            steps: Vec::new(),
            primitives: FxHashMap::default(),
            first_futexes: FxHashMap::default(),
            by_handle: FxHashMap::default(),
        };
        reader.add_lives();
        let mut markers = Markers::new(index);
        let mut pairing = Pairing::default();
        let damaged_blocks = recording.for_each_event(|event| {
            if event.is_call() {
                pairing.call(event);
                markers.call(event).into_iter().for_each(|marked| reader.add_marker(event, marked));
            } else if event.header.kind == kind::RETURN {
                for open in pairing.returned(event) {
                    markers.returned(open.event(), event);
                    reader.add_join(open.event(), event);
                }
            } else if event.header.kind == kind::SAMPLE {
                reader.add(
                    event.header.tid,
                    event.header.time,
                    Happening::Sample { stack: event.word(0) as u32 },
                );
            } else {
                reader.add_wait(event);
            }
        });
        reader.steps.sort_by_key(Step::order);
        Self {
            steps: reader.steps,
            names: markers.ranges.into_iter().map(|range| range.name).collect(),
            damaged_blocks,
        }
    }
}

impl Reader<'_> {
    fn add(&mut self, tid: u32, time: u64, happening: Happening) {
        self.steps.extend(
            self.index
                .thread_at(tid, time)
                .filter(|_| self.steps.len() < MAX_STEPS)
                .map(|thread| Step { time, thread, happening }),
        );
    }

    fn add_lives(&mut self) {
        for (thread, fact) in self.index.threads.iter().enumerate() {
            let parent = self.index.thread_at(fact.creator, fact.began);
            self.steps.push(Step {
                time: fact.began,
                thread,
                happening: Happening::Starts { parent },
            });
            // A sleep that lasts to the end has no event.
            if fact.ended == 0 && fact.state > state::RUNNABLE {
                self.steps.push(Step {
                    time: fact.since.max(fact.began),
                    thread,
                    happening: Happening::Blocks { address: fact.address, behind: None },
                });
            }
            self.steps.push(Step {
                time: self.index.end_of(fact),
                thread,
                happening: Happening::Exits,
            });
            self.by_handle.entry((fact.pid, fact.handle)).or_default().push(thread);
        }
    }

    fn add_marker(&mut self, event: Event, marked: Marked) {
        let (own_tid, time) = (event.header.tid, event.header.time);
        match marked {
            Marked::Point { name } => self.add(own_tid, time, Happening::Visits { name }),
            Marked::Range { name, tid, start, .. } => {
                self.add(tid, start, Happening::Enters { name });
                self.add(own_tid, time, Happening::Leaves { name });
            }
        }
    }

    fn add_join(&mut self, call: Event, done: Event) -> Option<()> {
        self.index
            .function(call.header.code)
            .filter(|function| function.name.contains("join") && done.word(1) as u32 == 0)?;
        let namesakes = self.by_handle.get(&(call.header.pid, call.argument(0)))?;
        let other = *namesakes[..namesakes
            .partition_point(|&thread| self.index.threads[thread].began < call.header.time)]
            .last()?;
        self.add(done.header.tid, done.header.time, Happening::Joins { other });
        Some(())
    }

    fn add_wait(&mut self, event: Event) -> Option<()> {
        let wait = event.wait()?;
        let Header { pid, tid, time, code, .. } = *event.header;
        let state = u32::from(code);
        let address = wait.address;
        let blocked = time.checked_sub(wait.duration)?;
        let woken = time.checked_sub(wait.runnable)?;
        let primitive = state::is_futex(state).then(|| {
            *self.primitives.entry((pid, address, wait.place)).or_insert_with(|| {
                self.index.primitive(pid, address, wait.place, state == state::LOCK)
            })
        });
        let (bond, awaited) = match (primitive, state) {
            (Some(lock), _) if lock.is_lock() => (Bond::OneWay, self.lock(pid, lock, address)),
            (Some(Primitive::Barrier), _) => (Bond::Barrier, Awaited::Other),
            (Some(Primitive::Join), _) | (_, state::SLEEP) => (Bond::OneWay, Awaited::Other),
            (_, state::GPU) => (Bond::OneWay, Awaited::Gpu),
            (_, state::IO) if wait.waker == 0 => (Bond::OneWay, Awaited::Io),
            _ => (Bond::Queue, Awaited::Other),
        };
        let waker = self.index.thread_at(wait.waker, woken);
        let lock = Some(awaited).filter(|awaited| matches!(awaited, Awaited::Lock(..)));
        // A wait for the GIL that times out is a time slice, which Python deals as the kernel does.
        if state == state::RUNNABLE || primitive == Some(Primitive::Gil) && waker.is_none() {
            self.add(tid, blocked, Happening::Preempted);
            self.add(tid, time, Happening::Runs { queued_ns: wait.duration, awaited: lock });
        } else {
            self.add(tid, blocked, Happening::Blocks { address, behind: lock.zip(waker) });
            self.add(tid, woken, Happening::Wakes { blocked, waker, bond, awaited, address });
            self.add(tid, time, Happening::Runs { queued_ns: wait.runnable, awaited: None });
        }
        Some(())
    }

    fn lock(&mut self, pid: u32, primitive: Primitive, futex: u64) -> Awaited {
        let object = if primitive == Primitive::Gil { 0 } else { primitive.object(futex) };
        Awaited::Lock(pid, *self.first_futexes.entry((pid, object)).or_insert(futex))
    }
}
