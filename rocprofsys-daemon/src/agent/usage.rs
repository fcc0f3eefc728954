//! What the GPUs are doing, where the driver says.

use std::path::Path;

use rocprofsys_proto::{Agent, GpuUse};

use super::{device_address, number_in, numbered};

pub const KFD_PROCESSES: &str = "class/kfd/kfd/proc";

/// Only a GPU's first partition has the device's files, so all its partitions show the same load.
pub fn add_load(sysfs: &Path, agent: &mut Agent) {
    let Some(address) = &agent.pci_address else { return };
    let device = sysfs.join("bus/pci/devices").join(device_address(address));
    let monitors = numbered(&device.join("hwmon"), "hwmon");
    let sensor = |names: [&str; 2]| {
        monitors
            .iter()
            .find_map(|(_, path)| names.iter().find_map(|name| number_in(&path.join(name))))
    };
    agent.busy_percent = number_in(&device.join("gpu_busy_percent"));
    agent.vram_used_bytes = number_in(&device.join("mem_info_vram_used"));
    agent.power_microwatts = sensor(["power1_average", "power1_input"]);
    agent.temperature_millicelsius = sensor(["temp1_input", "temp2_input"]);
}

/// The GPUs on which a process has queues or memory. It has files for every GPU that it can see.
pub fn gpu_use(sysfs: &Path, pid: u32, agents: &[Agent]) -> Vec<GpuUse> {
    let own = sysfs.join(KFD_PROCESSES).join(pid.to_string());
    let queues = numbered(&own.join("queues"), "");
    let queues: Vec<_> =
        queues.iter().filter_map(|(_, queue)| number_in(&queue.join("gpuid"))).collect();
    let on_gpu = |agent: &Agent| {
        let gpu = agent.gpu_id?;
        let counter = |name: &str| number_in(&own.join(format!("counters_{gpu}/{name}")));
        Some(GpuUse {
            pid,
            agent: agent.id,
            queues: queues.iter().filter(|&&id| id == u64::from(gpu)).count() as u32,
            vram_bytes: number_in(&own.join(format!("vram_{gpu}"))),
            page_faults: counter("faults"),
            pages_in: counter("page_in"),
            pages_out: counter("page_out"),
            evicted_ns: number_in(&own.join(format!("stats_{gpu}/evicted_ms")))
                .map(|ms| ms.saturating_mul(1_000_000)),
        })
    };
    agents
        .iter()
        .filter_map(on_gpu)
        .filter(|used| used.queues > 0 || used.vram_bytes > Some(0))
        .collect()
}
