//! What a recording could not see, so that unmeasured never reads as zero.

use std::collections::HashSet;

use itertools::Itertools;
use rocprofsys_proto::{Coverage, Gap, Report};

use super::index::Index;
use crate::text::{bytes, count, duration, some_of};

pub fn coverage(index: &Index) -> Vec<Coverage> {
    let found: HashSet<_> =
        index.facts.coverage.values().map(|coverage| &coverage.function).collect();
    let absent =
        index.facts.functions.values().filter(|function| !found.contains(&function.name)).map(
            |function| Coverage {
                domain: function.domain.clone(),
                function: function.name.clone(),
                status: "absent".into(),
                note: "no mapped file has it".into(),
                ..Coverage::default()
            },
        );
    index.facts.coverage.values().cloned().chain(absent).collect()
}

pub fn gaps(index: &Index) -> Vec<Gap> {
    let relative = |gap: &Gap| Gap {
        start_ns: index.since_start(gap.start_ns),
        end_ns: gap.end_ns.map(|end| index.since_start(end)),
        ..gap.clone()
    };
    index.facts.gaps.iter().map(relative).collect()
}

/// What else is known to be missing from the events.
pub struct Shortfall {
    pub damaged_bytes: u64,
    pub damaged_blocks: usize,
    pub unreturned_calls: u64,
}

pub fn sentences(index: &Index, report: &Report, shortfall: Shortfall) -> Vec<String> {
    let mut said = Vec::new();
    if report.state == "interrupted" {
        said.push(format!("The recording ends at {}, before its session did: it was copied early, or the daemon died.", duration(report.duration_ns)));
    }
    if shortfall.damaged_bytes > 0 && report.state != "running" {
        said.push(format!(
            "{} of the file are cut short or damaged, and left out.",
            bytes(shortfall.damaged_bytes)
        ));
    }
    if shortfall.damaged_blocks > 0 {
        said.push(format!(
            "Counts and times lack the events of {} of the file.",
            count(shortfall.damaged_blocks, "damaged block")
        ));
    }
    if let Some(events) = &report.events {
        let consequence = |kind: &str| match kind {
            "calls" => {
                "Counts are exact; durations, results and acquisitions cover the rest, and hold times are left out."
            }
            "waits" => {
                "Each lock's count and time are exact; who waited and who held it cover the rest."
            }
            _ => "Figures that need them cover the rest.",
        };
        let others = events
            .others
            .iter()
            .map(|(kind, delivery)| (kind.as_str(), delivery.recorded, delivery.lost));
        for (kind, recorded, lost) in [("calls", events.recorded, events.lost)]
            .into_iter()
            .chain(others)
            .filter(|&(.., lost)| lost > 0)
        {
            said.push(format!(
                "{lost} of {} {kind} were lost. {}",
                recorded + lost,
                consequence(kind)
            ));
        }
    }
    said.extend(index.facts.budget_actions.iter().chain(index.facts.notes.values()).cloned());
    for (reason, gaps) in report
        .gaps
        .iter()
        .into_group_map_by(|gap| &gap.reason)
        .into_iter()
        .sorted_by_key(|(_, gaps)| gaps[0].start_ns)
    {
        let longest = gaps
            .iter()
            .map(|gap| gap.end_ns.unwrap_or(report.duration_ns).saturating_sub(gap.start_ns))
            .max()
            .unwrap_or(0);
        let (pids, start) =
            (some_of(gaps.iter().map(|gap| gap.pid).unique(), 4), duration(gaps[0].start_ns));
        said.push(format!(
            "Calls of process {pids} may be missing for up to {}, first at {start}: {reason}.",
            duration(longest)
        ));
    }
    let was_called =
        |coverage: &&Coverage| report.calls.iter().any(|call| call.function == coverage.function);
    let is_limited = |coverage: &&Coverage| {
        coverage.status == "none"
            || ["partial", "entry_only"].contains(&coverage.status.as_str()) && was_called(coverage)
    };
    let limited = report.coverage.iter().filter(is_limited);
    for ((status, note), functions) in limited
        .into_group_map_by(|coverage| (&coverage.status, &coverage.note))
        .into_iter()
        .sorted_by_key(|(key, _)| *key)
    {
        let lack = match status.as_str() {
            "none" => "No counts",
            "partial" => "Results and durations may be incomplete",
            _ => "No results or durations",
        };
        said.push(format!(
            "{lack} for {}: {note}.",
            some_of(functions.iter().map(|coverage| &coverage.function), 4)
        ));
    }
    let shared = report.coverage.iter().filter(|coverage| {
        coverage.status == "full"
            && !coverage.note.is_empty()
            && !coverage.domain.starts_with("hsa")
    });
    said.extend(shared.filter(was_called).map(|coverage| {
        format!("The count of {} is not its own: {}.", coverage.function, coverage.note)
    }));

    let has_functions =
        |domain: &&String| !["wait", "migrate", "sched", "sample"].contains(&domain.as_str());
    let is_absent = |domain: &&String| {
        report
            .coverage
            .iter()
            .all(|coverage| coverage.domain != **domain || coverage.status == "absent")
    };
    let absent = report.domains.iter().filter(has_functions).filter(is_absent).join(", ");
    if !absent.is_empty() {
        said.push(format!("No mapped file has the functions of {absent}."));
    }
    if let unchecked @ 1.. = report.numa.as_ref().map_or(0, |numa| numa.unchecked_pages) {
        said.push(format!(
            "Whether move_pages moved {} is not known: only a call's first 1024 are checked.",
            count(unchecked, "page")
        ));
    }
    let has_ranks = report
        .processes
        .iter()
        .any(|process| process.workload.as_ref().is_some_and(|workload| workload.rank.is_some()));
    if has_ranks && !index.had_domain("mpi") && !index.had_domain("rccl") {
        said.push("A rank that polls inside MPI or RCCL looks busy. To tell that from work, use --domain wait,mpi or --domain wait,rccl.".into());
    }
    if shortfall.unreturned_calls > 0 {
        said.push(format!("No return was seen for {}: still running, or left by an exception, a cancellation or an exit.", count(shortfall.unreturned_calls, "call")));
    }
    if !index.had_domain("wait") {
        said.push("Waits and locks were not measured: the wait domain was off.".into());
    } else if report.locks.iter().any(|lock| lock.waits_in_progress > 0)
        && index.threads.iter().any(|t| t.place == 0 && t.address != 0 && t.ended == 0)
    {
        said.push(
            "A wait that began before the session counts only from the session's start.".into(),
        );
    }
    said
}
