//! The tables that the terminal and the page both show.

use std::cmp::Reverse;

use itertools::Itertools;
use rocprofsys_proto::{Hsa, Numa, Report, Thread};

use super::{optional, row};
use crate::text::{bytes, duration, ranges, some_of};

pub struct Table {
    pub heading: &'static str,
    /// One whose name starts with `>` is set to the right.
    pub columns: &'static [&'static str],
    pub rows: Vec<Vec<String>>,
}

fn add(
    tables: &mut Vec<Table>,
    heading: &'static str,
    columns: &'static [&str],
    rows: impl IntoIterator<Item = Vec<String>>,
) {
    tables.push(Table { heading, columns, rows: rows.into_iter().collect() });
}

pub fn busiest(threads: &[Thread]) -> Vec<&Thread> {
    threads
        .iter()
        .sorted_by_key(|thread| {
            Reverse(thread.cpu_ns + thread.time.map_or(0, |time| time.lock_ns + time.gpu_ns))
        })
        .collect()
}

pub fn call_table(report: &Report) -> Table {
    let totals = report.calls.iter().sorted_by_key(|call| Reverse(call.count)).map(|call| {
        let results = call
            .results
            .iter()
            .sorted_by_key(|(_, times)| Reverse(**times))
            .map(|(result, times)| format!("{result} x{times}"));
        row![
            call.domain,
            call.function,
            call.count,
            optional(call.total_ns, duration),
            optional(call.max_ns, duration),
            some_of(results, 3)
        ]
    });
    Table {
        heading: "Calls",
        columns: &["domain", "function", ">count", ">total", ">longest", "results"],
        rows: totals.collect(),
    }
}

/// HSA, markers and NUMA.
pub fn device_tables(report: &Report) -> Vec<Table> {
    let mut all = Vec::new();
    let tables = &mut all;
    report.hsa.iter().for_each(|found| hsa(tables, found));
    let ranges = report.ranges.iter().map(|range| {
        let name = if range.name.is_empty() { "(outside any)" } else { &range.name };
        row![
            name,
            range.count,
            duration(range.total_ns),
            range.hsa_calls,
            duration(range.hsa_wait_ns),
            bytes(range.copied_bytes),
            bytes(range.allocated_bytes)
        ]
    });
    if report.ranges.iter().any(|range| !range.name.is_empty()) {
        add(
            tables,
            "Markers",
            &["name", ">count", ">time", ">HSA calls", ">HSA wait", ">copied", ">allocated"],
            ranges,
        );
    }
    report.numa.iter().for_each(|found| numa(tables, found));
    all
}

fn hsa(tables: &mut Vec<Table>, hsa: &Hsa) {
    let waits = hsa.waits.iter().map(|wait| {
        let spinning = optional(wait.spinning_ns, duration);
        let asleep = optional(wait.asleep_ns, duration);
        row![
            wait.signal,
            wait.calls,
            wait.timeouts,
            duration(wait.total_ns),
            spinning,
            asleep,
            wait.call_site
        ]
    });
    add(
        tables,
        "HSA signal waits",
        &["signal", ">calls", ">timeouts", ">total", ">spinning", ">asleep", "call site"],
        waits,
    );
    let queues = hsa.queues.iter().map(|queue| {
        row![
            queue.queue,
            queue.pid,
            queue.agent,
            queue.packets,
            if queue.destroyed { "destroyed" } else { "live" }
        ]
    });
    add(tables, "HSA queues", &["queue", ">pid", "agent", ">packets", "state"], queues);
    let copies = hsa.copies.iter().map(|copies| {
        row![copies.direction, bytes(copies.size_class_bytes), copies.count, bytes(copies.bytes)]
    });
    add(tables, "HSA copies", &["direction", ">each up to", ">count", ">total"], copies);
    let pools = hsa.pools.iter().map(|pool| {
        row![
            pool.pool,
            pool.pid,
            pool.allocations,
            bytes(pool.allocated_bytes),
            bytes(pool.peak_bytes),
            bytes(pool.outstanding_bytes)
        ]
    });
    add(
        tables,
        "HSA pools",
        &["pool", ">pid", ">allocations", ">allocated", ">peak", ">outstanding"],
        pools,
    );
    let code =
        (hsa.code_objects > 0).then(|| row![hsa.code_objects, duration(hsa.code_loading_ns)]);
    add(tables, "HSA code loading", &[">code objects", ">time"], code);
}

fn numa(tables: &mut Vec<Table>, numa: &Numa) {
    let placed = numa
        .placements
        .iter()
        .filter(|placement| !placement.resident_bytes.is_empty() || !placement.gpu_nodes.is_empty())
        .map(|placement| {
            let by_node = |amounts: &std::collections::BTreeMap<u32, u64>,
                           show: fn(u64) -> String| {
                optional(Some(amounts).filter(|amounts| !amounts.is_empty()), |amounts| {
                    amounts
                        .iter()
                        .map(|(node, &amount)| format!("{node}: {}", show(amount)))
                        .join(", ")
                })
            };
            row![
                placement.pid,
                ranges(placement.gpu_nodes.iter().copied()),
                by_node(&placement.cpu_ns, duration),
                by_node(&placement.resident_bytes, bytes)
            ]
        });
    add(
        tables,
        "NUMA placement",
        &[">pid", "GPU nodes", "CPU time by node", "memory by node"],
        placed,
    );
    let policies = numa.policies.iter().map(|policy| {
        row![policy.pid, policy.mode, policy.nodes, policy.calls, bytes(policy.bytes)]
    });
    add(tables, "NUMA policies asked for", &[">pid", "mode", "nodes", ">calls", ">size"], policies);
    let moves = numa
        .migrations
        .iter()
        .map(|moved| row![moved.pid, moved.cause, moved.to_nodes, moved.pages, moved.failed_pages]);
    add(tables, "Pages moved", &[">pid", "cause", "to nodes", ">pages", ">failed"], moves);
    add(
        tables,
        "Pages that move_pages did not move",
        &["error", ">pages"],
        numa.page_failures.iter().map(|(error, pages)| row![error, pages]),
    );
}
