//! A snapshot of threads, with those that are alike shown once.

use std::collections::HashMap;

use itertools::Itertools;
use rocprofsys_proto::{Inspection, ThreadState};

use super::report::workload;
use super::{Page, row};
use crate::analysis::locks::title;
use crate::analysis::primitive::describe_frame;
use crate::text::{count, shortened, some_of};

const FRAMES: usize = 24;

pub fn inspection(inspection: &Inspection) -> String {
    let mut page = Page { full: true, ..Page::default() };
    page.line(format!(
        "{} in {} on {}",
        count(inspection.threads.len(), "thread"),
        count(inspection.processes.len(), "process"),
        inspection.host
    ));
    page.findings(
        &inspection.findings,
        "None: no deadlock, orphaned lock or spinning wait was seen.",
    );
    let processes = inspection.processes.iter().map(|process| {
        row![process.pid, shortened(&process.command, 70), workload(process.workload.as_ref())]
    });
    page.table("Processes", &[">pid", "command", ""], processes);
    let by_tid: HashMap<_, _> =
        inspection.threads.iter().map(|thread| (thread.tid, thread)).collect();
    for group in &inspection.groups {
        let threads = group.tids.iter().filter_map(|tid| by_tid.get(tid).copied()).collect_vec();
        let Some(first) = threads.first() else { continue };
        let names =
            some_of(threads.iter().map(|thread| format!("{} ({})", thread.tid, thread.name)), 4);
        page.heading(&format!("{}: {names}", count(threads.len(), "thread")));
        page.line(format!(
            "  {}",
            some_of(threads.iter().map(|thread| activity(thread)).unique(), 3)
        ));
        stacks(&mut page, first);
    }
    page.bullets("Not measured", &inspection.not_measured);
    page.text
}

pub fn activity(thread: &ThreadState) -> String {
    let Some(wait) = &thread.waits_on else { return thread.state.clone() };
    let object = match wait.kind.as_str() {
        "hsa_signal" => "an HSA signal".into(),
        "spin" => "a spin lock".into(),
        "poll" => "others, by polling".into(),
        kind if wait.name.is_empty() || kind == "gil" => title(kind, "", &wait.address),
        kind => format!("{kind} {}", title(kind, &wait.name, &wait.address)),
    };
    let owner = wait.owner_tid.map(|tid| {
        if wait.kind == "join" { format!(" ({tid})") } else { format!(", held by {tid}") }
    });
    format!("{}, waiting for {object}{}", thread.state, owner.unwrap_or_default())
}

pub fn stacks(page: &mut Page, thread: &ThreadState) {
    stack(page, "python", &thread.python_stack, &thread.python_sources);
    stack(
        page,
        if thread.python_stack.is_empty() { "" } else { "native" },
        &thread.stack,
        &thread.sources,
    );
}

fn stack(page: &mut Page, label: &str, stack: &[String], sources: &[String]) {
    for (index, (function, source)) in stack.iter().zip(sources).take(FRAMES).enumerate() {
        let label = if label.is_empty() {
            String::new()
        } else {
            format!("{:8}", if index == 0 { label } else { "" })
        };
        page.line(format!("    {label}{}", describe_frame(function, source).replace('`', "")));
    }
    if stack.len() > FRAMES {
        page.line(format!("    and {} more frames", stack.len() - FRAMES));
    }
}
