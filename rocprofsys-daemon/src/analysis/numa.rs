//! Where a job asked for its memory, where that went, and how far it is from the job's GPUs.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use nix::errno::Errno;
use rocprofsys_common::event::{OUTPUT_WORDS, flag};
use rocprofsys_proto::{self as proto, Agent, Finding, Migration, Parameter, Placement, Policy};

use super::index::Index;
use super::pairing::Pairing;
use super::{describe, finding};
use crate::catalog::values;
use crate::recording::Event;
use crate::text;

/// A process is misplaced if less than this share of its CPU time or memory is by its GPUs.
const NEAR_PERCENT: f64 = 50.0;

pub struct Numa<'a> {
    index: &'a Index<'a>,
    /// By process, mode and nodes: calls and bytes.
    policies: BTreeMap<(u32, String, String), (u64, u64)>,
    /// By process, cause and nodes: pages moved and failed.
    migrations: BTreeMap<(u32, String, String), (u64, u64)>,
    page_failures: BTreeMap<String, u64>,
    unchecked_pages: u64,
}

impl<'a> Numa<'a> {
    pub fn new(index: &'a Index) -> Self {
        Self {
            index,
            policies: BTreeMap::new(),
            migrations: BTreeMap::new(),
            page_failures: BTreeMap::new(),
            unchecked_pages: 0,
        }
    }

    pub fn returned(&mut self, call: Event, done: Event) {
        let Some(function) = self.index.function(call.header.code) else { return };
        let argument = |position| describe::argument(self.index, function, call, None, position);
        match function.name.as_str() {
            _ if describe::has_failed(function, done.word(1)) => {}
            "mbind" => {
                let nodes = if call.argument(3) == 0 { String::new() } else { argument(3) };
                let (calls, bytes) =
                    self.policies.entry((call.header.pid, argument(2), nodes)).or_default();
                *calls += 1;
                *bytes = bytes.saturating_add(call.argument(1));
            }
            // Without target nodes it only asks where the pages are.
            "move_pages" if call.argument(3) != 0 && done.header.flags & flag::UNREADABLE == 0 => {
                let statuses = values::ints(done.memory(), call.argument(1));
                for status in statuses.iter().filter(|&&status| status < 0) {
                    let error = Errno::from_raw(status.saturating_neg());
                    *self.page_failures.entry(format!("{error:?}")).or_default() += 1;
                }
                self.unchecked_pages += call.argument(1).saturating_sub(2 * OUTPUT_WORDS as u64);
            }
            _ => {}
        }
    }

    /// The kernel names no nodes, so they come from the call that the mover is in.
    pub fn migrated(&mut self, event: Event, pairing: &Pairing) {
        let header = event.header;
        let mut calls = pairing.around(header.pid, header.tid);
        let by_call = calls.find_map(|open| self.mover(open.event()));
        let reason = describe::migration_reason(header.code);
        let (cause, nodes) = by_call
            .filter(|_| ["syscall", "mbind"].contains(&reason))
            .unwrap_or((reason.into(), String::new()));
        let (pages, failed) = self.migrations.entry((header.pid, cause, nodes)).or_default();
        *pages += event.word(0);
        *failed += event.word(1);
    }

    /// The function's name and the nodes that it moves pages to, if it does.
    fn mover(&self, call: Event) -> Option<(String, String)> {
        let function = self.index.function(call.header.code)?;
        let names_nodes =
            |own: &Parameter| ["nmask", "tomask", "nodes"].contains(&own.name.as_str());
        let position = function.parameters.iter().position(names_nodes)?;
        let nodes = match describe::input(function, call, position) {
            Some(list) if function.name.ends_with("move_pages") => {
                let nodes = values::ints(list, call.argument(1)).iter().map(|&node| node as u32);
                text::ranges(BTreeSet::from_iter(nodes))
            }
            _ => describe::argument(self.index, function, call, None, position),
        };
        Some((function.name.clone(), nodes))
    }

    /// `queue_agents` are the agents on which each process made a queue.
    pub fn finish(self, queue_agents: &BTreeSet<(u32, u32)>) -> (proto::Numa, Vec<Finding>) {
        let placements = placements(self.index, queue_agents);
        let placed = placements.iter().zip(self.index.facts.processes.values());
        let findings =
            placed.filter_map(|(own, process)| mismatch(own, &process.command)).collect();
        let policy =
            |((pid, mode, nodes), (calls, bytes))| Policy { pid, mode, nodes, calls, bytes };
        let migration = |((pid, cause, to_nodes), (pages, failed_pages))| Migration {
            pid,
            cause,
            to_nodes,
            pages,
            failed_pages,
        };
        let numa = proto::Numa {
            policies: self.policies.into_iter().map(policy).collect(),
            migrations: self.migrations.into_iter().map(migration).collect(),
            placements,
            page_failures: self.page_failures,
            unchecked_pages: self.unchecked_pages,
        };
        (numa, findings)
    }
}

/// One for each process.
fn placements(index: &Index, queue_agents: &BTreeSet<(u32, u32)>) -> Vec<Placement> {
    let mut cpu_ns: BTreeMap<u32, BTreeMap<u32, u64>> = BTreeMap::new();
    for thread in &index.threads {
        for (&node, ns) in &thread.node_cpu_ns {
            *cpu_ns.entry(thread.pid).or_default().entry(node).or_default() += ns;
        }
    }
    let place = |process: &proto::Process| {
        let is_used = |agent: &&Agent| {
            process.gpus.iter().any(|gpu| gpu.agent == agent.id)
                || queue_agents.contains(&(process.pid, agent.id))
        };
        let gpus = index.origin.agents.iter().filter(|agent| agent.r#type == "gpu").filter(is_used);
        Placement {
            pid: process.pid,
            cpu_ns: cpu_ns.remove(&process.pid).unwrap_or_default(),
            resident_bytes: process.resident_bytes.clone(),
            gpu_nodes: gpus.filter_map(|gpu| gpu.numa_node).sorted().dedup().collect(),
        }
    };
    index.facts.processes.values().map(place).collect()
}

fn mismatch(placement: &Placement, command: &str) -> Option<Finding> {
    let Placement { pid, gpu_nodes, .. } = placement;
    let far = |by_node: &BTreeMap<u32, u64>, what: &str| {
        let far = by_node.iter().filter(|(node, _)| !gpu_nodes.contains(node));
        let total = by_node.values().sum();
        let percent = text::share(far.clone().map(|(_, amount)| amount).sum(), total);
        (percent > 100.0 - NEAR_PERCENT).then(|| {
            format!(
                "{percent:.0}% of its {what} is on node {}",
                text::ranges(far.map(|(&node, _)| node))
            )
        })
    };
    let faults: Vec<_> =
        [far(&placement.cpu_ns, "CPU time"), far(&placement.resident_bytes, "memory")]
            .into_iter()
            .flatten()
            .collect();
    let nodes = text::ranges(gpu_nodes.iter().copied());
    let program = command.split(' ').next().unwrap_or_default();
    let text = format!(
        "Process {pid} uses a GPU on NUMA node {nodes}, but {}. To place it by its GPU: \
         `numactl --cpunodebind={nodes} --membind={nodes} {program} ...`.",
        faults.join(" and ")
    );
    (!gpu_nodes.is_empty() && !faults.is_empty())
        .then(|| finding("numa_mismatch", text, vec![*pid]))
}
