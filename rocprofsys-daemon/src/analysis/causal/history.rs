//! What each thread did, in time order, as far as a replay cares.

use std::ops::Range;

use rocprofsys_common::event::{Header, kind};
use rocprofsys_common::task::state;
use rustc_hash::FxHashMap;

use super::retries::Retries;
use crate::analysis::index::Index;
use crate::analysis::markers::{Marked, Markers};
use crate::analysis::pairing::Pairing;
use crate::analysis::primitive::Primitive;
use crate::recording::{Event, Recording};

/// A replay takes some 170 bytes for each step. A sleep is three steps.
pub const MAX_STEPS: usize = 9_000_000;
const GIL_REQUESTS: [&str; 3] =
    ["PyEval_RestoreThread", "PyEval_AcquireThread", "PyGILState_Ensure"];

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
pub struct Sleep {
    /// When it began, or the first of the timeouts that led up to it.
    pub since: u64,
    /// The futex, or 0.
    pub address: u64,
    pub waker: Option<usize>,
    pub bond: Bond,
    pub awaited: Awaited,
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
    Blocks(Sleep),
    Wakes(Sleep),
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
    retries: Retries,
    /// By place.
    lost_turns: FxHashMap<u64, bool>,
    /// By thread: the steps of its latest timeouts in a row at the GIL.
    timeouts: FxHashMap<u32, Vec<Range<usize>>>,
    by_handle: FxHashMap<(u32, u64), Vec<usize>>,
}

impl History {
    pub fn read(recording: &Recording, index: &Index) -> Self {
        let mut reader = Reader {
            index,
            steps: Vec::new(),
            primitives: FxHashMap::default(),
            first_futexes: FxHashMap::default(),
            retries: Retries::default(),
            lost_turns: FxHashMap::default(),
            timeouts: FxHashMap::default(),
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
                let (since, address) = (fact.since.max(fact.began), fact.address);
                let sleep = Sleep {
                    since,
                    address,
                    waker: None,
                    bond: Bond::OneWay,
                    awaited: Awaited::Other,
                };
                self.steps.push(Step { time: since, thread, happening: Happening::Blocks(sleep) });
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
        let is_gil = primitive == Some(Primitive::Gil);
        if state == state::RUNNABLE || is_gil && waker.is_none() && self.lost_its_turn(wait.place) {
            self.add(tid, blocked, Happening::Preempted);
            self.add(tid, time, Happening::Runs { queued_ns: wait.duration, awaited: lock });
        } else {
            let sleep = Sleep { since: blocked, address, waker, bond, awaited };
            let sleep = self.retries.extend(tid, sleep, time);
            let first = self.steps.len();
            self.add(tid, blocked, Happening::Blocks(sleep));
            self.add(tid, woken, Happening::Wakes(sleep));
            self.link_timeouts(tid, is_gil, first..self.steps.len(), waker);
            self.add(tid, time, Happening::Runs { queued_ns: wait.runnable, awaited: None });
        }
        Some(())
    }

    /// Whether a thread waits for the GIL since Python took it away, as the kernel takes a CPU.
    fn lost_its_turn(&mut self, place: u64) -> bool {
        let asks = |function: &&str| GIL_REQUESTS.contains(function);
        let lost = self.lost_turns.entry(place);
        *lost.or_insert_with(|| !self.index.functions_at(place).iter().any(asks))
    }

    /// A thread asks for the GIL only after a first timeout. Any more are spent waiting for the
    /// thread that releases it in the end.
    fn link_timeouts(
        &mut self,
        tid: u32,
        is_gil: bool,
        steps: Range<usize>,
        holder: Option<usize>,
    ) {
        if is_gil && holder.is_none() {
            return self.timeouts.entry(tid).or_default().push(steps);
        }
        let timeouts = self.timeouts.remove(&tid).filter(|_| is_gil).unwrap_or_default();
        for position in timeouts.into_iter().skip(1).flatten() {
            if let Happening::Blocks(sleep) | Happening::Wakes(sleep) =
                &mut self.steps[position].happening
            {
                sleep.waker = holder;
            }
        }
    }

    fn lock(&mut self, pid: u32, primitive: Primitive, futex: u64) -> Awaited {
        let object = if primitive == Primitive::Gil { 0 } else { primitive.object(futex) };
        Awaited::Lock(pid, *self.first_futexes.entry((pid, object)).or_insert(futex))
    }
}
