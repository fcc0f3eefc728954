//! Pure functions of a recording. They run the same in the daemon, on a laptop and in a test.

mod calls;
pub mod causal;
pub mod compare;
pub mod describe;
pub mod hang;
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

use std::cmp::Reverse;

use calls::Calls;
use hsa::Hsa;
use index::Index;
use itertools::Itertools;
use limits::Shortfall;
use locks::{Holds, Locks};
use markers::Markers;
use numa::Numa;
use pairing::Pairing;
use rocprofsys_common::event::kind;
use rocprofsys_proto::{self as proto, Cost, Finding, Report, Thread};

use crate::recording::{Event, Recording};
use crate::text::share;

pub fn finding(kind: &str, text: String, tids: Vec<u32>) -> Finding {
    Finding { kind: kind.into(), text, tids }
}

/// The analyses that fold a recording's events, in one pass.
struct Folds<'a> {
    index: &'a Index<'a>,
    pairing: Pairing,
    calls: Calls<'a>,
    holds: Holds,
    locks: Locks<'a>,
    markers: Markers<'a>,
    hsa: Hsa<'a>,
    numa: Numa<'a>,
}

impl<'a> Folds<'a> {
    fn new(index: &'a Index) -> Self {
        Self {
            index,
            pairing: Pairing::default(),
            calls: Calls::new(index),
            holds: Holds::new(index),
            locks: Locks::new(index),
            markers: Markers::new(index),
            hsa: Hsa::new(index),
            numa: Numa::new(index),
        }
    }

    fn add(&mut self, event: Event) {
        let Self { index, pairing, calls, holds, locks, markers, hsa, numa } = self;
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
                let call = open.event();
                let range = markers.current(call.header.tid);
                calls.returned(&open, event);
                holds.returned(call, event);
                markers.returned(call, event);
                hsa.returned(call, event, &mut markers.ranges[range]);
                numa.returned(call, event);
            }
        } else if event.header.kind == kind::MIGRATION {
            numa.migrated(event, pairing);
        }
    }

    fn add_unfinished_calls(&mut self) {
        for thread in self.index.threads.iter().filter(|thread| thread.ended == 0) {
            let range = self.markers.current(thread.tid);
            for call in self.pairing.around(thread.pid, thread.tid).map(|open| open.event()) {
                if call.header.time > self.index.facts.detached {
                    self.hsa.unfinished(call, thread, &mut self.markers.ranges[range]);
                }
            }
        }
    }
}

/// `running` says that the session has not ended.
pub fn report(recording: &Recording, running: bool) -> Report {
    let index = &Index::new(recording);
    let Index { facts, origin, .. } = index;
    let mut folds = Folds::new(index);
    let damaged_blocks = recording.for_each_event(|event| folds.add(event));
    // Where a return may have been missed, an open call is no sign of a wait in progress.
    if index.lost(kind::RETURN) == 0 && damaged_blocks == 0 {
        folds.add_unfinished_calls();
    }
    let Folds { pairing, calls, holds, mut locks, mut markers, hsa, numa, .. } = folds;
    markers.close_the_rest();
    markers.ranges.retain(|range| !range.name.is_empty() || range.hsa_calls > 0);
    markers.ranges.sort_by_key(|range| Reverse(range.total_ns));

    let (lock_table, mut contention) = locks.finish(&holds);
    let threads = threads::describe(index, &locks.explained, hsa.waited());
    let (numa, mismatches) = numa.finish(&hsa.queue_agents);
    let (hsa, stalls) = hsa.finish();
    let snapshot = facts.snapshots.last();
    let seen = snapshot.iter().flat_map(|snapshot| &snapshot.findings);
    // One look at a spinning thread says less than the measured waits do.
    let (spins, hangs): (Vec<_>, Vec<_>) = seen
        .filter(|found| is_news(found, &hsa))
        .cloned()
        .partition(|found| found.kind == "spinning");
    contention.retain(|found| !hangs.iter().any(|hang| explains(hang, found)));

    let state = match (facts.end_reason.as_str(), running) {
        ("", true) => "running",
        ("", false) => "interrupted",
        _ => "stopped",
    };
    let domains = facts.selections.iter().flat_map(|selected| &selected.domains);
    let mut report = Report {
        session: origin.session,
        host: origin.host.clone(),
        target: origin.target.clone(),
        state: state.into(),
        end_reason: facts.end_reason.clone(),
        started_unix_ns: origin.started_unix_ns,
        duration_ns: index.duration(),
        domains: domains.unique().cloned().collect(),
        findings: [hangs, stalls, contention, spins, mismatches, calls.findings()].concat(),
        calls: calls.totals(),
        locks: lock_table,
        processes: threads::processes(index, &threads, &calls.collective_ns),
        cost: Some(cost(index, &threads)),
        threads,
        events: Some(calls.events()),
        log: calls.into_log(),
        ranges: markers.ranges,
        hsa: Some(hsa),
        numa: Some(numa),
        agents: origin.agents.clone(),
        coverage: limits::coverage(index),
        gaps: limits::gaps(index),
        blocked: snapshot.map(|snapshot| hang::blocked(&snapshot.threads)).unwrap_or_default(),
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

/// The calls say more about an HSA wait than a snapshot does, unless it began before them.
fn is_news(seen: &Finding, hsa: &proto::Hsa) -> bool {
    let was_traced = |tid| hsa.waits.iter().any(|wait| wait.tids.contains(tid));
    seen.kind != "hsa_wait"
        || seen.text.contains("others wait")
        || !seen.tids.first().is_some_and(was_traced)
}

fn explains(hang: &Finding, contention: &Finding) -> bool {
    ["deadlock", "orphaned_lock"].contains(&hang.kind.as_str())
        && hang.tids.iter().any(|tid| contention.tids.contains(tid))
}

fn cost(index: &Index, threads: &[Thread]) -> Cost {
    let target_cpu_ns = threads.iter().map(|thread| thread.cpu_ns).sum();
    let estimated_ns = index.facts.estimated_cost_ns;
    Cost {
        estimated_ns,
        target_cpu_ns,
        percent: share(estimated_ns, index.duration().max(target_cpu_ns)),
        budget_percent: index.origin.budget_percent,
        actions: index.facts.budget_actions.clone(),
    }
}
