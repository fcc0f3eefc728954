//! The report as one page, with no scripts and nothing to fetch. Templates escape every string.

mod figures;

use std::cmp::Reverse;

use figures::Edge;
use itertools::Itertools;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use rocprofsys_proto::{Blocked, CausalProfile, Lock, Placement, Report, StackShare, Thread};

use super::profile::under_lock;
use super::terminal::{self, Table, causal};
use crate::analysis::locks::label;
use crate::analysis::primitive::Primitive;
use crate::analysis::threads::{PART_NAMES, parts};
use crate::text::{bytes, count, duration, printable, ranges, share};

const THREADS_IN_VIEW: usize = 16;
const LOCKS_DRAWN: usize = 20;
const LOCKS_OPEN: usize = 2;
const CURVES_DRAWN: usize = 12;
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

pub fn page(report: &Report, curves: &CausalProfile) -> String {
    let title = format!("{} on {}", report.target, report.host);
    let command = report.processes.first().map_or("", |process| &process.command);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                title { "rocprofsys: " (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1 { (title) }
                p.faint {
                    "Session " (report.session) ", " (duration(report.duration_ns)) ", "
                    (count(report.threads.len(), "thread")) ". " (printable(command))
                }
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
    html! {
        @for (index, part) in printable(text).split('`').enumerate() {
            @if index % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

fn table(Table { heading, columns, rows }: &Table) -> Markup {
    html! {
        @if !rows.is_empty() {
            h2 { (heading) }
            div.scroll { table {
                tr {
                    @for column in *columns {
                        th.number[column.starts_with('>')] { (column.trim_start_matches('>')) }
                    }
                }
                @for row in rows {
                    tr {
                        @for (cell, column) in row.iter().zip(*columns) {
                            td.number[column.starts_with('>')] { (printable(cell)) }
                        }
                    }
                }
            } }
        }
    }
}

fn threads(report: &Report) -> Markup {
    let threads = terminal::busiest(&report.threads);
    let (first, rest) = threads.split_at(threads.len().min(THREADS_IN_VIEW));
    html! {
        h2 { "Threads" }
        p.faint { @for name in PART_NAMES { span class={ "key " (name) } {} (name) } }
        (thread_table(first, report.duration_ns))
        @if !rest.is_empty() {
            details {
                summary { (count(rest.len(), "more thread")) }
                (thread_table(rest, report.duration_ns))
            }
        }
    }
}

fn thread_table(threads: &[&Thread], session_ns: u64) -> Markup {
    html! {
        div.scroll { table {
            tr {
                th.number { "tid" } th { "name" } th.number { "CPU" }
                th width="65%" { "time, as a share of the session" }
            }
            @for thread in threads {
                @let times = PART_NAMES.iter().zip(thread.time.iter().flat_map(parts));
                tr {
                    td.number { (thread.tid) }
                    td { (printable(&thread.name)) }
                    td.number { (duration(thread.cpu_ns)) }
                    td { div.split {
                        @for (name, ns) in times.filter(|(_, ns)| *ns > 0) {
                            div class=(name) title={ (name) ": " (duration(ns)) }
                                style=(figures::width(share(ns, session_ns))) {}
                        }
                    } }
                }
            }
        } }
    }
}

fn locks(report: &Report) -> Markup {
    let waited_for = report.locks.iter().filter(|lock| lock.waits > 0).collect_vec();
    html! {
        @if !waited_for.is_empty() { h2 { "Locks and waits" } }
        @for (position, lock) in waited_for.iter().take(LOCKS_DRAWN).enumerate() {
            @let is_lock = Primitive::names_a_lock(&lock.kind);
            details open[is_lock && position < LOCKS_OPEN] {
                summary {
                    code { (printable(&label(lock))) } ": " (duration(lock.wait_ns))
                    " in " (count(lock.waits, "wait"))
                    @if !is_lock { span.faint { " (idle)" } }
                }
                h3 { "Who waited" }
                (figures::flame_graph(&under_lock(lock, &lock.waiters)))
                h3 { @if is_lock { "Who held it" } @else { "Who ended the wait" } }
                (figures::flame_graph(&holders(lock)))
            }
        }
        @if waited_for.len() > LOCKS_DRAWN {
            p.faint { (waited_for.len() - LOCKS_DRAWN) " more are in the JSON report." }
        }
    }
}

/// Python's stacks where there are any, under their threads' names.
fn holders(lock: &Lock) -> Vec<StackShare> {
    let samples: u64 = lock.python_holders.iter().map(|holder| holder.samples).sum();
    if samples == 0 {
        return under_lock(lock, &lock.holders);
    }
    let stacks = lock.python_holders.iter().map(|holder| StackShare {
        stack: [&holder.stack[..], std::slice::from_ref(&holder.thread)].concat(),
        sources: [&holder.sources[..], &[String::new()]].concat(),
        wait_ns: lock.wait_ns / samples * holder.samples,
    });
    stacks.collect()
}

fn hang(report: &Report) -> Markup {
    let edge = |blocked: &'_ Blocked| {
        let is_it = |lock: &&Lock| lock.pid == blocked.pid && lock.address == blocked.address;
        let lock = report.locks.iter().find(is_it)?;
        Some(Edge { waiter: blocked.tid, lock, holder: blocked.owner_tid })
    };
    let edges = report.blocked.iter().filter_map(edge).collect_vec();
    let label = |tid| {
        let thread = report.threads.iter().find(|thread| thread.tid == tid);
        format!("{tid} {}", printable(thread.map_or("", |thread| &thread.name)))
    };
    html! {
        @if edges.iter().any(|edge| edge.lock.kind != "join") {
            h2 { "Who waits for whom, at the end" }
            (figures::wait_for_graph(&edges, label))
        }
    }
}

fn node_map(report: &Report) -> Markup {
    let nodes = report.agents.iter().filter_map(|agent| agent.numa_node).sorted().dedup();
    html! {
        h2 { "The node" }
        div.cards { @for node in nodes { (node_card(report, node)) } }
    }
}

fn node_card(report: &Report, node: u32) -> Markup {
    let agents = report.agents.iter().filter(|agent| agent.numa_node == Some(node));
    let alike = agents.map(|agent| ((&agent.r#type, &agent.name), agent.id)).into_group_map();
    let cpu_ns = |placed: &Placement| placed.cpu_ns.get(&node).copied();
    let placements = report.numa.iter().flat_map(|numa| &numa.placements);
    let here = placements.filter(|own| cpu_ns(own).is_some() || own.gpu_nodes.contains(&node));
    let busiest = here.sorted_by_key(|placed| Reverse(cpu_ns(placed))).take(THREADS_IN_VIEW);
    html! {
        div.card {
            strong { "NUMA node " (node) }
            @for ((kind, name), ids) in alike.into_iter().sorted() {
                div.faint { (kind.to_uppercase()) " " (ranges(ids)) ": " (name) }
            }
            @for placed in busiest {
                div {
                    "pid " (placed.pid) ": " (duration(cpu_ns(placed).unwrap_or(0))) " of CPU"
                    @if let Some(&held) = placed.resident_bytes.get(&node) { ", " (bytes(held)) }
                    @if placed.gpu_nodes.contains(&node) { strong { ", its GPU" } }
                }
            }
        }
    }
}

fn causal_curves(profile: &CausalProfile) -> Markup {
    let points = profile.candidates.iter().flat_map(|candidate| &candidate.curve);
    let top = points.map(|point| point.high).fold(10.0, f64::max);
    html! {
        @if !profile.candidates.is_empty() {
            h2 { "What a speedup would gain" }
            p.faint { (sentence(&causal::measure(profile))) ". The band shows the bounds." }
            div.cards {
                @for candidate in causal::distinct(profile).take(CURVES_DRAWN) {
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
