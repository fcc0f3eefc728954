//! A snapshot of what each thread waits for, taken without stopping, signalling or tracing it.
//!
//! The threads are listed before and after their memory is read. One that slept through both
//! listings is steady, and only steady threads count towards a deadlock.

mod owners;
mod subjects;
mod threads;

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;
use parking_lot::Mutex;
use rocprofsys_common::access::denial;
use rocprofsys_common::task::Task;
use rocprofsys_proto::{self as proto, Inspection, ThreadState};
use subjects::{Samples, Subjects};

use super::{Context, Requester, enrol};
use crate::analysis::{hang, ranks};
use crate::probe::{Probes, Purpose, Ring};
use crate::target::{Process, Selector, workload};

/// A lock that merely looks abandoned must stay so for this long.
const SECOND_LOOK: Duration = Duration::from_millis(150);
/// How many times to add the processes that own the locks found so far.
const MAX_WIDENINGS: usize = 4;

/// Loading the probes is a third of an inspection, so one user's that overlap pass theirs on.
#[derive(Default)]
pub struct SpareProbes(Mutex<Vec<(Probes, Ring)>>);

pub fn target(
    requester: &Requester,
    spare: &SpareProbes,
    selector: &Selector,
) -> Result<Inspection> {
    let load = || {
        Probes::load(requester.client, Purpose::Snapshot).map(|(own, rings)| (own, rings.stacks))
    };
    let reused = spare.0.lock().pop();
    let (probes, mut stacks) = reused.map_or_else(load, Ok)?;
    // The same user may ask under another group.
    probes.steer(|control| control.client = requester.client)?;
    let inspection = look(requester, &probes, &mut stacks, selector)?;
    probes.slot.remove_all_members();
    stacks.drain(usize::MAX, |_| {});
    spare.0.lock().push((probes, stacks));
    Ok(inspection)
}

fn look(
    requester: &Requester,
    probes: &Probes,
    stacks: &mut Ring,
    selector: &Selector,
) -> Result<Inspection> {
    let enrol::Enrolled { mut tasks, denied } = enrol::target(probes, selector)?;
    let mut subjects = Subjects::new(requester);
    if denied > 0 {
        let note = format!("{denied} of the target's processes are not yours to inspect.");
        subjects.not_measured.push(note);
    }
    let samples = subjects.sample(probes, stacks, &tasks);
    let mut threads = threads::describe(&mut subjects, &tasks, &samples);
    for _ in 0..MAX_WIDENINGS {
        let mut outsiders = owners::outside_processes(&threads, &tasks);
        outsiders
            .retain(|&pid| !probes.slot.has_member(pid) && probes.slot.add_member(pid).is_ok());
        if outsiders.is_empty() {
            break;
        }
        tasks = list(probes)?;
        threads = threads::describe(&mut subjects, &tasks, &samples);
    }
    threads::add_python_frames(&mut subjects, &tasks, &mut threads);
    let mut inspection = conclude(subjects, probes, &tasks, threads)?;
    let (_, odd_ones) = ranks::groups([&inspection].into_iter());
    inspection.findings.extend(odd_ones);
    Ok(inspection)
}

/// The same for a session's sleeping threads, to go in its recording.
pub fn sleepers(context: &Context) -> Result<Inspection> {
    let requester = Requester {
        client: context.client,
        config: context.config.clone(),
        library: context.library.clone(),
    };
    let mut subjects = Subjects::new(&requester);
    let tasks = list(&context.probes)?;
    let threads = threads::describe(&mut subjects, &tasks, &Samples::new());
    conclude(subjects, &context.probes, &tasks, threads)
}

fn list(probes: &Probes) -> Result<Vec<Task>> {
    Ok(probes.tasks()?.into_iter().filter(|task| task.denial == denial::NONE).collect())
}

fn conclude(
    Subjects { requester, mut by_pid, not_measured }: Subjects,
    probes: &Probes,
    tasks: &[Task],
    mut threads: Vec<ThreadState>,
) -> Result<Inspection> {
    mark_steady(tasks, list(probes)?, &mut threads);
    if hang::findings(&threads).iter().any(hang::needs_second_look) {
        std::thread::sleep(SECOND_LOOK);
        mark_steady(tasks, list(probes)?, &mut threads);
    }
    // A process that is no longer the client's may have changed hands while it was read.
    by_pid.retain(|_, subject| subject.process.is_traceable());
    threads.retain(|thread| by_pid.contains_key(&thread.pid));
    Ok(Inspection {
        host: requester.config.host.name(),
        findings: hang::findings(&threads),
        groups: hang::groups(&threads),
        processes: by_pid.values().map(|subject| describe(&subject.process)).collect(),
        not_measured: not_measured.into_iter().unique().collect(),
        threads,
    })
}

fn mark_steady(before: &[Task], after: Vec<Task>, threads: &mut [ThreadState]) {
    let after: HashMap<_, _> = after.into_iter().map(|task| (task.tid, task)).collect();
    for (task, thread) in before.iter().zip(threads) {
        let slept_on = |later: &Task| later.kernel_state != 0 && later.sleeps == task.sleeps;
        thread.steady = task.kernel_state != 0 && after.get(&task.tid).is_some_and(slept_on);
    }
}

fn describe(process: &Process) -> proto::Process {
    proto::Process {
        pid: process.pid,
        parent_pid: process.status_field("PPid").unwrap_or(0) as u32,
        command: process.command(),
        workload: Some(workload::of(process)),
        ..Default::default()
    }
}
