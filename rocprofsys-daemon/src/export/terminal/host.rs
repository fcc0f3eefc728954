//! What a host and its daemon say about themselves.

use std::time::{Duration, SystemTime};

use itertools::Itertools;
use rocprofsys_proto::{Agent, Agents, Checkup, Domains, GpuUse, PcSampling, SessionList, Status};

use super::{Page, optional, row};
use crate::text::{bytes, count, duration, ranges};

fn page() -> Page {
    Page { full: true, ..Page::default() }
}

pub fn sessions(list: &SessionList) -> String {
    let mut page = page();
    let rows = list.sessions.iter().map(|session| {
        let started = humantime::format_rfc3339_seconds(
            SystemTime::UNIX_EPOCH + Duration::from_nanos(session.started_unix_ns),
        );
        row![
            session.session,
            session.state,
            session.uid,
            session.target,
            started,
            bytes(session.bytes),
            session.domains.join(",")
        ]
    });
    page.table(
        "Sessions",
        &[">id", "state", ">uid", "target", "started", ">size", "domains"],
        rows,
    );
    if list.sessions.is_empty() { "No sessions.".into() } else { page.text }
}

pub fn status(status: &Status) -> String {
    let mut page = page();
    let uptime = humantime::format_duration(Duration::from_secs(status.uptime_ns / 1_000_000_000));
    page.line(format!(
        "rocprofsysd {} on {}, pid {}, up {uptime}",
        status.version, status.host, status.pid
    ));
    let running = count(status.running_sessions, "session");
    let stored = bytes(status.stored_bytes);
    let cap = bytes(status.user_cap_bytes);
    page.line(format!(
        "{running} running; {stored} of recordings, with a cap of {cap} for each user"
    ));
    page.text
}

pub fn domains(domains: &Domains) -> String {
    let mut page = page();
    let star = |default| if default { "*" } else { " " };
    page.line(
        "A * marks what is traced by default. Choose with --domain NAME or --domain NAME:OP,OP.",
    );
    for domain in &domains.domains {
        page.heading(&format!(
            "{} {} (id {}): {}",
            star(domain.default),
            domain.name,
            domain.id,
            domain.description
        ));
        domain.operations.iter().for_each(|op| {
            page.line(format!("    {} {:3} {}", star(op.default), op.opcode, op.name))
        });
        if !domain.patterns.is_empty() {
            page.line(format!("          exports that match {}", domain.patterns.join(" or ")));
        }
    }
    page.text
}

pub fn checkup(checkup: &Checkup) -> String {
    let mut page = page();
    let passed = checkup
        .checks
        .iter()
        .filter(|check| check.status == "ok")
        .map(|check| &check.name)
        .collect_vec();
    page.line(format!(
        "{} of {} checks passed: {}",
        passed.len(),
        checkup.checks.len(),
        passed.iter().join(", ")
    ));
    for (heading, status) in [("Failed", "failed"), ("Missing, while the rest works", "degraded")] {
        page.bullets(
            heading,
            checkup
                .checks
                .iter()
                .filter(|check| check.status == status)
                .map(|check| format!("{}: {}", check.name, check.text)),
        );
    }
    page.text
}

pub fn agents(found: &Agents) -> String {
    let mut page = page();
    let number = |value: Option<u32>| optional(value, |value| value.to_string());
    let rows = found.agents.iter().map(|agent| {
        let [address, uuid] =
            [&agent.pci_address, &agent.uuid].map(|text| optional(text.clone(), |text| text));
        row![
            agent.id,
            agent.r#type,
            agent.name,
            number(agent.compute_units),
            optional(agent.memory_bytes, bytes),
            number(agent.numa_node),
            address,
            uuid,
            links(agent)
        ]
    });
    let heading = if found.source == "kfd" {
        "Agents"
    } else {
        "CPU agents, from the NUMA topology: this host has no KFD driver"
    };
    page.table(
        heading,
        &[">id", "type", "name", ">CUs", ">memory", ">NUMA", "PCI", "UUID", "links"],
        rows,
    );
    let partitioned = found.devices.iter().filter(|device| device.agents.len() > 1);
    page.table(
        "Partitioned GPUs",
        &["PCI", "agents"],
        partitioned.map(|device| row![device.pci_address, ranges(device.agents.iter().copied())]),
    );
    load(&mut page, &found.agents);
    gpu_use(&mut page, found.agents.iter().flat_map(|agent| &agent.processes));
    if let Some(sampling) = found.agents.iter().flat_map(|agent| &agent.pc_sampling).next() {
        let PcSampling { method, unit, min_interval, max_interval, .. } = sampling;
        page.heading(&format!(
            "PC sampling on each GPU (a default, not probed): {method}, by {unit}, interval \
             {min_interval} to {max_interval}."
        ));
    }
    page.bullets("Not measured", &found.not_measured);
    page.text
}

fn links(agent: &Agent) -> String {
    let by_kind = agent.links.iter().map(|link| (&link.r#type, link.to)).into_group_map();
    let describe = |(kind, peers): (_, Vec<u32>)| {
        format!("{kind} {}", ranges(peers.into_iter().sorted().dedup()))
    };
    by_kind.into_iter().sorted().map(describe).join("; ")
}

fn load(page: &mut Page, agents: &[Agent]) {
    let measured =
        agents.iter().filter(|agent| agent.busy_percent.or(agent.vram_used_bytes).is_some());
    let rows = measured.map(|agent| {
        row![
            agent.id,
            optional(agent.busy_percent, |busy| format!("{busy}%")),
            optional(agent.vram_used_bytes, bytes),
            optional(agent.power_microwatts, |micros| format!("{} W", micros / 1_000_000)),
            optional(agent.temperature_millicelsius, |millis| format!("{} C", millis / 1000))
        ]
    });
    page.table("Load", &[">id", ">busy", ">VRAM used", ">power", ">temperature"], rows);
}

pub fn gpu_use<'a>(page: &mut Page, uses: impl Iterator<Item = &'a GpuUse>) {
    let rows = uses.map(|used| {
        let [faults, pages_in, pages_out] = [used.page_faults, used.pages_in, used.pages_out]
            .map(|pages| optional(pages, |pages| pages.to_string()));
        row![
            used.pid,
            used.agent,
            used.queues,
            optional(used.vram_bytes, bytes),
            faults,
            pages_in,
            pages_out,
            optional(used.evicted_ns, duration)
        ]
    });
    page.table(
        "GPU use",
        &[">pid", ">agent", ">queues", ">VRAM", ">faults", ">pages in", ">pages out", ">evicted"],
        rows,
    );
}
