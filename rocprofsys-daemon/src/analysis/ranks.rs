//! Comparing the ranks of a job, on one host or many.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;
use rocprofsys_proto::{Finding, Inspection, Process, RankGroup, RankId, Report, ThreadState};

use super::primitive::own_frame;
use super::{finding, hang};
use crate::text::{count, duration, share, some_of};

/// A straggler works at least this many times as much as the typical rank.
const STRAGGLER_RATIO: f64 = 1.3;
/// And for this many more percent of the time.
const STRAGGLER_POINTS: f64 = 10.0;
const MOST_ODD_ONES: usize = 8;
const OUTER_FRAMES: usize = 6;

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
        .filter_map(|same| {
            same.into_iter().max_by_key(|(id, process)| (weight(process), Reverse(id.pid)))
        })
        .sorted_by_key(|(id, _)| id.rank)
        .collect()
}

fn name(id: &RankId) -> String {
    format!("rank {} (pid {} on {})", id.rank, id.pid, id.host)
}

/// How one rank spent its session, in percent of one thread.
struct Load {
    id: RankId,
    duration_ns: u64,
    busy: f64,
    on_gpu: f64,
}

/// The healthy ranks wait the most, so the straggler is the one that is busy while they wait.
pub fn stragglers<'a>(reports: impl Iterator<Item = &'a Report>) -> Vec<Finding> {
    let busy_ns = |process: &Process| {
        let time = process.time.unwrap_or_default();
        (time.running_ns + time.runnable_ns + time.lock_ns).saturating_sub(process.collective_ns)
    };
    let mut jobs: BTreeMap<String, Vec<Load>> = BTreeMap::new();
    for Report { host, processes, duration_ns, .. } in reports {
        for (id, process) in ranks(host, processes, busy_ns) {
            jobs.entry(id.job.clone()).or_default().push(Load {
                id,
                duration_ns: *duration_ns,
                busy: share(busy_ns(process), *duration_ns),
                on_gpu: share(process.time.unwrap_or_default().gpu_ns, *duration_ns),
            });
        }
    }
    jobs.values().filter_map(|loads| busiest(loads).or_else(|| slowest_gpu(loads))).collect()
}

/// The rank with the most of something, and what the others typically have.
fn outlier(loads: &[Load], measure: fn(&Load) -> f64) -> Option<(&Load, f64)> {
    let sorted = loads.iter().sorted_by(|a, b| measure(a).total_cmp(&measure(b))).collect_vec();
    let (most, others) = sorted.split_last()?;
    let typical = measure(others.get(others.len() / 2)?);
    (measure(most) - typical > STRAGGLER_POINTS).then_some((most, typical))
}

fn busiest(loads: &[Load]) -> Option<Finding> {
    let (most, typical) = outlier(loads, |load| load.busy)?;
    (most.busy > typical * STRAGGLER_RATIO)
        .then(|| straggler(loads, most, "was busy", most.busy, typical))
}

/// No ratio applies, since in each rank the runtime's own thread waits for the GPU all the time.
fn slowest_gpu(loads: &[Load]) -> Option<Finding> {
    let (most, typical) = outlier(loads, |load| load.on_gpu)?;
    (typical > 0.0).then(|| straggler(loads, most, "waited for its GPU", most.on_gpu, typical))
}

fn straggler(loads: &[Load], rank: &Load, doing: &str, own: f64, typical: f64) -> Finding {
    let text = format!(
        "The straggler is {}: it {doing} for {own:.0}% of {}, and the other {} typically for \
         {typical:.0}%, so they wait for it.",
        name(&rank.id),
        duration(rank.duration_ns),
        count(loads.len() - 1, "rank"),
    );
    finding("straggler", text, vec![rank.id.pid])
}

/// Ranks whose main threads are in the same state and place, largest group first, and the odd ones.
pub fn groups<'a>(
    inspections: impl Iterator<Item = &'a Inspection>,
) -> (Vec<RankGroup>, Vec<Finding>) {
    let describe = |members: Vec<(RankId, &ThreadState)>| RankGroup {
        example: Some(members[0].1.clone()),
        ranks: members.into_iter().map(|(id, _)| id).sorted_by_key(|id| id.rank).collect(),
    };
    let groups = inspections
        .flat_map(main_threads)
        .into_group_map_by(|&(ref id, main)| (id.job.clone(), whereabouts(main)))
        .into_values()
        .map(describe)
        .sorted_by_key(|group| (Reverse(group.ranks.len()), group.ranks[0].rank))
        .collect_vec();
    let odd_ones = groups.iter().filter_map(|group| odd_one_out(group, &groups));
    let findings = odd_ones.take(MOST_ODD_ONES).collect();
    (groups, findings)
}

fn main_threads(inspection: &Inspection) -> Vec<(RankId, &ThreadState)> {
    let threads = inspection.threads.iter().into_group_map_by(|thread| thread.pid);
    let is_wrapper = |process: &Process| match threads.get(&process.pid).map(Vec::as_slice) {
        Some([only]) => only.stack.iter().take(3).any(|function| function.contains("wait4")),
        own => own.is_none(),
    };
    let with_main = |(id, process): (RankId, &Process)| {
        let own = threads.get(&process.pid)?;
        Some((id, *own.iter().min_by_key(|thread| thread.tid != thread.pid)?))
    };
    let ranks = ranks(&inspection.host, &inspection.processes, |own| (!is_wrapper(own)).into());
    ranks.into_iter().filter_map(with_main).collect()
}

/// A running rank is somewhere new at each look, and a polling one at any depth of its library.
fn whereabouts(main: &ThreadState) -> (&str, &[String], &[String]) {
    let outer_frames = match main.state.as_str() {
        "running" => return (&main.state, &[], &[]),
        "spinning" => &main.stack[main.stack.len().saturating_sub(OUTER_FRAMES)..],
        _ => &main.stack[own_frame(&main.stack)..],
    };
    (&main.state, outer_frames, &main.python_sources)
}

fn odd_one_out(group: &RankGroup, largest_first: &[RankGroup]) -> Option<Finding> {
    let most = largest_first.iter().find(|other| other.ranks[0].job == group.ranks[0].job)?;
    let doing = |main: &ThreadState| format!("{}{}", main.state, hang::place(main));
    let text = format!(
        "The odd one out is {}, {}, while {} are {}.",
        some_of(group.ranks.iter().map(name), 4),
        doing(group.example.as_ref()?),
        count(most.ranks.len(), "rank"),
        doing(most.example.as_ref()?)
    );
    (group.ranks.len() * 3 <= most.ranks.len())
        .then(|| finding("odd_one_out", text, group.ranks.iter().map(|id| id.pid).collect()))
}
