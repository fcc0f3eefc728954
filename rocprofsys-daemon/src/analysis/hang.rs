//! What a snapshot of threads says about a hang.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};

use itertools::Itertools;
use rocprofsys_proto::{Blocked, Finding, ThreadGroup, ThreadState, WaitsOn};

use super::finding;
use super::locks::title;
use super::primitive::{Primitive, describe_frame, describe_place};
use crate::text::{count, some_of};

const THREADS_NAMED: usize = 4;

pub fn groups(threads: &[ThreadState]) -> Vec<ThreadGroup> {
    let key = |thread: &'_ ThreadState| {
        (
            thread.state.clone(),
            thread.stack.clone(),
            thread.sources.clone(),
            thread.python_sources.clone(),
        )
    };
    let groups =
        threads.iter().map(|thread| (key(thread), thread.tid)).into_group_map().into_values();
    groups
        .sorted_by_key(|tids| (Reverse(tids.len()), tids[0]))
        .map(|tids| ThreadGroup { tids })
        .collect()
}

pub fn blocked(threads: &[ThreadState]) -> Vec<Blocked> {
    let blocked = |thread: &ThreadState| {
        let wait = steady_wait(thread)?;
        Some(Blocked {
            tid: thread.tid,
            pid: thread.pid,
            address: wait.address.clone(),
            owner_tid: wait.owner_tid?,
        })
    };
    threads.iter().filter_map(blocked).collect()
}

/// A cycle of owners is proof. The other signs of a hang could be a passing moment.
pub fn needs_second_look(finding: &Finding) -> bool {
    ["orphaned_lock", "suspected_deadlock"].contains(&finding.kind.as_str())
}

pub fn findings(threads: &[ThreadState]) -> Vec<Finding> {
    let graph = Graph::new(threads);
    let mut found = graph.cycles();
    found.extend(graph.orphans());
    let explained: HashSet<u32> = found
        .iter()
        .flat_map(|finding| graph.behind(&finding.tids).into_iter().chain(finding.tids.clone()))
        .collect();
    let processes = threads.iter().into_group_map_by(|thread| thread.pid).into_values();
    for process in processes.sorted_by_key(|process| process[0].pid) {
        if !process.iter().any(|thread| explained.contains(&thread.tid)) {
            found.extend(ownerless(&process));
        }
    }
    found.extend(graph.pollers());
    found
}

/// Threads, and which of them wait for a lock that another owns.
struct Graph<'a> {
    threads: &'a [ThreadState],
    by_tid: HashMap<u32, &'a ThreadState>,
    waiters: HashMap<u32, Vec<u32>>,
}

/// What a thread waited for throughout the snapshot.
fn steady_wait(thread: &ThreadState) -> Option<&WaitsOn> {
    thread.waits_on.as_ref().filter(|_| thread.steady && thread.state == "blocked")
}

fn owner(thread: &ThreadState) -> Option<u32> {
    steady_wait(thread).filter(|wait| wait.owner_gone.is_empty())?.owner_tid
}

impl<'a> Graph<'a> {
    fn new(threads: &'a [ThreadState]) -> Self {
        let waiters =
            threads.iter().filter_map(|thread| Some((owner(thread)?, thread.tid))).into_group_map();
        Self {
            threads,
            by_tid: threads.iter().map(|thread| (thread.tid, thread)).collect(),
            waiters,
        }
    }

    /// The threads that wait, directly or not, for any of these.
    fn behind(&self, tids: &[u32]) -> Vec<u32> {
        let mut pending = tids.to_vec();
        let given: HashSet<_> = tids.iter().collect();
        let mut found = BTreeSet::new();
        while let Some(tid) = pending.pop() {
            let waiters = self.waiters.get(&tid).into_iter().flatten().copied();
            pending
                .extend(waiters.filter(|waiter| !given.contains(waiter) && found.insert(*waiter)));
        }
        found.into_iter().collect()
    }

    fn and_behind(&self, tids: &[u32]) -> String {
        match self.behind(tids).as_slice() {
            [] => String::new(),
            stuck => format!(
                " Stuck behind that: {} ({}).",
                count(stuck.len(), "more thread"),
                some_of(stuck, THREADS_NAMED)
            ),
        }
    }

    fn cycles(&self) -> Vec<Finding> {
        let mut visited = HashSet::new();
        let cycle_from = |start| {
            let next = |thread: &&ThreadState| self.by_tid.get(&owner(thread)?).copied();
            let chain = std::iter::successors(Some(start), next);
            let path = chain.take_while(|thread| visited.insert(thread.tid)).collect_vec();
            let last_owner = owner(path.last()?)?;
            let closing = path.iter().position(|thread| thread.tid == last_owner)?;
            Some(self.deadlock(&path[closing..]))
        };
        self.threads.iter().filter_map(cycle_from).collect()
    }

    fn deadlock(&self, cycle: &[&ThreadState]) -> Finding {
        let step = |(thread, next): (&&ThreadState, &&ThreadState)| match steady_wait(thread) {
            Some(wait) if wait.kind == "join" => {
                format!("{} waits{} for thread {} to exit", who(thread), place(thread), next.tid)
            }
            _ => format!("{}, which thread {} holds", waiting(thread), next.tid),
        };
        let steps = cycle.iter().circular_tuple_windows().map(step).join("; ");
        let (kind, opening) = match cycle.iter().flat_map(|t| steady_wait(t)).any(|wait| wait.timed)
        {
            true => ("suspected_deadlock", "Deadlock until a timeout"),
            false => ("deadlock", "Deadlock"),
        };
        let tids = tids_of(cycle);
        finding(kind, format!("{opening}: {steps}.{}", self.and_behind(&tids)), tids)
    }

    fn orphans(&self) -> Vec<Finding> {
        let orphaned = self.threads.iter().filter_map(|thread| {
            let wait = steady_wait(thread).filter(|wait| !wait.owner_gone.is_empty())?;
            Some(((thread.pid, &wait.address), thread))
        });
        let by_lock = orphaned.into_group_map().into_iter().sorted_by_key(|(lock, _)| *lock);
        by_lock.filter_map(|(_, waiters)| self.orphan(&waiters)).collect()
    }

    fn orphan(&self, waiters: &[&ThreadState]) -> Option<Finding> {
        let wait = steady_wait(waiters[0])?;
        let owner = wait.owner_tid.map(|tid| format!(", thread {tid},")).unwrap_or_default();
        let fate = match wait.owner_gone.as_str() {
            "forked" => "is in another process: the lock was held when this one was forked",
            _ => "has exited, or was left behind by a fork",
        };
        let others = match waiters.len() {
            1 => String::new(),
            all => format!(" In all, {all} threads wait for it."),
        };
        let tids = tids_of(waiters);
        let text = format!(
            "Orphaned lock: {}, but its owner{owner} {fate}. Nothing will release it.{others}{}",
            waiting(waiters[0]),
            self.and_behind(&tids)
        );
        Some(finding("orphaned_lock", text, tids))
    }

    /// Threads that wait without a futex, above all those that hold a lock meanwhile.
    fn pollers(&self) -> Vec<Finding> {
        let polling = self.threads.iter().filter_map(|thread| {
            let wait = thread.waits_on.as_ref().filter(|wait| wait.address.is_empty())?;
            Some(((wait.kind.as_str(), thread.state == "spinning", place(thread)), thread))
        });
        let describe = |((kind, spins, place), threads): ((&str, bool, String), Vec<_>)| {
            let tids = tids_of(&threads);
            let subject = some_of(threads.into_iter().map(who), THREADS_NAMED);
            let (kind, wait, manner) = match (kind, spins) {
                ("hsa_signal", true) => {
                    ("hsa_wait", "for an HSA signal", "It spins, so it looks busy")
                }
                ("hsa_signal", false) => ("hsa_wait", "for an HSA signal", "It is asleep"),
                (_, true) => ("spinning", "by spinning", "That looks busy but does no work"),
                (_, false) => return None,
            };
            let text =
                format!("Waiting {wait}{place}: {subject}. {manner}.{}", self.holding(&tids));
            Some(finding(kind, text, tids))
        };
        let alike = polling.into_group_map().into_iter();
        alike.sorted_by_key(|(_, threads)| threads[0].tid).filter_map(describe).collect()
    }

    /// A sentence on the locks that others wait for behind these threads, if there are any.
    fn holding(&self, tids: &[u32]) -> String {
        let waits = self.behind(tids).into_iter().filter_map(|tid| steady_wait(self.by_tid[&tid]));
        match &waits.filter(|wait| wait.kind != "join").map(lock).unique().collect_vec()[..] {
            [] => String::new(),
            locks => {
                format!(
                    " Meanwhile others wait for {}.{}",
                    some_of(locks, 3),
                    self.and_behind(tids)
                )
            }
        }
    }
}

fn tids_of(threads: &[&ThreadState]) -> Vec<u32> {
    threads.iter().map(|thread| thread.tid).collect()
}

/// A hang among locks that record no owner.
fn ownerless(process: &[&ThreadState]) -> Option<Finding> {
    let is_stuck =
        |thread: &&ThreadState| steady_wait(thread).is_some_and(|wait| !wait.timed && !wait.shared);
    let on_locks = process.iter().copied().filter(is_stuck).filter(|t| is_on_ownerless_lock(t));
    let on_locks = on_locks.collect_vec();
    let locks = on_locks.iter().flat_map(|thread| steady_wait(thread)).map(|wait| &wait.address);
    let waits = on_locks.iter().take(2 * THREADS_NAMED).map(|thread| waiting(thread)).join("; ");
    let pid = on_locks.first()?.pid;
    let (kind, text) = match (process.iter().all(is_stuck), process.len()) {
        (true, 1) => (
            "orphaned_lock",
            format!(
                "Orphaned lock: {waits}, and process {pid} has no other thread to release it. This \
                 lock records no owner; most likely it was held when the process was forked."
            ),
        ),
        (true, _) => (
            "deadlock",
            format!(
                "Deadlock: {waits}. These locks record no owner, but every thread of process {pid} \
                 is blocked with no timeout."
            ),
        ),
        _ if locks.unique().count() >= 2 && process.iter().all(|t| t.state != "running") => (
            "suspected_deadlock",
            format!(
                "Possible deadlock: {waits}. These locks record no owner, so check whether each \
                 thread holds the other's."
            ),
        ),
        _ => return None,
    };
    Some(finding(kind, text, tids_of(&on_locks)))
}

fn is_on_ownerless_lock(thread: &ThreadState) -> bool {
    let has_no_owner =
        |wait: &WaitsOn| Primitive::names_a_lock(&wait.kind) && wait.owner_tid.is_none();
    is_on_python_lock(thread) || steady_wait(thread).is_some_and(has_no_owner)
}

/// Queues, events and joins use Python's locks to wait for work, but from the standard library.
fn is_on_python_lock(thread: &ThreadState) -> bool {
    let is_own_code =
        |source: &String| !source.contains("/lib/python3") || source.contains("-packages/");
    steady_wait(thread).is_some_and(|wait| wait.kind == "semaphore")
        && thread.python_sources.first().is_some_and(is_own_code)
}

fn who(thread: &ThreadState) -> String {
    format!("thread {} ({})", thread.tid, thread.name)
}

/// Where a thread is, as " in `flush` (io.c:88)".
pub fn place(thread: &ThreadState) -> String {
    let python = thread
        .python_stack
        .first()
        .zip(thread.python_sources.first())
        .map(|(function, source)| describe_frame(function, source));
    python
        .or_else(|| describe_place(&thread.stack, &thread.sources))
        .map(|place| format!(" in {place}"))
        .unwrap_or_default()
}

fn lock(wait: &WaitsOn) -> String {
    title(&wait.kind, &wait.name, &wait.address)
}

fn waiting(thread: &ThreadState) -> String {
    let object = match &thread.waits_on {
        Some(wait) if is_on_python_lock(thread) => format!("the Python lock at {}", wait.address),
        wait => wait.as_ref().map(lock).unwrap_or_default(),
    };
    format!("{} waits{} for {object}", who(thread), place(thread))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn blocked(tid: u32, owner: u32) -> ThreadState {
        let wait = WaitsOn {
            kind: "mutex".into(),
            address: format!("{owner:#x}"),
            owner_tid: Some(owner),
            ..WaitsOn::default()
        };
        ThreadState {
            tid,
            state: "blocked".into(),
            steady: true,
            waits_on: Some(wait),
            ..ThreadState::default()
        }
    }

    #[test]
    fn a_cycle_is_found_once_and_apart_from_those_behind_it() {
        let found = findings(&[blocked(1, 2), blocked(2, 3), blocked(3, 4), blocked(4, 3)]);
        assert_eq!(
            found.iter().map(|f| (f.kind.as_str(), &f.tids[..])).collect_vec(),
            [("deadlock", &[3, 4][..])]
        );
        assert!(found[0].text.contains("2 more threads (1, 2)"), "{}", found[0].text);
    }

    #[test]
    fn a_thread_that_woke_meanwhile_closes_no_cycle() {
        assert_eq!(findings(&[blocked(1, 2), ThreadState { steady: false, ..blocked(2, 1) }]), []);
    }
}
