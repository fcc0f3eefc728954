//! What a recording could not see, so that unmeasured never reads as zero.

use std::collections::HashSet;

use itertools::Itertools;
use rocprofsys_proto::{Coverage, Events, Function, Gap, Process, Report};

use super::index::Index;
use crate::text::{bytes, count, duration, some_of};

pub fn coverage(index: &Index) -> Vec<Coverage> {
    let found: HashSet<_> =
        index.facts.coverage.values().map(|coverage| &coverage.function).collect();
    let absent = |function: &Function| Coverage {
        domain: function.domain.clone(),
        function: function.name.clone(),
        status: "absent".into(),
        note: "no mapped file has it".into(),
        ..Coverage::default()
    };
    let missing = index.facts.functions.values().filter(|function| !found.contains(&function.name));
    index.facts.coverage.values().cloned().chain(missing.map(absent)).collect()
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
    let mut said = damage(report, &shortfall);
    said.extend(report.events.iter().flat_map(losses));
    said.extend(index.facts.budget_actions.iter().chain(index.facts.notes.values()).cloned());
    said.extend(missed_calls(report));
    said.extend(limited_functions(report));
    said.extend(shared_counts(report));
    said.extend(absent_domains(report));
    if let unchecked @ 1.. = report.numa.as_ref().map_or(0, |numa| numa.unchecked_pages) {
        said.push(format!(
            "Whether move_pages moved {} is not known: only a call's first 1024 are checked.",
            count(unchecked, "page")
        ));
    }
    said.extend(hidden_polling(index, report).map(String::from));
    if shortfall.unreturned_calls > 0 {
        said.push(format!(
            "No return was seen for {}: still running, or left by an exception, a cancellation or \
             an exit.",
            count(shortfall.unreturned_calls, "call")
        ));
    }
    said.extend(unseen_waits(index, report).map(String::from));
    said
}

fn damage(report: &Report, shortfall: &Shortfall) -> Vec<String> {
    let mut said = Vec::new();
    if report.state == "interrupted" {
        said.push(format!(
            "The recording ends at {}, before its session did: it was copied early, or the daemon \
             died.",
            duration(report.duration_ns)
        ));
    }
    if shortfall.damaged_bytes > 0 && report.state != "running" {
        let size = bytes(shortfall.damaged_bytes);
        said.push(format!("{size} of the file are cut short or damaged, and left out."));
    }
    if shortfall.damaged_blocks > 0 {
        let blocks = count(shortfall.damaged_blocks, "damaged block");
        said.push(format!("Counts and times lack the events of {blocks} of the file."));
    }
    said
}

fn losses(events: &Events) -> impl Iterator<Item = String> {
    let others = events.others.iter().map(|(kind, own)| (kind.as_str(), own.recorded, own.lost));
    let kinds = [("calls", events.recorded, events.lost)].into_iter().chain(others);
    kinds.filter(|&(.., lost)| lost > 0).map(|(kind, recorded, lost)| {
        let consequence = match kind {
            "calls" => {
                "Counts are exact; durations, results and acquisitions cover the rest, and hold \
                 times are left out."
            }
            "waits" => {
                "Each lock's count and time are exact; who waited and who held it cover the rest."
            }
            _ => "Figures that need them cover the rest.",
        };
        format!("{lost} of {} {kind} were lost. {consequence}", recorded + lost)
    })
}

fn missed_calls(report: &Report) -> impl Iterator<Item = String> {
    let length = |gap: &&Gap| gap.end_ns.unwrap_or(report.duration_ns).saturating_sub(gap.start_ns);
    let by_reason = report.gaps.iter().into_group_map_by(|gap| &gap.reason);
    by_reason.into_iter().sorted_by_key(|(_, gaps)| gaps[0].start_ns).map(move |(reason, gaps)| {
        format!(
            "Calls of process {} may be missing for up to {}, first at {}: {reason}.",
            some_of(gaps.iter().map(|gap| gap.pid).unique(), 4),
            duration(gaps.iter().map(length).max().unwrap_or(0)),
            duration(gaps[0].start_ns)
        )
    })
}

fn was_called(report: &Report, coverage: &Coverage) -> bool {
    report.calls.iter().any(|call| call.function == coverage.function)
}

fn limited_functions(report: &Report) -> impl Iterator<Item = String> {
    let limited = report.coverage.iter().filter_map(|coverage| {
        let lack = match coverage.status.as_str() {
            "none" => "No counts",
            "partial" if was_called(report, coverage) => "Results and durations may be incomplete",
            "entry_only" if was_called(report, coverage) => "No results or durations",
            _ => return None,
        };
        Some(((lack, &coverage.note), &coverage.function))
    });
    let alike = limited.into_group_map().into_iter().sorted();
    alike.map(|((lack, note), functions)| format!("{lack} for {}: {note}.", some_of(functions, 4)))
}

fn shared_counts(report: &Report) -> impl Iterator<Item = String> {
    let is_shared = |coverage: &&Coverage| {
        coverage.status == "full"
            && !coverage.note.is_empty()
            && !coverage.domain.starts_with("hsa")
            && was_called(report, coverage)
    };
    let shared = report.coverage.iter().filter(is_shared);
    shared.map(|own| format!("The count of {} is not its own: {}.", own.function, own.note))
}

fn absent_domains(report: &Report) -> Option<String> {
    let present = report.coverage.iter().filter(|coverage| coverage.status != "absent");
    let mut fine = HashSet::from(["wait", "migrate", "sched", "sample"]);
    fine.extend(present.map(|coverage| coverage.domain.as_str()));
    let absent = report.domains.iter().filter(|domain| !fine.contains(domain.as_str())).join(", ");
    (!absent.is_empty()).then(|| format!("No mapped file has the functions of {absent}."))
}

fn hidden_polling(index: &Index, report: &Report) -> Option<&'static str> {
    let is_rank = |process: &Process| process.workload.iter().any(|own| own.rank.is_some());
    let sees_collectives = index.had_domain("mpi") || index.had_domain("rccl");
    (report.processes.iter().any(is_rank) && !sees_collectives).then_some(
        "A rank that polls inside MPI or RCCL looks busy. To tell that from work, use --domain \
         wait,mpi or --domain wait,rccl.",
    )
}

fn unseen_waits(index: &Index, report: &Report) -> Option<&'static str> {
    if !index.had_domain("wait") {
        return Some("Waits and locks were not measured: the wait domain was off.");
    }
    let mut waiting =
        index.threads.iter().filter(|thread| thread.address != 0 && thread.ended == 0);
    let began_earlier = waiting.any(|thread| thread.place == 0);
    (began_earlier && report.locks.iter().any(|lock| lock.waits_in_progress > 0))
        .then_some("A wait that began before the session counts only from the session's start.")
}
