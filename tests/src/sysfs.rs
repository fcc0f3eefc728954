//! A made-up sysfs for a node with two CPUs and two GPUs, the second of them in two partitions.

use std::fs;
use std::path::Path;

pub fn write(root: &Path, path: &str, content: &str) {
    let path = root.join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

pub const TOPOLOGY: &str = "class/kfd/kfd/topology";

pub fn gpu_node(root: &Path) {
    let node = |id: u32, file: &str, content: &str| {
        write(root, &format!("{TOPOLOGY}/nodes/{id}/{file}"), content)
    };
    for cpu in [0, 1] {
        node(cpu, "properties", "cpu_cores_count 48\nsimd_count 0\n");
        node(cpu, "mem_banks/0/properties", "heap_type 0\nsize_in_bytes 274877906944\n");
    }
    for (id, version, location, nearest) in
        [(2, 90010, 0xc100, 1), (3, 90402, 0x0500, 0), (4, 90402, 0x0501, 0)]
    {
        let ids = format!("location_id {location}\ndomain 0\nunique_id {}\n", u64::MAX - id as u64);
        node(
            id,
            "properties",
            &format!(
                "cpu_cores_count 0\nsimd_count 416\nsimd_per_cu 4\ngfx_target_version {version}\n{ids}"
            ),
        );
        node(id, "gpu_id", &format!("{}\n", 1000 + id));
        node(id, "mem_banks/0/properties", "heap_type 1\nsize_in_bytes 68719476736\n");
        node(id, "io_links/0/properties", &format!("type 2\nnode_to {nearest}\nweight 20\n"));
        node(
            id,
            "p2p_links/0/properties",
            &format!("type 2\nnode_to {}\nweight 52\n", 1 - nearest),
        );
    }
    for (file, content) in [
        ("gpu_busy_percent", "87"),
        ("mem_info_vram_used", "1024"),
        ("hwmon/hwmon3/power1_input", "250000000"),
        ("hwmon/hwmon3/temp2_input", "61000"),
    ] {
        write(root, &format!("bus/pci/devices/0000:c1:00.0/{file}"), content);
    }
}

/// Gives a process a queue on the first GPU, which is by NUMA node 1.
pub fn use_gpu(root: &Path, pid: u32) {
    let files = [
        ("queues/0/gpuid", "1002"),
        ("vram_1002", "4096"),
        ("vram_1003", "0"),
        ("counters_1002/faults", "9"),
        ("stats_1002/evicted_ms", "3"),
    ];
    files.iter().for_each(|(file, content)| {
        write(root, &format!("class/kfd/kfd/proc/{pid}/{file}"), content)
    });
}
