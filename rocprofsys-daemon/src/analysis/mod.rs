//! Pure functions of a recording. They run the same in the daemon, on a laptop and in a test.

mod calls;
pub mod causal;
pub mod compare;
mod contention;
pub mod describe;
pub mod hang;
mod holds;
pub mod hsa;
pub mod index;
mod limits;
pub mod locks;
pub mod markers;
mod numa;
pub mod pairing;
pub mod primitive;
pub mod ranks;
pub mod threads;

use calls::Calls;
use holds::Holds;
use hsa::Hsa;
use index::Index;
use itertools::Itertools;
use limits::Shortfall;
use locks::Locks;
use markers::Markers;
use numa::Numa;
use pairing::Pairing;
use rocprofsys_common::event::kind;
use rocprofsys_proto::{Cost, Finding, Report};

use crate::recording::Recording;

pub fn finding(kind: &str, text: String, tids: Vec<u32>) -> Finding {
    Finding { kind: kind.into(), text, tids }
}

/// One pass over the events. `running` says that the session has not ended.
pub fn report(recording: &Recording, running: bool) -> Report {
    let index = &Index::new(recording);
    let (facts, origin) = (index.facts, index.origin);
    let (mut pairing, mut calls, mut holds, mut locks) =
        (Pairing::default(), Calls::new(index), Holds::new(index), Locks::new(index));
    let (mut markers, mut hsa, mut numa) = (Markers::new(index), Hsa::new(index), Numa::new(index));
    let damaged_blocks = recording.for_each_event(|event| {
        calls.count(event);
        if event.is_call() {
            calls.call(event, pairing.call(event));
            holds.call(event);
            markers.call(event);
        } else if let Some(wait) = event.wait() {
            locks.waited(event, wait);
            holds.waited(index, event, wait);
        } else if event.header.kind == kind::RETURN {
            for open in pairing.returned(event) {
                let (call, range) = (open.event(), markers.current(open.event().header.tid));
                calls.returned(&open, event);
                holds.returned(call, event);
                markers.returned(call, event);
                hsa.returned(call, event, &mut markers.ranges[range]);
                numa.returned(call, event);
            }
        } else if event.header.kind == kind::MIGRATION {
            numa.migrated(event, &pairing);
        }
    });
    // Where a return may have been missed, an open call is no sign of a wait in progress.
    let has_all_returns = index.lost(kind::RETURN) == 0 && damaged_blocks == 0;
    for thread in index.threads.iter().filter(|thread| thread.ended == 0 && has_all_returns) {
        let range = markers.current(thread.tid);
        for open in pairing
            .around(thread.pid, thread.tid)
            .filter(|open| open.event().header.time > facts.detached)
        {
            hsa.unfinished(open.event(), thread, &mut markers.ranges[range]);
        }
    }
    markers.close_the_rest();

    let (lock_table, contention) = locks.finish(&holds);
    let threads = threads::describe(index, &locks.explained, &hsa.waited);
    let (numa, mismatches) = numa.finish(&hsa.queue_agents);
    let (hsa, stalls) = hsa.finish();
    // The calls say more about an HSA wait than a snapshot does, unless it began before them.
    let is_news = |found: &&Finding| {
        found.kind != "hsa_wait"
            || found.text.contains("others wait")
            || !hsa.waits.iter().any(|wait| wait.tids.contains(&found.tids[0]))
    };
    let hangs = facts
        .snapshots
        .last()
        .into_iter()
        .flat_map(|snapshot| &snapshot.findings)
        .filter(is_news)
        .cloned()
        .collect_vec();
    let is_hung = |found: &Finding| {
        hangs.iter().any(|hang| {
            ["deadlock", "orphaned_lock"].contains(&hang.kind.as_str())
                && hang.tids.iter().any(|tid| found.tids.contains(tid))
        })
    };
    let contention = contention.into_iter().filter(|found| !is_hung(found)).collect_vec();
    let target_cpu_ns = threads.iter().map(|thread| thread.cpu_ns).sum();

    let mut report = Report {
        session: origin.session,
        host: origin.host.clone(),
        target: origin.target.clone(),
        state: if !facts.end_reason.is_empty() {
            "stopped"
        } else if running {
            "running"
        } else {
            "interrupted"
        }
        .into(),
        end_reason: facts.end_reason.clone(),
        started_unix_ns: origin.started_unix_ns,
        duration_ns: index.duration(),
        domains: facts
            .selections
            .iter()
            .flat_map(|selected| &selected.domains)
            .unique()
            .cloned()
            .collect(),
        findings: [hangs, stalls, contention, mismatches, calls.findings()].concat(),
        calls: calls.totals(),
        locks: lock_table,
        processes: threads::processes(index, &threads, &calls.collective_ns),
        threads,
        events: Some(calls.events()),
        log: calls.into_log(),
        ranges: markers
            .ranges
            .into_iter()
            .filter(|range| !range.name.is_empty() || range.hsa_calls > 0)
            .sorted_by_key(|range| !range.total_ns)
            .collect(),
        hsa: Some(hsa),
        numa: Some(numa),
        agents: origin.agents.clone(),
        coverage: limits::coverage(index),
        gaps: limits::gaps(index),
        cost: Some(Cost {
            estimated_ns: facts.estimated_cost_ns,
            target_cpu_ns,
            percent: crate::text::share(
                facts.estimated_cost_ns,
                index.duration().max(target_cpu_ns),
            ),
            budget_percent: origin.budget_percent,
            actions: facts.budget_actions.clone(),
        }),
        blocked: facts
            .snapshots
            .last()
            .map(|snapshot| hang::blocked(&snapshot.threads))
            .unwrap_or_default(),
        ..Report::default()
    };
    report.findings.extend(ranks::stragglers([&report].into_iter()));
    let shortfall = Shortfall {
        damaged_bytes: recording.damaged_bytes,
        damaged_blocks,
        unreturned_calls: pairing.unreturned(),
    };
    report.not_measured = limits::sentences(index, &report, shortfall);
    report
}
