//! The node's CPUs and GPUs, from sysfs alone: no ROCm install is needed.

mod usage;

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rocprofsys_proto::{Agent, Agents, Device, Link, PcSampling};
pub use usage::gpu_use;

use crate::text::hex;

pub const KFD_TOPOLOGY: &str = "class/kfd/kfd/topology";
const NUMA_NODES: &str = "devices/system/node";
const SYSTEM_HEAP: u64 = 0;
const FRAME_BUFFER_HEAPS: [u64; 2] = [1, 2];

/// This host's agents with their load, and the processes on them that `visible` allows.
pub fn of_host(sysfs: &Path, visible: impl Fn(u32) -> bool) -> Result<Agents> {
    let topology = sysfs.join(KFD_TOPOLOGY);
    let mut found = if topology.exists() { of_topology(&topology)? } else { of_numa_nodes(sysfs) };
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpuinfo
        .lines()
        .find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim()));
    let pids = numbered(&sysfs.join(usage::KFD_PROCESSES), "").into_iter().map(|(pid, _)| pid);
    let uses = pids
        .filter(|&pid| visible(pid))
        .flat_map(|pid| gpu_use(sysfs, pid, &found.agents))
        .collect_vec();
    for agent in &mut found.agents {
        if agent.r#type == "cpu" && agent.name.is_empty() {
            agent.name = model.unwrap_or_default().into();
        }
        usage::add_load(sysfs, agent);
        agent.processes = uses.iter().filter(|used| used.agent == agent.id).copied().collect();
    }
    Ok(found)
}

/// The agents of a KFD topology, live or saved. A partial or old one gives what it has.
pub fn of_topology(directory: &Path) -> Result<Agents> {
    let root = [directory.join("topology"), directory.into()]
        .into_iter()
        .find(|root| root.join("nodes").is_dir());
    let root = root.with_context(|| {
        format!(
            "{} has no nodes directory; give a copy of /sys/{KFD_TOPOLOGY}",
            directory.display()
        )
    })?;
    loop {
        let generation = number_in(&root.join("generation_id"));
        let agents = read_nodes(&root)?;
        if generation == number_in(&root.join("generation_id")) {
            return Ok(agents);
        }
    }
}

fn read_nodes(root: &Path) -> Result<Agents> {
    let mut found = Agents { source: "kfd".into(), ..Agents::default() };
    for (id, node) in numbered(&root.join("nodes"), "") {
        match read_node(id, &node) {
            Ok(agent) => found.agents.push(agent),
            Err(error) => found.not_measured.push(format!("Node {id} cannot be read: {error}.")),
        }
    }
    let cpus = found
        .agents
        .iter()
        .filter(|agent| agent.r#type == "cpu")
        .map(|agent| agent.id)
        .collect_vec();
    let mut devices: BTreeMap<String, Vec<u32>> = BTreeMap::new();
    for agent in &mut found.agents {
        let nearest_cpu = agent
            .links
            .iter()
            .filter(|link| cpus.contains(&link.to))
            .min_by_key(|link| link.weight);
        agent.numa_node =
            if cpus.contains(&agent.id) { Some(agent.id) } else { nearest_cpu.map(|link| link.to) };
        if let Some(address) = &agent.pci_address {
            devices.entry(device_address(address)).or_default().push(agent.id);
        }
    }
    found.devices =
        devices.into_iter().map(|(pci_address, agents)| Device { pci_address, agents }).collect();
    Ok(found)
}

/// Some drivers put a partition's number where the PCI function would be.
fn device_address(agent_address: &str) -> String {
    format!("{}.0", agent_address.split('.').next().unwrap_or_default())
}

fn read_node(id: u32, node: &Path) -> Result<Agent> {
    let own = properties(node)?;
    ensure!(!own.is_empty(), "it has no properties");
    let get = |key: &str| own.get(key).copied().filter(|&value| value != 0);
    let parts = |kind: &str| {
        numbered(&node.join(kind), "").into_iter().filter_map(|(_, part)| properties(&part).ok())
    };
    let memory = |heaps: &[u64]| {
        let banks = parts("mem_banks")
            .filter(|bank| bank.get("heap_type").is_some_and(|heap| heaps.contains(heap)));
        banks.filter_map(|bank| bank.get("size_in_bytes").copied()).reduce(u64::saturating_add)
    };
    let listed = Agent {
        id,
        r#type: "none".into(),
        name: fs::read_to_string(node.join("name")).unwrap_or_default().trim().into(),
        links: parts("io_links").chain(parts("p2p_links")).filter_map(link).collect(),
        ..Agent::default()
    };
    Ok(match (get("cpu_cores_count"), get("simd_count")) {
        (Some(cores), _) => Agent {
            r#type: "cpu".into(),
            compute_units: Some(cores as u32),
            memory_bytes: memory(&[SYSTEM_HEAP]),
            ..listed
        },
        (None, Some(simds)) => Agent {
            r#type: "gpu".into(),
            name: get("gfx_target_version").map_or(listed.name, gfx_name),
            compute_units: get("simd_per_cu").map(|per_unit| (simds / per_unit) as u32),
            memory_bytes: memory(&FRAME_BUFFER_HEAPS),
            pci_address: own
                .get("location_id")
                .map(|&at| pci_address(get("domain").unwrap_or(0), at)),
            uuid: get("unique_id").map(|id| format!("GPU-{id:016x}")),
            hive: get("hive_id").map(hex),
            gpu_id: number_in(&node.join("gpu_id")).map(|id| id as u32),
            pc_sampling: vec![default_pc_sampling()],
            ..listed
        },
        (None, None) => listed,
    })
}

fn link(properties: HashMap<String, u64>) -> Option<Link> {
    let kind = match properties.get("type")? {
        1 => "hypertransport".into(),
        2 => "pcie".into(),
        5 => "qpi".into(),
        11 => "xgmi".into(),
        other => format!("type {other}"),
    };
    let (&to, &weight) = properties.get("node_to").zip(properties.get("weight"))?;
    Some(Link { to: to as u32, r#type: kind, weight: weight as u32 })
}

fn gfx_name(version: u64) -> String {
    format!("gfx{}{}{:x}", version / 10000 % 100, version / 100 % 100, version % 100)
}

fn pci_address(domain: u64, location: u64) -> String {
    format!(
        "{domain:04x}:{:02x}:{:02x}.{}",
        location >> 8 & 0xff,
        location >> 3 & 0x1f,
        location & 7
    )
}

fn default_pc_sampling() -> PcSampling {
    PcSampling {
        method: "host_trap".into(),
        unit: "time".into(),
        min_interval: 1,
        max_interval: 1_000_000_000,
        flags: 0,
        source: "default".into(),
    }
}

fn of_numa_nodes(sysfs: &Path) -> Agents {
    let agent = |(id, node): (u32, PathBuf)| {
        let meminfo = fs::read_to_string(node.join("meminfo")).unwrap_or_default();
        let total_kb = meminfo.split_whitespace().skip_while(|word| *word != "MemTotal:").nth(1);
        Agent {
            id,
            r#type: "cpu".into(),
            compute_units: Some(numbered(&node, "cpu").len() as u32),
            memory_bytes: total_kb.and_then(|kb| kb.parse::<u64>().ok()).map(|kb| kb * 1024),
            numa_node: Some(id),
            ..Agent::default()
        }
    };
    let agents = numbered(&sysfs.join(NUMA_NODES), "node").into_iter().map(agent).collect();
    Agents { source: "numa".into(), agents, ..Agents::default() }
}

/// Each CPU's NUMA node.
pub fn cpu_nodes(sysfs: &Path) -> HashMap<u32, u32> {
    let nodes = numbered(&sysfs.join(NUMA_NODES), "node").into_iter();
    nodes
        .flat_map(|(node, path)| {
            numbered(&path, "cpu").into_iter().map(move |(cpu, _)| (cpu, node))
        })
        .collect()
}

/// The entries of a directory that are a prefix and a number, in order.
fn numbered(directory: &Path, prefix: &str) -> Vec<(u32, PathBuf)> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let number =
        |entry: &fs::DirEntry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok();
    entries.filter_map(|entry| Some((number(&entry)?, entry.path()))).sorted().collect()
}

fn number_in(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

fn properties(directory: &Path) -> Result<HashMap<String, u64>> {
    let text = fs::read_to_string(directory.join("properties"))?;
    let pairs = text
        .trim_start_matches('\u{feff}')
        .lines()
        .filter_map(|line| line.split_whitespace().collect_tuple());
    Ok(pairs
        .filter_map(|(key, value): (&str, &str)| Some((key.into(), value.parse().ok()?)))
        .collect())
}
