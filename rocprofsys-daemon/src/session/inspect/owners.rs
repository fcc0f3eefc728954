//! Who owns the lock that a thread waits for. glibc records it, but only as a hint.

use std::collections::HashMap;

use rocprofsys_common::control::MAX_PIDS;
use rocprofsys_common::task::{MUTEX_OWNER_OFFSET, Task};
use rocprofsys_proto::ThreadState;

use super::subjects::{Subject, Subjects};
use crate::analysis::primitive::{Primitive, is_pthread_lock};
use crate::target::process_of_thread;

const RWLOCK_WRITER_OFFSET: u64 = 24;

pub struct Owners<'a> {
    subjects: &'a Subjects<'a>,
    /// By PID namespace and the tid there, which is what a lock records.
    threads: HashMap<(Option<u64>, u32), &'a Task>,
    /// By process and address, since many threads may wait for one lock.
    fields: HashMap<(u32, u64), Option<u64>>,
}

impl<'a> Owners<'a> {
    pub fn new(tasks: &'a [Task], subjects: &'a Subjects) -> Self {
        let threads = tasks.iter().filter_map(|task| {
            Some(((subjects.by_pid.get(&task.pid)?.pid_namespace, task.local_tid), task))
        });
        Self { subjects, threads: threads.collect(), fields: HashMap::new() }
    }

    /// The owner's tid, and how it has left the lock behind if it has.
    pub fn of(
        &mut self,
        waiter: &Task,
        kind: Primitive,
        stack: &[String],
    ) -> (Option<u32>, &'static str) {
        let Some((subject, recorded)) = self.recorded(waiter, kind, stack) else {
            return (None, "");
        };
        let private = waiter.syscall.is_private_futex();
        let gone_unless = |alive: bool| if alive { "" } else { "forked" };
        if let Some(owner) = self.threads.get(&(subject.pid_namespace, recorded)) {
            return (Some(owner.tid), gone_unless(owner.pid == waiter.pid || !private));
        }
        // Inside a PID namespace, only an inspected thread's number means anything to us.
        let numbered_as_ours = waiter.tid == waiter.local_tid;
        match process_of_thread(recorded).filter(|_| numbered_as_ours) {
            _ if kind == Primitive::Join => (None, ""),
            Some((pid, uid)) if self.subjects.requester.client.may_read(uid) => {
                (Some(recorded), gone_unless(pid == waiter.pid || !private))
            }
            None if numbered_as_ours => (Some(recorded), "exited"),
            _ => (None, if private { "exited" } else { "" }),
        }
    }

    fn recorded(
        &mut self,
        waiter: &Task,
        kind: Primitive,
        stack: &[String],
    ) -> Option<(&'a Subject, u32)> {
        let subject = self.subjects.by_pid.get(&waiter.pid)?;
        let offset = match kind {
            _ if !subject.space.has(|file| file.is_glibc) => return None,
            Primitive::Join => 0,
            Primitive::Mutex if is_pthread_lock(stack) => MUTEX_OWNER_OFFSET,
            Primitive::Rwlock if is_pthread_lock(stack) => RWLOCK_WRITER_OFFSET,
            _ => return None,
        };
        let address = kind.object(waiter.syscall.awaited_futex()?) + offset;
        let field = self.fields.entry((waiter.pid, address));
        let owner = (*field.or_insert_with(|| subject.process.read_word(address)))? as u32;
        (1..MAX_PIDS).contains(&owner).then_some((subject, owner))
    }
}

/// The processes that own shared locks but are not among those listed.
pub fn outside_processes(threads: &[ThreadState], tasks: &[Task]) -> Vec<u32> {
    let waits = threads
        .iter()
        .filter_map(|thread| thread.waits_on.as_ref())
        .filter(|wait| wait.shared && wait.owner_gone.is_empty());
    let unlisted = waits
        .filter_map(|wait| wait.owner_tid)
        .filter(|&owner| tasks.iter().all(|task| task.tid != owner));
    unlisted.filter_map(process_of_thread).map(|(pid, _)| pid).collect()
}
