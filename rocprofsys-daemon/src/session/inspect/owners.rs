//! Who owns the lock that a thread waits for. glibc records it, but only as a hint.

use std::collections::{BTreeMap, HashMap};

use rocprofsys_common::access::Client;
use rocprofsys_common::task::{MUTEX_OWNER_OFFSET, Task};
use rocprofsys_proto::ThreadState;

use super::Subject;
use crate::analysis::primitive::Primitive;
use crate::target::process_of_thread;

const RWLOCK_WRITER_OFFSET: u64 = 24;

pub struct Owners<'a> {
    subjects: &'a BTreeMap<u32, Subject>,
    /// By PID namespace and the tid there, which is what a lock records.
    threads: HashMap<(Option<u64>, u32), &'a Task>,
    client: Client,
}

impl<'a> Owners<'a> {
    pub fn new(tasks: &'a [Task], subjects: &'a BTreeMap<u32, Subject>, client: Client) -> Self {
        let threads = tasks
            .iter()
            .filter_map(|task| Some(((subjects.get(&task.pid)?.namespace, task.local_tid), task)));
        Self { subjects, threads: threads.collect(), client }
    }

    /// The owner's tid, and how it has left the lock behind if it has.
    pub fn of(
        &self,
        waiter: &Task,
        kind: Primitive,
        stack: &[String],
    ) -> (Option<u32>, &'static str) {
        let Some((subject, recorded)) = self.recorded(waiter, kind, stack) else {
            return (None, "");
        };
        let private = waiter.syscall.is_private_futex();
        let gone_unless = |alive: bool| if alive { "" } else { "forked" };
        if let Some(owner) = self.threads.get(&(subject.namespace, recorded)) {
            return (Some(owner.tid), gone_unless(owner.pid == waiter.pid || !private));
        }
        // Inside a PID namespace, the number means nothing to us unless it is an inspected thread's.
        let numbered_as_ours = waiter.tid == waiter.local_tid;
        match process_of_thread(recorded).filter(|_| numbered_as_ours) {
            _ if kind == Primitive::Join => (None, ""),
            Some((pid, uid)) if self.client.may_read(uid) => {
                (Some(recorded), gone_unless(pid == waiter.pid || !private))
            }
            None if numbered_as_ours => (Some(recorded), "exited"),
            _ => (None, if private { "exited" } else { "" }),
        }
    }

    fn recorded(
        &self,
        waiter: &Task,
        kind: Primitive,
        stack: &[String],
    ) -> Option<(&Subject, u32)> {
        let subject = self
            .subjects
            .get(&waiter.pid)
            .filter(|subject| subject.space.has(|file| file.is_glibc))?;
        let object = kind.object(waiter.syscall.awaited_futex()?);
        let is_pthread = crate::analysis::primitive::is_pthread_lock(stack);
        let owner = match kind {
            Primitive::Join => subject.process.read_word(object)?,
            Primitive::Mutex if is_pthread => {
                subject.process.read_word(object + MUTEX_OWNER_OFFSET)?
            }
            Primitive::Rwlock if is_pthread => {
                subject.process.read_word(object + RWLOCK_WRITER_OFFSET)?
            }
            _ => return None,
        } as u32;
        (1..rocprofsys_common::control::MAX_PIDS).contains(&owner).then_some((subject, owner))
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
