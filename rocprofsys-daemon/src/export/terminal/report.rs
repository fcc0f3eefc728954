//! A report: findings first, then tables, and last what was not measured.

use std::cmp::Reverse;

use itertools::Itertools;
use rocprofsys_proto::{Lock, Report, StackShare, ThreadShare, TimeSplit, Workload};

use super::tables::{Table, busiest, call_table, device_tables};
use super::{Page, event_line, optional, row};
use crate::analysis::locks::{name_or_address, title};
use crate::analysis::primitive::{Primitive, describe_frame, describe_place, own_frame};
use crate::analysis::threads::{PART_NAMES, parts};
use crate::text::{container_name, duration, share, shortened, some_of};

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
    page.findings(&report.findings, &all_clear(report));
    let changes = report.changes.iter().map(|change| {
        let [before, after] = [change.before, change.after].map(|rate| {
            format!("{rate:.*} {}", if change.unit == "/s" { 0 } else { 3 }, change.unit)
        });
        let factor = if change.before > 0.0 {
            format!("x{:.2}", change.after / change.before)
        } else {
            "new".into()
        };
        row![change.kind, change.name, before, after, factor]
    });
    page.table("Changes from the baseline", &["", "", ">before", ">now", ">"], changes);
    locks(&mut page, &report.locks);
    for table in device_tables(report) {
        page.table(table.heading, table.columns, table.rows);
    }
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

/// What of a report still matters when it is one of many.
pub fn caveats(report: &Report) -> String {
    let mut page = Page::default();
    page.bullets(
        "Not measured",
        report
            .not_measured
            .iter()
            .filter(|note| note.contains("lost") || note.contains("--domain")),
    );
    page.text
}

/// Claims only what the session's domains could have shown.
pub fn all_clear(report: &Report) -> String {
    let looked_for = [
        ("wait", "hang"),
        ("wait", "contended lock"),
        ("hsa_core", "stalled HSA wait"),
        ("numa", "misplacement"),
    ];
    let seen = looked_for
        .iter()
        .filter(|(domain, _)| report.domains.iter().any(|on| on == domain))
        .map(|(_, what)| what)
        .join(", ");
    if seen.is_empty() {
        "None, but these domains cannot show a hang or contention.".into()
    } else {
        format!("None. Looked for: {seen}.")
    }
}

fn locks(page: &mut Page, locks: &[Lock]) {
    let (real, idle): (Vec<_>, Vec<_>) =
        locks.iter().partition(|lock| Primitive::names_a_lock(&lock.kind));
    let with_holds = real.iter().any(|lock| lock.acquisitions.is_some());
    let row = |lock: &&Lock| {
        let [p50, p99, most, held] =
            [lock.wait_p50_ns, lock.wait_p99_ns, lock.wait_max_ns, lock.hold_ns]
                .map(|ns| optional(ns, duration));
        let taken = optional(lock.acquisitions, |times| times.to_string());
        row![
            name_or_address(lock),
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
    let (most, least_ns) = match real.first() {
        Some(worst) if !page.full => (LOCKS_IN_DETAIL, worst.wait_ns / 100),
        _ => (usize::MAX, 0),
    };
    for lock in real.iter().filter(|lock| lock.waits > 0 && lock.wait_ns >= least_ns).take(most) {
        around(page, lock);
    }
    let with_place = |lock: &&Lock| {
        let place = lock.waiters.first().and_then(|top| describe_place(&top.stack, &top.sources));
        [&row(lock)[..5], &[place.unwrap_or_default().replace('`', "")]].concat()
    };
    page.table("Idle waits", &[&columns[..5], &["in"]].concat(), idle.iter().map(with_place));
}

/// One lock's stacks, all of them.
pub fn lock_detail(lock: &Lock) -> String {
    let mut page = Page { full: true, ..Page::default() };
    around(&mut page, lock);
    page.text
}

fn around(page: &mut Page, lock: &Lock) {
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
    for (chain, ns) in chains
        .into_iter()
        .sorted_by_key(|(chain, ns)| (Reverse(*ns), chain.clone()))
        .take(if page.full { usize::MAX } else { STACKS_IN_DETAIL })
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

fn calls(page: &mut Page, report: &Report) {
    // There is a row for each function at most, and a count that is left out would read as zero.
    let full = std::mem::replace(&mut page.full, true);
    let Table { heading, columns, rows } = call_table(report);
    page.table(heading, columns, rows);
    page.full = full;
    let (heading, most) = match full {
        true => ("The first calls of each function", usize::MAX),
        false => ("The first NUMA calls", LOGGED_CALLS),
    };
    let mut logged = report.log.iter().filter(|event| full || event.domain == "numa").peekable();
    if logged.peek().is_some() {
        page.heading(heading);
    }
    logged.take(most).for_each(|event| page.line(event_line(event)));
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
    let rank = workload.rank.map(|rank| rank.to_string()).unwrap_or_default();
    let labels = [
        ("job", workload.job.as_str()),
        ("step", &workload.step),
        ("rank", &rank),
        ("pod", &workload.pod),
        ("container", container_name(&workload.container)),
    ];
    let known = labels.iter().filter(|(_, value)| !value.is_empty());
    known.map(|(label, value)| format!("{label} {value}")).join(", ")
}

fn threads(page: &mut Page, report: &Report) {
    let shares = PART_NAMES.map(|name| format!(">{name}"));
    let shares = shares.each_ref().map(String::as_str);
    let processes = report.processes.iter().map(|process| {
        let command = shortened(&process.command, 40);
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
    let busiest = busiest(&report.threads).into_iter();
    let threads = busiest.map(|thread| {
        let routine = optional(thread.start_routine.as_ref(), |routine| shortened(routine, 40));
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
