//! Where a job asked for its memory, where that went, and how far it is from the job's GPUs.

use std::collections::{BTreeMap, BTreeSet};

use rocprofsys_common::event::{OUTPUT_WORDS, flag};
use rocprofsys_proto::{self as proto, Finding, Migration, Placement, Policy};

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
                (*calls, *bytes) = (*calls + 1, bytes.saturating_add(call.argument(1)));
            }
            // Without target nodes it only asks where the pages are.
            "move_pages" if call.argument(3) != 0 && done.header.flags & flag::UNREADABLE == 0 => {
                for status in values::ints(done.memory(), call.argument(1))
                    .iter()
                    .filter(|&&status| status < 0)
                {
                    *self
                        .page_failures
                        .entry(format!(
                            "{:?}",
                            nix::errno::Errno::from_raw(status.saturating_neg())
                        ))
                        .or_default() += 1;
                }
                self.unchecked_pages += call.argument(1).saturating_sub(2 * OUTPUT_WORDS as u64);
            }
            _ => {}
        }
    }

    /// The kernel names no nodes, so they come from the call that the mover is in.
    pub fn migrated(&mut self, event: Event, pairing: &Pairing) {
        let header = event.header;
        let by_call = pairing.around(header.pid, header.tid).find_map(|open| {
            let (call, function) = (open.event(), self.index.function(open.event().header.code)?);
            let position = function
                .parameters
                .iter()
                .position(|p| ["nmask", "tomask", "nodes"].contains(&p.name.as_str()))?;
            let nodes = match describe::input(function, call, position) {
                Some(list) if function.name.ends_with("move_pages") => text::ranges(
                    values::ints(list, call.argument(1))
                        .iter()
                        .map(|&node| node as u32)
                        .collect::<BTreeSet<_>>(),
                ),
                _ => describe::argument(self.index, function, call, None, position),
            };
            Some((function.name.clone(), nodes))
        });
        let reason = describe::migration_reason(header.code);
        let (cause, nodes) = by_call
            .filter(|_| ["syscall", "mbind"].contains(&reason))
            .unwrap_or((reason.into(), String::new()));
        let (pages, failed) = self.migrations.entry((header.pid, cause, nodes)).or_default();
        (*pages, *failed) = (*pages + event.word(0), *failed + event.word(1));
    }

    pub fn finish(self, queue_agents: &BTreeSet<(u32, u32)>) -> (proto::Numa, Vec<Finding>) {
        let index = self.index;
        let mut cpu_ns: BTreeMap<u32, BTreeMap<u32, u64>> = BTreeMap::new();
        for thread in &index.threads {
            thread.node_cpu_ns.iter().for_each(|(&node, ns)| {
                *cpu_ns.entry(thread.pid).or_default().entry(node).or_default() += ns
            });
        }
        let place = |process: &proto::Process| {
            let with_queues = queue_agents
                .range((process.pid, 0)..=(process.pid, u32::MAX))
                .map(|&(_, agent)| agent);
            let used = process.gpus.iter().map(|gpu| gpu.agent).chain(with_queues);
            let gpus = used.filter_map(|id| {
                index.origin.agents.iter().find(|agent| agent.id == id && agent.r#type == "gpu")
            });
            let gpu_nodes =
                gpus.filter_map(|gpu| gpu.numa_node).collect::<BTreeSet<_>>().into_iter().collect();
            Placement {
                pid: process.pid,
                cpu_ns: cpu_ns.remove(&process.pid).unwrap_or_default(),
                resident_bytes: process.resident_bytes.clone(),
                gpu_nodes,
            }
        };
        let placements: Vec<_> = index.facts.processes.values().map(place).collect();
        let findings = placements
            .iter()
            .filter_map(|placement| {
                mismatch(placement, &index.facts.processes[&placement.pid].command)
            })
            .collect();
        let numa = proto::Numa {
            policies: self
                .policies
                .into_iter()
                .map(|((pid, mode, nodes), (calls, bytes))| Policy {
                    pid,
                    mode,
                    nodes,
                    calls,
                    bytes,
                })
                .collect(),
            migrations: self
                .migrations
                .into_iter()
                .map(|((pid, cause, to_nodes), (pages, failed_pages))| Migration {
                    pid,
                    cause,
                    to_nodes,
                    pages,
                    failed_pages,
                })
                .collect(),
            placements,
            page_failures: self.page_failures,
            unchecked_pages: self.unchecked_pages,
        };
        (numa, findings)
    }
}

fn mismatch(placement: &Placement, command: &str) -> Option<Finding> {
    let Placement { pid, gpu_nodes, .. } = placement;
    let far = |by_node: &BTreeMap<u32, u64>, what: &str| {
        let (far, total) =
            (by_node.iter().filter(|(node, _)| !gpu_nodes.contains(node)), by_node.values().sum());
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
    let (nodes, program) =
        (text::ranges(gpu_nodes.iter().copied()), command.split(' ').next().unwrap_or_default());
    let text = format!(
        "Process {pid} uses a GPU on NUMA node {nodes}, but {}. To place it by its GPU: `numactl --cpunodebind={nodes} --membind={nodes} {program} ...`.",
        faults.join(" and ")
    );
    (!gpu_nodes.is_empty() && !faults.is_empty())
        .then(|| finding("numa_mismatch", text, vec![*pid]))
}
