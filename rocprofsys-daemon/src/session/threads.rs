//! The session's table of threads, from the probes' descriptions of them.

use std::collections::HashMap;

use itertools::Itertools;
use rocprofsys_common::access::denial;
use rocprofsys_common::task::{Task, state};
use rocprofsys_proto::ThreadFact;

use super::Context;
use super::namer::Wanted;
use crate::text::from_c_string;

struct Known {
    key: u64,
    fact: ThreadFact,
    /// The kernel's counters when it was last seen.
    cpu_ns: u64,
    sleeps: u64,
    seen: u64,
}

pub struct Threads {
    known: HashMap<u32, Known>,
    cpu_nodes: HashMap<u32, u32>,
    started: u64,
    pub watching_scheduler: bool,
    /// Over all threads, since the session began.
    pub cpu_ns: u64,
    pub sleeps: u64,
}

impl Threads {
    pub fn new(cpu_nodes: HashMap<u32, u32>, started: u64) -> Self {
        Self {
            known: HashMap::new(),
            cpu_nodes,
            started,
            watching_scheduler: false,
            cpu_ns: 0,
            sleeps: 0,
        }
    }

    pub fn has_several_nodes(&self) -> bool {
        self.cpu_nodes.values().any(|&node| node != 0)
    }

    /// Fills them in for new threads whose creation was not seen.
    pub fn find_start_routines<'a>(
        &self,
        context: &Context,
        tasks: impl Iterator<Item = &'a mut Task>,
    ) {
        let lacking = tasks.filter(|task| {
            let is_new = task.denial == denial::NONE && !self.known.contains_key(&task.tid);
            is_new && task.tid != task.pid && task.clock.start_routine == 0
        });
        for (pid, tasks) in lacking.into_group_map_by(|task| task.pid) {
            read_start_routines(context, pid, tasks);
        }
    }

    /// Records what has changed. A thread that sleeps on costs the recording nothing.
    pub fn observe(&mut self, context: &Context, task: &Task, exited: bool) {
        let key = task.started ^ u64::from(task.tid).rotate_right(22);
        if let Some(other) = self.known.get(&task.tid).filter(|known| known.key != key) {
            // A notice can be older than the last listing, which may show the tid reused.
            if other.seen > task.time {
                return;
            }
            self.end(context, task.tid, task.time);
        }
        let known = self.known.entry(task.tid).or_insert_with(|| {
            let (cpu_ns, sleeps) =
                if task.started < self.started { (task.cpu_ns, task.sleeps) } else { (0, 0) };
            let fact = ThreadFact {
                pid: task.pid,
                tid: task.tid,
                began: task.started.max(self.started),
                ..ThreadFact::default()
            };
            Known { key, fact, cpu_ns, sleeps, seen: 0 }
        });
        if task.time < known.seen {
            return;
        }
        let (clock, mut fact) = (&task.clock, known.fact.clone());
        let cpu_ns = task.cpu_ns.saturating_sub(known.cpu_ns);
        self.cpu_ns += cpu_ns;
        self.sleeps += task.sleeps.saturating_sub(known.sleeps);
        fact.cpu_ns += cpu_ns;
        if let Some(&node) = self.cpu_nodes.get(&task.cpu).filter(|_| cpu_ns > 0) {
            *fact.node_cpu_ns.entry(node).or_default() += cpu_ns;
        }
        fact.name = from_c_string(&task.name);
        fact.handle = task.handle;
        fact.local_tid = task.local_tid;
        fact.creator = clock.creator;
        fact.ended = if exited { task.time } else { 0 };
        if known.seen == 0 {
            fact.start_routine = clock.start_routine;
            context.want(task.pid, task.time, fact.start_routine, Wanted::Function);
        }
        if self.watching_scheduler && clock.since != 0 {
            fact.spent = clock.spent.into();
            fact.state = clock.state;
            fact.since = clock.since;
            fact.address = clock.address;
            fact.place = clock.place;
            if state::is_futex(fact.state) && fact.address != known.fact.address {
                context.want(task.pid, task.time, fact.address, Wanted::Variable);
            }
        } else {
            fact.state = state::RUNNING;
            fact.since = 0;
        }
        if fact != known.fact {
            context.facts.lock().threads.insert(key, fact.clone());
        }
        *known = Known { key, fact, cpu_ns: task.cpu_ns, sleeps: task.sleeps, seen: task.time };
        if exited {
            self.known.remove(&task.tid);
        }
    }

    /// Ends the threads whose exit went unreported.
    pub fn end_unseen_since(&mut self, context: &Context, time: u64) {
        let unseen: Vec<_> = self
            .known
            .iter()
            .filter(|(_, known)| known.seen < time)
            .map(|(&tid, known)| (tid, known.seen))
            .collect();
        unseen.into_iter().for_each(|(tid, seen)| self.end(context, tid, seen));
    }

    fn end(&mut self, context: &Context, tid: u32, ended: u64) {
        if let Some(known) = self.known.remove(&tid) {
            context.facts.lock().threads.insert(known.key, ThreadFact { ended, ..known.fact });
        }
    }
}

/// From glibc's own descriptors of these threads of one process.
fn read_start_routines(context: &Context, pid: u32, tasks: Vec<&mut Task>) -> Option<()> {
    let space = context.members.space_at(pid, tasks.first()?.time);
    let offset = space.modules.iter().find_map(|own| own.binary.summary.start_routine_offset)?;
    let fields = tasks.iter().map(|task| (task.handle.wrapping_add(offset), 8)).collect();
    let words = context.members.process(pid)?.read_all(fields).ok()?;
    for (task, word) in tasks.into_iter().zip(words) {
        task.clock.start_routine = word.try_into().map_or(0, u64::from_le_bytes);
    }
    Some(())
}
