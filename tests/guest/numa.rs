//! Pages that really move, and processes far from their GPU.

use std::process::Command;

use rocprofsys_tests::{Daemon, Json, WORKLOADS, Workload, sysfs};
use serde_json::json;

fn placed(node: u32, mode: &str) -> Workload {
    let cpus = format!("--cpunodebind={node}");
    let program = format!("{WORKLOADS}/numa");
    Workload::spawn(Command::new("numactl").args([&cpus, &program, mode]))
}

#[test]
fn moved_pages_match_the_kernels_own_counter() {
    let (said, report) = Daemon::start().trace(&mut placed(0, "moves"), "");
    for (cause, nodes, at_least) in
        [("move_pages", "1", 297), ("mbind", "1", 200), ("migrate_pages", "0", 497)]
    {
        let moved = report["numa"]["migrations"].with("cause", cause);
        assert_eq!((&moved["pages"], moved["to_nodes"].text()), (&said[cause], nodes), "{cause}");
        assert!(moved["pages"].number() >= at_least);
    }
    assert_eq!(report["numa"]["page_failures"], json!({"EFAULT": 3}));
}

#[test]
fn a_misplaced_process_gets_its_finding_and_a_well_placed_one_gets_none() {
    let root = tempfile::tempdir().unwrap();
    sysfs::gpu_node(root.path());
    std::os::unix::fs::symlink("/sys/devices", root.path().join("devices")).unwrap();
    let daemon = Daemon::with_config(&format!("[host]\nsysfs = {:?}", root.path()));
    let [far, near] = [0, 1].map(|node| {
        let mut job = placed(node, "occupy");
        sysfs::use_gpu(root.path(), job.pid());
        daemon.trace(&mut job, "").1
    });
    let finding = far["findings"].with("kind", "numa_mismatch");
    for words in [
        "100% of its CPU time is on node 0",
        "of its memory is on node 0",
        "numactl --cpunodebind=1 --membind=1",
    ] {
        assert!(finding.mentions(words), "{finding}");
    }
    assert_eq!(near["findings"], json!([]));
    assert!(near["numa"]["placements"][0]["resident_bytes"]["1"].number() >= 32 << 20);
}
