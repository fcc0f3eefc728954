//! How often each lock was taken and how long it was held, from the lock domains' calls.

use std::collections::hash_map::Entry;

use rocprofsys_common::event::{Header, Wait};
use rocprofsys_common::filter::domain;
use rocprofsys_proto::Function;
use rustc_hash::FxHashMap;

use crate::analysis::index::Index;
use crate::analysis::primitive::Primitive;
use crate::recording::Event;

#[derive(Clone, Copy, PartialEq)]
enum Action {
    /// One probe at the entry. The lock is held once the thread's waits for it have ended.
    Take,
    TakeIfSuccessful,
    Release,
    /// Releases the mutex in the second argument, and has it again on return.
    ConditionWait,
}

#[derive(Clone, Copy)]
pub struct Held {
    pub kind: Primitive,
    pub acquisitions: u64,
    /// The total and the longest, once a hold has been seen to end.
    pub ns: Option<(u64, u64)>,
}

impl Held {
    fn add(&mut self, ns: u64) {
        let (total, longest) = self.ns.unwrap_or_default();
        self.ns = Some((total + ns, longest.max(ns)));
    }
}

pub struct Holds {
    actions: Vec<Option<(Primitive, Action)>>,
    /// By process and address.
    pub locks: FxHashMap<(u32, u64), Held>,
    /// By thread and address: when it was taken, and how many times over.
    taken: FxHashMap<(u32, u64), (u64, u32)>,
    /// The lock that each thread last began to take.
    taking: FxHashMap<u32, u64>,
    /// By place.
    is_condition: FxHashMap<u64, bool>,
}

fn action(function: &Function) -> Option<(Primitive, Action)> {
    let kind = match function.domain_id {
        domain::MUTEX => Primitive::Mutex,
        domain::RWLOCK => Primitive::Rwlock,
        domain::SPIN => Primitive::Spin,
        domain::COND if function.name.ends_with("wait") => {
            return Some((Primitive::Mutex, Action::ConditionWait));
        }
        _ => return None,
    };
    let take = if function.result.is_empty() { Action::Take } else { Action::TakeIfSuccessful };
    Some((kind, if function.name.ends_with("unlock") { Action::Release } else { take }))
}

impl Holds {
    pub fn new(index: &Index) -> Self {
        // A retake counts only beside the mutex's other calls.
        let has_mutexes = index.had_domain("mutex");
        let counts = |(_, action): &(_, Action)| has_mutexes || *action != Action::ConditionWait;
        Self {
            actions: index.by_function(|function| action(function).filter(counts)),
            locks: FxHashMap::default(),
            taken: FxHashMap::default(),
            taking: FxHashMap::default(),
            is_condition: FxHashMap::default(),
        }
    }

    fn action(&self, call: Event) -> Option<(Primitive, Action)> {
        *self.actions.get(usize::from(call.header.code))?
    }

    pub fn call(&mut self, call: Event) {
        match self.action(call) {
            Some((kind, Action::Take)) => self.take(call, kind, call.argument(0)),
            Some((_, Action::Release)) => self.release(call, call.argument(0)),
            Some((_, Action::ConditionWait)) => self.release(call, call.argument(1)),
            _ => {}
        }
    }

    pub fn returned(&mut self, call: Event, done: Event) {
        const OWNER_DIED: i32 = libc::EOWNERDEAD;
        match self.action(call) {
            Some((kind, Action::TakeIfSuccessful))
                if matches!(done.word(1) as i32, 0 | OWNER_DIED) =>
            {
                self.take(done, kind, call.argument(0))
            }
            Some((kind, Action::ConditionWait)) => self.take(done, kind, call.argument(1)),
            _ => {}
        }
    }

    pub fn waited(&mut self, index: &Index, event: Event, wait: &Wait) {
        let Header { pid, tid, time, .. } = *event.header;
        let Some(&lock) = self.taking.get(&tid) else { return };
        let Some((since, 1)) = self.taken.get_mut(&(tid, lock)) else { return };
        let is_condition = *self.is_condition.entry(wait.place).or_insert_with(|| {
            index.primitive(pid, wait.address, wait.place, false) == Primitive::Condition
        });
        // Without the cond domain, only its sleep shows that a condition wait let go of a mutex.
        if is_condition {
            let held_ns = time.saturating_sub(wait.duration).saturating_sub(*since);
            self.locks.entry((pid, lock)).and_modify(|held| held.add(held_ns));
        }
        if is_condition || lock == wait.address || lock == Primitive::Rwlock.object(wait.address) {
            *since = time;
        }
    }

    fn take(&mut self, event: Event, kind: Primitive, lock: u64) {
        let header = event.header;
        self.locks
            .entry((header.pid, lock))
            .or_insert(Held { kind, acquisitions: 0, ns: None })
            .acquisitions += 1;
        self.taken.entry((header.tid, lock)).or_insert((header.time, 0)).1 += 1;
        self.taking.insert(header.tid, lock);
    }

    fn release(&mut self, event: Event, lock: u64) {
        let header = event.header;
        let Entry::Occupied(mut taken) = self.taken.entry((header.tid, lock)) else {
            return;
        };
        taken.get_mut().1 -= 1;
        if taken.get().1 == 0
            && let Some(held) = self.locks.get_mut(&(header.pid, lock))
        {
            held.add(header.time.saturating_sub(taken.remove().0));
        }
    }
}
