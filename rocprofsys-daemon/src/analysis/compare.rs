//! What changed between two reports, as rates, since their sessions differ in length.

use std::collections::BTreeMap;

use itertools::Itertools;
use rocprofsys_proto::{Change, Lock, Report};

use super::primitive::own_frame;
use super::threads::{PART_NAMES, parts};

/// A rate counts as changed once it has moved by this factor.
const NOTABLE_RATIO: f64 = 1.2;
/// Below this many seconds a second, or calls a second, a rate is noise.
const FLOORS: [(&str, f64); 2] = [("s/s", 0.005), ("/s", 1.0)];

/// By what is measured, then its name and unit.
fn rates(report: &Report) -> BTreeMap<(&'static str, String, &'static str), f64> {
    let mut rates = BTreeMap::new();
    let seconds = report.duration_ns.max(1) as f64 / 1e9;
    let mut add = |kind, name: String, unit, amount: f64| {
        *rates.entry((kind, name, unit)).or_default() += amount / seconds
    };
    let times = report.threads.iter().flat_map(|thread| &thread.time);
    for (name, ns) in times.flat_map(|time| PART_NAMES.into_iter().zip(parts(time))) {
        add("thread time", name.into(), "s/s", ns as f64 / 1e9);
    }
    for lock in &report.locks {
        add(
            "wait",
            format!("{} {}", lock.kind, lasting_name(lock)),
            "s/s",
            lock.wait_ns as f64 / 1e9,
        );
    }
    for wait in report.hsa.iter().flat_map(|hsa| &hsa.waits) {
        add("HSA wait", wait.call_site.clone(), "s/s", wait.total_ns as f64 / 1e9);
    }
    for range in report.ranges.iter().filter(|range| !range.name.is_empty()) {
        add("marker", range.name.clone(), "/s", range.count as f64);
    }
    for call in &report.calls {
        add("calls", call.function.clone(), "/s", call.count as f64);
    }
    rates
}

/// Addresses differ from run to run.
fn lasting_name(lock: &Lock) -> String {
    match lock.waiters.first().and_then(|top| top.stack.get(own_frame(&top.stack))) {
        _ if !lock.name.is_empty() => lock.name.clone(),
        Some(function) => format!("in {function}"),
        None => "unnamed".into(),
    }
}

/// Whether a report could have seen a rate, so that its absence means zero.
fn measures(report: &Report, kind: &str, name: &str) -> bool {
    let has_domain = |wanted: &str| report.domains.iter().any(|domain| domain == wanted);
    match kind {
        "calls" => report
            .coverage
            .iter()
            .any(|coverage| coverage.function == name && coverage.status != "none"),
        "HSA wait" => has_domain("hsa_core"),
        "marker" => has_domain("marker"),
        _ => has_domain("wait"),
    }
}

/// The largest changes in time come first, then those in counts.
pub fn changes(baseline: &Report, report: &Report) -> Vec<Change> {
    let before = rates(baseline);
    let after = rates(report);
    let keys =
        before.keys().chain(after.keys()).unique().filter(|(kind, name, _)| {
            measures(baseline, kind, name) && measures(report, kind, name)
        });
    let changes = keys.map(|key @ (kind, name, unit)| {
        let [before, after] = [&before, &after].map(|rates| rates.get(key).copied().unwrap_or(0.0));
        Change { kind: kind.to_string(), name: name.clone(), unit: unit.to_string(), before, after }
    });
    let is_notable = |change: &Change| {
        let least = change.before.min(change.after);
        let most = change.before.max(change.after);
        most > least * NOTABLE_RATIO
            && FLOORS.iter().any(|&(unit, floor)| change.unit == unit && most - least >= floor)
    };
    let size = |change: &Change| (change.after - change.before).abs();
    changes
        .filter(is_notable)
        .sorted_by(|a, b| b.unit.cmp(&a.unit).then(size(b).total_cmp(&size(a))))
        .collect()
}
