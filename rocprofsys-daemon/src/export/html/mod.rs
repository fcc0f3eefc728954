//! The report as one page, with no scripts and nothing to fetch. The templates escape every string.

mod figures;

use figures::Edge;
use itertools::Itertools;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use rocprofsys_proto::{CausalProfile, Lock, Report, Thread};

use super::profile::under_lock;
use super::terminal::{self, causal};
use crate::analysis::primitive::Primitive;
use crate::analysis::threads::{PART_NAMES, parts};
use crate::text::{bytes, count, duration, printable, share};

const THREADS_IN_VIEW: usize = 16;
const LOCKS_DRAWN: usize = 20;
const CURVES_DRAWN: usize = 12;

pub fn page(report: &Report, curves: &CausalProfile) -> String {
    let title = format!("{} on {}", report.target, report.host);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "rocprofsys: " (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1 { (title) }
                p.faint { "Session " (report.session) ", " (duration(report.duration_ns)) ", " (count(report.threads.len(), "thread")) ". " (report.processes.first().map(|process| printable(&process.command)).unwrap_or_default()) }
                h2 { "Findings" }
                @for finding in &report.findings { p.finding { (sentence(&finding.text)) } }
                @if report.findings.is_empty() { p.finding.calm { (terminal::all_clear(report)) } }
                @for advice in causal::advice(curves) { p.finding.calm { (sentence(&advice)) } }
                (threads(report))
                (locks(report))
                (hang(report))
                @for section in terminal::device_tables(report) { (table(&section)) }
                (node_map(report))
                (causal_curves(curves))
                (table(&terminal::call_table(report)))
                h2 { "Not measured" }
                ul { @for note in &report.not_measured { li { (sentence(note)) } } }
            }
        }
    };
    page.into_string()
}

/// Sets what a finding quotes as code.
fn sentence(text: &str) -> Markup {
    html! { @for (index, part) in printable(text).split('`').enumerate() { @if index % 2 == 1 { code { (part) } } @else { (part) } } }
}

fn table(table: &terminal::Table) -> Markup {
    html! {
        @if !table.rows.is_empty() {
            h2 { (table.heading) }
            div.scroll { table {
                tr { @for column in table.columns { th.number[column.starts_with('>')] { (column.trim_start_matches('>')) } } }
                @for row in &table.rows { tr { @for (cell, column) in row.iter().zip(table.columns) { td.number[column.starts_with('>')] { (printable(cell)) } } } }
            } }
        }
    }
}

fn threads(report: &Report) -> Markup {
    let threads = terminal::busiest(&report.threads);
    let (first, rest) = threads.split_at(threads.len().min(THREADS_IN_VIEW));
    let rows = |threads: &[&Thread]| {
        html! {
            div.scroll { table {
                tr { th.number { "tid" } th { "name" } th.number { "CPU" } th width="65%" { "time, as a share of the session" } }
                @for thread in threads {
                    tr {
                        td.number { (thread.tid) }
                        td { (printable(&thread.name)) }
                        td.number { (duration(thread.cpu_ns)) }
                        td { div.split {
                            @for (name, ns) in PART_NAMES.iter().zip(thread.time.iter().flat_map(parts)).filter(|(_, ns)| *ns > 0) {
                                div class=(name) title={ (name) ": " (duration(ns)) } style=(format!("width:{:.2}%", share(ns, report.duration_ns))) {}
                            }
                        } }
                    }
                }
            } }
        }
    };
    html! {
        h2 { "Threads" }
        p.faint { @for name in PART_NAMES { span class={ "key " (name) } {} (name) } }
        (rows(first))
        @if !rest.is_empty() { details { summary { (count(rest.len(), "more thread")) } (rows(rest)) } }
    }
}

fn lock_name(lock: &Lock) -> String {
    printable(if lock.name.is_empty() { &lock.address } else { &lock.name })
}

fn locks(report: &Report) -> Markup {
    let waited_for = report.locks.iter().filter(|lock| lock.waits > 0).collect_vec();
    html! {
        @if !waited_for.is_empty() { h2 { "Locks and waits" } }
        @for (position, lock) in waited_for.iter().take(LOCKS_DRAWN).enumerate() {
            @let is_lock = Primitive::names_a_lock(&lock.kind);
            details open[is_lock && position < 2] {
                summary { code { (printable(&crate::analysis::locks::label(lock))) } ": " (duration(lock.wait_ns)) " in " (count(lock.waits, "wait")) @if !is_lock { span.faint { " (idle)" } } }
                h3 { "Who waited" }
                (figures::flame_graph(&under_lock(lock, &lock.waiters)))
                h3 { @if is_lock { "Who held it" } @else { "Who ended the wait" } }
                @if lock.python_holders.is_empty() {
                    (figures::flame_graph(&under_lock(lock, &lock.holders)))
                } @else {
                    (figures::flame_graph(&python_stacks(lock)))
                }
            }
        }
        @if waited_for.len() > LOCKS_DRAWN { p.faint { (waited_for.len() - LOCKS_DRAWN) " more are in the JSON report." } }
    }
}

fn python_stacks(lock: &Lock) -> Vec<rocprofsys_proto::StackShare> {
    let samples: u64 = lock.python_holders.iter().map(|holder| holder.samples).sum();
    let stacks = lock.python_holders.iter().map(|holder| rocprofsys_proto::StackShare {
        stack: [&holder.stack[..], std::slice::from_ref(&holder.thread)].concat(),
        sources: [&holder.sources[..], &[String::new()]].concat(),
        wait_ns: lock.wait_ns / samples.max(1) * holder.samples,
    });
    stacks.collect()
}

fn hang(report: &Report) -> Markup {
    let edge = |blocked: &'_ rocprofsys_proto::Blocked| {
        let lock = report
            .locks
            .iter()
            .find(|lock| lock.pid == blocked.pid && lock.address == blocked.address)?;
        Some(Edge { waiter: blocked.tid, lock, holder: blocked.owner_tid })
    };
    let edges = report.blocked.iter().filter_map(edge).collect_vec();
    let label = |tid| {
        format!(
            "{tid} {}",
            report
                .threads
                .iter()
                .find(|thread| thread.tid == tid)
                .map(|thread| printable(&thread.name))
                .unwrap_or_default()
        )
    };
    html! { @if edges.iter().any(|edge| edge.lock.kind != "join") { h2 { "Who waits for whom, at the end" } (figures::wait_for_graph(&edges, label)) } }
}

fn node_map(report: &Report) -> Markup {
    let placements = report.numa.iter().flat_map(|numa| &numa.placements).collect_vec();
    html! {
        h2 { "The node" }
        div.cards {
            @for node in report.agents.iter().filter_map(|agent| agent.numa_node).sorted().dedup() {
                div.card {
                    strong { "NUMA node " (node) }
                    @for ((kind, name), agents) in report.agents.iter().filter(|agent| agent.numa_node == Some(node)).into_group_map_by(|agent| (&agent.r#type, &agent.name)).into_iter().sorted_by_key(|(key, _)| *key) {
                        div.faint { (kind.to_uppercase()) " " (crate::text::ranges(agents.iter().map(|agent| agent.id))) ": " (name) }
                    }
                    @let here = placements.iter().filter(|placed| placed.cpu_ns.contains_key(&node) || placed.gpu_nodes.contains(&node));
                    @for placed in here.sorted_by_key(|placed| !placed.cpu_ns.get(&node).unwrap_or(&0)).take(THREADS_IN_VIEW) {
                        div {
                            "pid " (placed.pid) ": " (duration(*placed.cpu_ns.get(&node).unwrap_or(&0))) " of CPU"
                            @if let Some(&resident) = placed.resident_bytes.get(&node) { ", " (bytes(resident)) }
                            @if placed.gpu_nodes.contains(&node) { strong { ", its GPU" } }
                        }
                    }
                }
            }
        }
    }
}

fn causal_curves(profile: &CausalProfile) -> Markup {
    let top = profile
        .candidates
        .iter()
        .flat_map(|candidate| &candidate.curve)
        .map(|point| point.high)
        .fold(10.0, f64::max);
    html! {
        @if !profile.candidates.is_empty() {
            h2 { "What a speedup would gain" }
            p.faint { (sentence(&causal::measure(profile))) ". The band shows the bounds." }
            div.cards {
                @for candidate in profile.candidates.iter().take(CURVES_DRAWN) {
                    div.card {
                        code { (printable(&candidate.name)) } " " span.faint { (candidate.kind) }
                        (figures::curve(candidate, (top / 10.0).ceil() * 10.0))
                        div.faint { (sentence(&causal::flattening(candidate))) }
                    }
                }
            }
        }
    }
}
