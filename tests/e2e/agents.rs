//! The node's agents, from a KFD topology.

use std::path::Path;
use std::process::Command;

use rocprofsys_tests::{Daemon, Json, Workload, as_user, ctl, failure, json_of, sysfs};
use serde_json::{Value, json};

fn saved(directory: &Path) -> Value {
    json_of(&mut ctl(&format!("--json agents --topology {}", directory.display())))
}

#[test]
fn agents_come_with_their_load_and_only_the_clients_processes() {
    let root = tempfile::tempdir().unwrap();
    let job = Workload::start("hangs healthy");
    sysfs::gpu_node(root.path());
    sysfs::use_gpu(root.path(), job.pid());
    let daemon = Daemon::with_config(&format!("[host]\nsysfs = {:?}", root.path()));
    let found = daemon.json("agents");
    assert_eq!(found["agents"].column("type"), ["cpu", "cpu", "gpu", "gpu", "gpu"]);
    assert_eq!(found["agents"].column("numa_node"), [0, 1, 1, 0, 0]);
    assert_eq!(found["devices"].column("agents"), [&json!([3, 4]), &json!([2])]);
    let gpu = &found["agents"][2];
    for (key, expected) in [
        ("name", json!("gfx90a")),
        ("compute_units", json!(104)),
        ("memory_bytes", json!(64u64 << 30)),
        ("pci_address", json!("0000:c1:00.0")),
        ("uuid", json!("GPU-fffffffffffffffd")),
        ("busy_percent", json!(87)),
        ("power_microwatts", json!(250_000_000)),
        ("temperature_millicelsius", json!(61_000)),
    ] {
        assert_eq!(gpu[key], expected, "{key}");
    }
    assert_eq!(
        (&gpu["pc_sampling"][0]["source"], &found["agents"][0]["pc_sampling"]),
        (&json!("default"), &json!([]))
    );
    let used = json!({"pid": job.pid(), "agent": 2, "queues": 1, "vram_bytes": 4096, "page_faults": 9, "pages_in": null, "pages_out": null, "evicted_ns": 3_000_000});
    assert_eq!(gpu["processes"], json!([used]));
    assert_eq!(daemon.attach(&job, "").stop()["processes"][0]["gpus"], json!([used]));
    assert_eq!(
        json_of(&mut as_user(&daemon.command("--json agents"), 42001))["agents"][2]["processes"],
        json!([])
    );
}

#[test]
fn a_partial_topology_gives_what_it_has_however_it_was_saved() {
    let root = tempfile::tempdir().unwrap();
    sysfs::write(
        root.path(),
        "nodes/0/properties",
        "\u{feff}simd_count 256\r\n\r\nsimd_per_cu 4\r\n",
    );
    sysfs::write(root.path(), "nodes/1/name", "");
    sysfs::write(root.path(), "nodes/3/properties", "cpu_cores_count 0\n");
    let found = saved(root.path());
    assert_eq!(found["agents"].column("type"), ["gpu", "none"]);
    assert!(
        found["agents"][0]["compute_units"] == 64
            && found["agents"][0]["memory_bytes"].is_null()
            && found["not_measured"].mentions("Node 1")
    );
    assert!(failure(&mut ctl("agents --topology /nonexistent")).contains("no nodes directory"));
}

#[test]
fn without_kfd_the_cpu_agents_come_from_the_numa_topology() {
    let root = tempfile::tempdir().unwrap();
    sysfs::write(root.path(), "devices/system/node/node0/meminfo", "Node 0 MemTotal:  1024 kB\n");
    ["cpu0", "cpu1", "cpulist"].iter().for_each(|name| {
        sysfs::write(root.path(), &format!("devices/system/node/node0/{name}"), "")
    });
    let found = Daemon::with_config(&format!("[host]\nsysfs = {:?}", root.path())).json("agents");
    assert_eq!(
        (
            &found["source"],
            &found["agents"][0]["compute_units"],
            &found["agents"][0]["memory_bytes"]
        ),
        (&json!("numa"), &json!(2), &json!(1 << 20))
    );
}

/// Topologies of real machines, from ROCm/k8s-device-plugin. They are not ours to ship.
#[test]
fn public_topologies_give_their_expected_results_if_they_lie_beside_the_checkout() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/kfd");
    if !folder.exists() {
        return eprintln!(
            "{} is absent, so the public topologies were not checked",
            folder.display()
        );
    }
    for (archive, cpus, name, units, memory, by_node) in [
        ("topo-mi210-xgmi-pcie", 2, Some("gfx90a"), 104, Value::Null, vec![4, 4]),
        ("topo-mi300-cpx", 2, Some("gfx942"), 38, Value::Null, vec![32, 31]),
        ("topology-parsing", 1, None, 64, json!(17_163_091_968u64), vec![2]),
    ] {
        let root = tempfile::tempdir().unwrap();
        assert!(
            Command::new("tar")
                .arg("xf")
                .arg(folder.join(format!("{archive}.tar.gz")))
                .current_dir(&root)
                .status()
                .unwrap()
                .success()
        );
        let found = saved(root.path());
        let (cpu_agents, gpus) = found["agents"].items().split_at(cpus);
        assert!(cpu_agents.iter().all(|agent| agent["type"] == "cpu"));
        assert!(gpus.iter().all(|gpu| gpu["type"] == "gpu"
            && name.is_none_or(|name| gpu["name"] == name)
            && gpu["compute_units"] == units
            && gpu["memory_bytes"] == memory));
        let nodes: Vec<_> = (0..).zip(by_node).flat_map(|(node, gpus)| vec![node; gpus]).collect();
        assert_eq!(
            gpus.iter().map(|gpu| gpu["numa_node"].number()).collect::<Vec<_>>(),
            nodes,
            "{archive}"
        );
    }
}
