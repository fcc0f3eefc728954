//! Comparing the ranks of a job, on one host or many.

use itertools::Itertools;
use rocprofsys_proto::{Finding, Inspection, Process, RankGroup, RankId, Report, ThreadState};

use super::primitive::own_frame;
use super::{finding, hang};
use crate::text::{count, duration, share, some_of};

/// A straggler works at least this many times as much as the typical rank.
const STRAGGLER_RATIO: f64 = 1.3;

fn identify(host: &str, process: &Process) -> Option<RankId> {
    let workload = process.workload.as_ref()?;
    Some(RankId {
        host: host.into(),
        pid: process.pid,
        rank: workload.rank?,
        job: workload.job.clone(),
    })
}

/// A rank's helpers inherit its environment, so the rank is its first process that is no mere
/// wrapper around a single child.
fn ranks<'a>(
    host: &str,
    processes: &'a [Process],
    weight: impl Fn(&Process) -> u64,
) -> Vec<(RankId, &'a Process)> {
    let ranked = processes.iter().filter_map(|process| Some((identify(host, process)?, process)));
    let by_rank = ranked.into_group_map_by(|(id, _)| (id.job.clone(), id.rank));
    by_rank
        .into_values()
        .filter_map(|same| same.into_iter().max_by_key(|(id, process)| (weight(process), !id.pid)))
        .sorted_by_key(|(id, _)| id.rank)
        .collect()
}

fn name(id: &RankId) -> String {
    format!("rank {} (pid {} on {})", id.rank, id.pid, id.host)
}

/// The healthy ranks wait the most, so the straggler is the one that is busy while they wait.
pub fn stragglers<'a>(reports: impl Iterator<Item = &'a Report>) -> Vec<Finding> {
    let busy_ns = |process: &Process| {
        process
            .time
            .map_or(0, |time| time.running_ns + time.runnable_ns + time.lock_ns)
            .saturating_sub(process.collective_ns)
    };
    let mut loads = Vec::new();
    for report in reports {
        let of_host = ranks(&report.host, &report.processes, busy_ns).into_iter();
        loads.extend(of_host.map(|(id, process)| {
            (share(busy_ns(process), report.duration_ns), id, process, report.duration_ns)
        }));
    }
    let jobs = loads.into_iter().into_group_map_by(|(_, id, ..)| id.job.clone());
    jobs.into_iter()
        .sorted_by(|a, b| a.0.cmp(&b.0))
        .filter_map(|(_, loads)| straggler(loads))
        .collect()
}

/// Each rank of one job has its busy share, and the length of its session.
fn straggler(mut loads: Vec<(f64, RankId, &Process, u64)>) -> Option<Finding> {
    loads.sort_by(|a, b| a.0.total_cmp(&b.0));
    let ((most, id, process, ns), others) = loads.split_last()?;
    let typical = others.get(others.len() / 2)?.0;
    let gpu = process
        .time
        .map(|time| time.gpu_ns)
        .filter(|&ns| ns > 0)
        .map(|ns| format!(" It waited {} for its GPU.", duration(ns)))
        .unwrap_or_default();
    let text = format!(
        "The straggler is {}: it was busy for {most:.0}% of {}, and the other {} typically for {typical:.0}%, so they wait for it.{gpu}",
        name(id),
        duration(*ns),
        count(others.len(), "rank"),
    );
    (*most > typical * STRAGGLER_RATIO && most - typical > 10.0)
        .then(|| finding("straggler", text, vec![id.pid]))
}

/// Ranks whose main threads are in the same state and place, largest group first.
pub fn groups<'a>(
    inspections: impl Iterator<Item = &'a Inspection>,
) -> (Vec<RankGroup>, Vec<Finding>) {
    let mut states = Vec::new();
    for inspection in inspections {
        let threads = inspection.threads.iter().into_group_map_by(|thread| thread.pid);
        let is_wrapper = |process: &Process| {
            threads.get(&process.pid).is_none_or(|own| {
                own.len() == 1
                    && own[0].stack.iter().take(3).any(|function| function.contains("wait4"))
            })
        };
        for (id, process) in
            ranks(&inspection.host, &inspection.processes, |process| (!is_wrapper(process)).into())
        {
            states.extend(
                threads
                    .get(&process.pid)
                    .and_then(|own| own.iter().min_by_key(|thread| thread.tid != thread.pid))
                    .map(|&main| (id, main)),
            );
        }
    }
    // A running rank is somewhere new at each look, and a polling one at any depth of its library.
    let key = |main: &ThreadState| match main.state.as_str() {
        "running" => (main.state.clone(), Vec::new(), Vec::new()),
        "spinning" => (
            main.state.clone(),
            main.stack.iter().rev().take(6).cloned().collect(),
            main.python_sources.clone(),
        ),
        _ => (
            main.state.clone(),
            main.stack[own_frame(&main.stack).min(main.stack.len())..].to_vec(),
            main.python_sources.clone(),
        ),
    };
    let describe = |members: Vec<(RankId, &ThreadState)>| {
        let example = members[0].1.clone();
        RankGroup {
            ranks: members.into_iter().map(|(id, _)| id).sorted_by_key(|id| id.rank).collect(),
            example: Some(example),
        }
    };
    let groups = states
        .into_iter()
        .into_group_map_by(|(id, main)| (id.job.clone(), key(main)))
        .into_values()
        .map(describe)
        .sorted_by_key(|group| (!group.ranks.len(), group.ranks[0].rank))
        .collect_vec();
    let doing = |group: &RankGroup| {
        group
            .example
            .as_ref()
            .map(|main| format!("{}{}", main.state, hang::place(main)))
            .unwrap_or_default()
    };
    let odd = |group: &RankGroup| {
        let most = groups.iter().find(|other| other.ranks[0].job == group.ranks[0].job)?;
        let odd_ones = some_of(group.ranks.iter().map(name), 4);
        let text = format!(
            "The odd one out is {odd_ones}, {}, while {} are {}.",
            doing(group),
            count(most.ranks.len(), "rank"),
            doing(most)
        );
        (group.ranks.len() * 3 <= most.ranks.len())
            .then(|| finding("odd_one_out", text, group.ranks.iter().map(|id| id.pid).collect()))
    };
    let findings = groups.iter().filter_map(odd).take(8).collect();
    (groups, findings)
}
