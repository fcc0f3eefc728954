//! What a snapshot of threads says about a hang.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use rocprofsys_proto::{Blocked, Finding, ThreadGroup, ThreadState, WaitsOn};

use super::finding;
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
    groups.sorted_by_key(|tids| (!tids.len(), tids[0])).map(|tids| ThreadGroup { tids }).collect()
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
    for process in threads
        .iter()
        .into_group_map_by(|thread| thread.pid)
        .into_values()
        .sorted_by_key(|process| process[0].pid)
    {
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
        let (mut pending, mut seen, mut found) =
            (tids.to_vec(), HashSet::<u32>::from_iter(tids.iter().copied()), Vec::new());
        while let Some(tid) = pending.pop() {
            let new = self
                .waiters
                .get(&tid)
                .into_iter()
                .flatten()
                .filter(|&&waiter| seen.insert(waiter))
                .collect_vec();
            pending.extend(new.iter().copied());
            found.extend(new);
        }
        found.into_iter().sorted().collect()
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
        let (mut visited, mut found) = (HashSet::new(), Vec::new());
        for start in self.threads {
            let next = |thread: &&ThreadState| self.by_tid.get(&owner(thread)?).copied();
            let path = std::iter::successors(Some(start), next)
                .take_while(|thread| visited.insert(thread.tid))
                .collect_vec();
            let Some(closing) = path
                .last()
                .and_then(|last| path.iter().position(|thread| Some(thread.tid) == owner(last)))
            else {
                continue;
            };
            let cycle = &path[closing..];
            let tids = cycle.iter().map(|thread| thread.tid).collect_vec();
            let steps =
                cycle.iter().zip(tids.iter().cycle().skip(1)).map(
                    |(thread, next)| match steady_wait(thread) {
                        Some(wait) if wait.kind == "join" => format!(
                            "{} waits{} for thread {next} to exit",
                            who(thread),
                            place(thread)
                        ),
                        _ => format!("{}, which thread {next} holds", waiting(thread)),
                    },
                );
            let timed =
                cycle.iter().filter_map(|thread| steady_wait(thread)).any(|wait| wait.timed);
            let (kind, opening) = if timed {
                ("suspected_deadlock", "Deadlock until a timeout")
            } else {
                ("deadlock", "Deadlock")
            };
            found.push(finding(
                kind,
                format!("{opening}: {}.{}", steps.format("; "), self.and_behind(&tids)),
                tids,
            ));
        }
        found
    }

    fn orphans(&self) -> Vec<Finding> {
        let orphaned = self.threads.iter().filter_map(|thread| {
            Some((steady_wait(thread).filter(|wait| !wait.owner_gone.is_empty())?, thread))
        });
        let by_lock = orphaned.into_group_map_by(|(wait, thread)| (thread.pid, &wait.address));
        let describe = |(_, waiters): (_, Vec<(&WaitsOn, &ThreadState)>)| {
            let ((wait, first), tids) =
                (waiters[0], waiters.iter().map(|(_, thread)| thread.tid).collect_vec());
            let owner = wait
                .owner_tid
                .map_or("its owner".into(), |tid| format!("its owner, thread {tid},"));
            let fate = match wait.owner_gone.as_str() {
                "forked" => "is in another process: the lock was held when this one was forked",
                _ => "has exited, or was left behind by a fork",
            };
            let others = if tids.len() > 1 {
                format!(" In all, {} threads wait for it.", tids.len())
            } else {
                String::new()
            };
            let text = format!(
                "Orphaned lock: {}, but {owner} {fate}. Nothing will release it.{others}{}",
                waiting(first),
                self.and_behind(&tids)
            );
            finding("orphaned_lock", text, tids)
        };
        by_lock.into_iter().sorted_by_key(|(key, _)| *key).map(describe).collect()
    }

    /// Threads that wait without a futex, above all those that hold a lock meanwhile.
    fn pollers(&self) -> Vec<Finding> {
        let polling = self.threads.iter().filter_map(|thread| {
            Some((thread.waits_on.as_ref().filter(|wait| wait.address.is_empty())?, thread))
        });
        let alike = polling.into_group_map_by(|&(wait, thread)| {
            (&wait.kind, thread.state == "spinning", place(thread))
        });
        let describe = |((kind, spinning, place), threads): (
            (&String, bool, String),
            Vec<(_, &ThreadState)>,
        )| {
            let tids = threads.iter().map(|(_, thread)| thread.tid).collect_vec();
            let subject = some_of(threads.iter().map(|(_, thread)| who(thread)), THREADS_NAMED);
            let blocked = self
                .behind(&tids)
                .iter()
                .filter_map(|tid| steady_wait(self.by_tid[tid]))
                .filter(|wait| wait.kind != "join")
                .map(lock)
                .unique()
                .collect_vec();
            let holding = if blocked.is_empty() {
                String::new()
            } else {
                format!(
                    " Meanwhile others wait for {}.{}",
                    some_of(blocked, 3),
                    self.and_behind(&tids)
                )
            };
            let how = if spinning { "It spins, so it looks busy" } else { "It is asleep" };
            match kind.as_str() {
                "hsa_signal" => Some(finding("hsa_wait", format!("Waiting for an HSA signal{place}: {subject}. {how}.{holding}"), tids)),
                _ => spinning.then(|| finding("spinning", format!("Waiting by spinning{place}: {subject}. That looks busy but does no work.{holding}"), tids)),
            }
        };
        alike
            .into_iter()
            .sorted_by_key(|(_, threads)| threads[0].1.tid)
            .filter_map(describe)
            .collect()
    }
}

/// A hang among locks that record no owner.
fn ownerless(process: &[&ThreadState]) -> Option<Finding> {
    let is_stuck = |thread: &&&ThreadState| {
        steady_wait(thread).is_some_and(|wait| !wait.timed && !wait.shared)
    };
    let stuck = process.iter().filter(is_stuck).copied().collect_vec();
    let on_locks = stuck
        .iter()
        .copied()
        .filter(|thread| {
            is_on_python_lock(thread)
                || steady_wait(thread).is_some_and(|wait| {
                    Primitive::names_a_lock(&wait.kind) && wait.owner_tid.is_none()
                })
        })
        .collect_vec();
    let distinct = on_locks
        .iter()
        .filter_map(|thread| steady_wait(thread))
        .unique_by(|wait| &wait.address)
        .count();
    let list = |threads: &[&ThreadState]| {
        threads.iter().take(2 * THREADS_NAMED).map(|thread| waiting(thread)).join("; ")
    };
    let (pid, all_stuck, tids) = (
        process[0].pid,
        stuck.len() == process.len(),
        on_locks.iter().map(|thread| thread.tid).collect_vec(),
    );
    Some(match (on_locks.as_slice(), all_stuck) {
        ([only], true) if process.len() == 1 => {
            let text = format!(
                "Orphaned lock: {}, and process {pid} has no other thread to release it. This lock records no owner; most likely it was held when the process was forked.",
                waiting(only)
            );
            finding("orphaned_lock", text, tids)
        }
        ([_, ..], true) => {
            let text = format!(
                "Deadlock: {}. These locks record no owner, but every thread of process {pid} is blocked with no timeout.",
                list(&on_locks)
            );
            finding("deadlock", text, tids)
        }
        _ if distinct >= 2 && process.iter().all(|thread| thread.state != "running") => {
            let text = format!(
                "Possible deadlock: {}. These locks record no owner, so check whether each thread holds the other's.",
                list(&on_locks)
            );
            finding("suspected_deadlock", text, tids)
        }
        _ => return None,
    })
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
    super::locks::title(&wait.kind, &wait.name, &wait.address)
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
