//! A report: findings first, then tables, and last what was not measured.

use itertools::Itertools;
use rocprofsys_proto::{Hsa, Lock, Numa, Report, StackShare, ThreadShare, TimeSplit, Workload};

use super::{Page, event_line, optional, row};
use crate::analysis::locks::title;
use crate::analysis::primitive::{Primitive, describe_frame, own_frame};
use crate::analysis::threads::{PART_NAMES, parts};
use crate::text::{bytes, count, duration, ranges, share, some_of};

const LOCKS_IN_DETAIL: usize = 3;
const STACKS_IN_DETAIL: usize = 3;
const FRAMES_IN_DETAIL: usize = 4;
const LOGGED_CALLS: usize = 24;

pub fn report(report: &Report, full: bool) -> String {
    let mut page = Page { full, ..Page::default() };
    let ending = if report.end_reason.is_empty() {
        report.state.clone()
    } else {
        format!("ended because {}", report.end_reason)
    };
    page.line(format!(
        "Session {} on {}: {}, {}, {ending}",
        report.session,
        report.host,
        report.target,
        duration(report.duration_ns)
    ));
    page.findings(
        &report.findings,
        "None: no hang, contended lock, stalled HSA wait, failed call or misplacement was seen.",
    );
    locks(&mut page, &report.locks);
    report.hsa.iter().for_each(|found| hsa(&mut page, found));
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
        page.table(
            "Markers",
            &["name", ">count", ">time", ">HSA calls", ">HSA wait", ">copied", ">allocated"],
            ranges,
        );
    }
    report.numa.iter().for_each(|found| numa(&mut page, found));
    calls(&mut page, report);
    threads(&mut page, report);
    if let (Some(cost), Some(events)) = (&report.cost, &report.events) {
        let budget =
            cost.budget_percent.map_or("no budget".into(), |percent| format!("budget {percent}%"));
        page.heading(&format!(
            "Tracing cost the target about {} ({:.2}%; {budget}). Calls recorded: {}, lost: {}.",
            duration(cost.estimated_ns),
            cost.percent,
            events.recorded,
            events.lost
        ));
    }
    page.bullets("Not measured", &report.not_measured);
    page.text
}

fn locks(page: &mut Page, locks: &[Lock]) {
    let (real, idle): (Vec<_>, Vec<_>) =
        locks.iter().partition(|lock| Primitive::names_a_lock(&lock.kind));
    let with_holds = real.iter().any(|lock| lock.acquisitions.is_some());
    let row = |lock: &&Lock| {
        let name = if lock.name.is_empty() { &lock.address } else { &lock.name };
        let [p50, p99, most, held] =
            [lock.wait_p50_ns, lock.wait_p99_ns, lock.wait_max_ns, lock.hold_ns]
                .map(|ns| optional(ns, duration));
        let taken = optional(lock.acquisitions, |times| times.to_string());
        row![
            name,
            lock.kind,
            lock.pid,
            lock.waits,
            duration(lock.wait_ns),
            p50,
            p99,
            most,
            taken,
            held
        ]
    };
    let columns = [
        "name", "kind", ">pid", ">waits", ">waited", ">median", ">p99", ">longest", ">taken",
        ">held",
    ];
    let shown = if with_holds { 10 } else { 8 };
    page.table("Locks", &columns[..shown], real.iter().map(|lock| row(lock)[..shown].into()));
    for lock in real.iter().filter(|lock| lock.waits > 0).take(if page.full {
        usize::MAX
    } else {
        LOCKS_IN_DETAIL
    }) {
        page.heading(&format!("Around {}", title(&lock.kind, &lock.name, &lock.address)));
        let samples = lock.python_holders.iter().map(|holder| holder.samples).sum();
        for holder in lock.python_holders.iter().take(STACKS_IN_DETAIL) {
            page.line(format!(
                "  held    {:3.0}%  {}: {}",
                share(holder.samples, samples),
                holder.thread,
                chain(&holder.stack, &holder.sources, 0)
            ));
        }
        let native = if lock.python_holders.is_empty() { lock.holders.as_slice() } else { &[] };
        side(page, "held  ", native, &lock.holder_threads, lock.wait_ns);
        side(page, "waited", &lock.waiters, &lock.waiter_threads, lock.wait_ns);
    }
    let with_place = |lock: &&Lock| {
        let place = lock
            .waiters
            .first()
            .and_then(|top| crate::analysis::primitive::describe_place(&top.stack, &top.sources));
        [&row(lock)[..5], &[place.unwrap_or_default().replace('`', "")]].concat()
    };
    page.table("Idle waits", &[&columns[..5], &["in"]].concat(), idle.iter().map(with_place));
}

fn side(
    page: &mut Page,
    verb: &str,
    stacks: &[StackShare],
    threads: &[ThreadShare],
    total_ns: u64,
) {
    let chains = stacks
        .iter()
        .map(|top| (chain(&top.stack, &top.sources, own_frame(&top.stack)), top.wait_ns))
        .into_grouping_map()
        .sum();
    for (chain, ns) in
        chains.into_iter().sorted_by_key(|(chain, ns)| (!ns, chain.clone())).take(STACKS_IN_DETAIL)
    {
        page.line(format!("  {verb}  {:3.0}%  {chain}", share(ns, total_ns)));
    }
    let threads = threads.iter().map(|thread| {
        format!("{} ({}) {:.0}%", thread.tid, thread.name, share(thread.wait_ns, total_ns))
    });
    if threads.len() > 0 {
        page.line(format!("  {verb}    by  {}", some_of(threads, 4)));
    }
}

/// A few frames on one line, innermost first.
pub fn chain(stack: &[String], sources: &[String], from: usize) -> String {
    let frames = stack.iter().zip(sources).skip(from).take(FRAMES_IN_DETAIL);
    frames.map(|(function, source)| describe_frame(function, source).replace('`', "")).join(" < ")
}

fn hsa(page: &mut Page, hsa: &Hsa) {
    let waits = hsa.waits.iter().map(|wait| {
        let (spinning, asleep) =
            (optional(wait.spinning_ns, duration), optional(wait.asleep_ns, duration));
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
    page.table(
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
    page.table("HSA queues", &["queue", ">pid", "agent", ">packets", "state"], queues);
    let copies = hsa.copies.iter().map(|copies| {
        row![copies.direction, bytes(copies.size_class_bytes), copies.count, bytes(copies.bytes)]
    });
    page.table("HSA copies", &["direction", ">each up to", ">count", ">total"], copies);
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
    page.table(
        "HSA pools",
        &["pool", ">pid", ">allocations", ">allocated", ">peak", ">outstanding"],
        pools,
    );
    if hsa.code_objects > 0 {
        page.heading(&format!(
            "Loading {} took {}.",
            count(hsa.code_objects, "code object"),
            duration(hsa.code_loading_ns)
        ));
    }
}

fn numa(page: &mut Page, numa: &Numa) {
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
    page.table(
        "NUMA placement",
        &[">pid", "GPU nodes", "CPU time by node", "memory by node"],
        placed,
    );
    let policies = numa.policies.iter().map(|policy| {
        row![policy.pid, policy.mode, policy.nodes, policy.calls, bytes(policy.bytes)]
    });
    page.table("NUMA policies asked for", &[">pid", "mode", "nodes", ">calls", ">size"], policies);
    let moves = numa
        .migrations
        .iter()
        .map(|moved| row![moved.pid, moved.cause, moved.to_nodes, moved.pages, moved.failed_pages]);
    page.table("Pages moved", &[">pid", "cause", "to nodes", ">pages", ">failed"], moves);
    page.table(
        "Pages that move_pages did not move",
        &["error", ">pages"],
        numa.page_failures.iter().map(|(error, pages)| row![error, pages]),
    );
}

fn calls(page: &mut Page, report: &Report) {
    let totals = report.calls.iter().sorted_by_key(|call| !call.count).map(|call| {
        let results = call
            .results
            .iter()
            .sorted_by_key(|(_, times)| !**times)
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
    // There is a row for each function at most, and a count that is left out would read as zero.
    let full = std::mem::replace(&mut page.full, true);
    page.table("Calls", &["domain", "function", ">count", ">total", ">longest", "results"], totals);
    page.full = full;
    let logged = report.log.iter().filter(|event| full || event.domain == "numa").take(if full {
        usize::MAX
    } else {
        LOGGED_CALLS
    });
    for (index, event) in logged.enumerate() {
        if index == 0 {
            page.heading(if full {
                "The first calls of each function"
            } else {
                "The first NUMA calls"
            });
        }
        page.line(event_line(event));
    }
}

fn time_cells(time: Option<&TimeSplit>) -> Vec<String> {
    let parts = time.map(parts);
    (0..PART_NAMES.len())
        .map(|index| {
            optional(parts, |parts| format!("{:.0}%", share(parts[index], parts.iter().sum())))
        })
        .collect()
}

pub fn workload(workload: Option<&Workload>) -> String {
    let Some(workload) = workload else { return String::new() };
    let (rank, container) = (
        workload.rank.map(|rank| rank.to_string()).unwrap_or_default(),
        workload.container.chars().take(12).collect(),
    );
    let labels = [
        ("job", &workload.job),
        ("step", &workload.step),
        ("rank", &rank),
        ("pod", &workload.pod),
        ("container", &container),
    ];
    labels
        .iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(label, value)| format!("{label} {value}"))
        .join(", ")
}

fn threads(page: &mut Page, report: &Report) {
    let shares = PART_NAMES.map(|name| format!(">{name}"));
    let shares = shares.each_ref().map(String::as_str);
    let processes = report.processes.iter().map(|process| {
        let command: String = process.command.chars().take(40).collect();
        [
            row![process.pid, command],
            time_cells(process.time.as_ref()),
            row![workload(process.workload.as_ref())],
        ]
        .concat()
    });
    page.table("Processes", &[&[">pid", "command"][..], &shares, &[""]].concat(), processes);
    let gpus = report.processes.iter().flat_map(|process| &process.gpus);
    super::host::gpu_use(page, gpus);
    let busiest = report.threads.iter().sorted_by_key(|thread| {
        !(thread.cpu_ns + thread.time.map_or(0, |time| time.lock_ns + time.gpu_ns))
    });
    let threads = busiest.map(|thread| {
        let routine =
            optional(thread.start_routine.as_ref(), |routine| routine.chars().take(40).collect());
        [
            row![thread.tid, thread.name, duration(thread.cpu_ns)],
            time_cells(thread.time.as_ref()),
            row![routine],
        ]
        .concat()
    });
    page.table(
        "Threads",
        &[&[">tid", "name", ">CPU"][..], &shares, &["start routine"]].concat(),
        threads,
    );
}
