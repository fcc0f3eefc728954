//! The real HSA runtime on the real KFD driver, with CPU agents only.

use std::collections::BTreeMap;
use std::process::Command;

use rocprofsys_tests::{Daemon, Json, TOOLS, Workload, assert_close, workload};
use serde_json::{Value, json};

/// Debian's ROCr, and conda-forge's newer one.
fn runtimes() -> [String; 2] {
    [String::new(), format!("{TOOLS}/rocr/lib")]
}

/// The dynamic linker's own count of the program's calls, by way of glibc's `sotruss`.
fn independent_counts(libraries: &str) -> BTreeMap<String, u64> {
    let output = Command::new("sotruss")
        .args(["--from", "rocminfo", "--to", "libhsa-runtime64.so.1", "rocminfo"])
        .env("LD_LIBRARY_PATH", libraries)
        .output()
        .unwrap();
    let mut counts = BTreeMap::new();
    for line in String::from_utf8_lossy(&output.stderr).lines() {
        if let Some((name, _)) = line.split_once("hsa_").and_then(|(_, call)| call.split_once('('))
        {
            *counts.entry(format!("hsa_{name}")).or_default() += 1;
        }
    }
    counts
}

#[test]
fn rocminfo_is_traced_with_the_agents_that_it_prints() {
    let daemon = Daemon::start();
    for libraries in runtimes() {
        let output = daemon
            .command("--json run --domain hsa_core,hsa_amd_ext -- rocminfo")
            .env("LD_LIBRARY_PATH", &libraries)
            .output()
            .unwrap();
        let (report, printed): (Value, _) = (
            serde_json::from_slice(&output.stdout).unwrap(),
            String::from_utf8_lossy(&output.stderr),
        );
        let field = |name: &str| {
            Vec::from_iter(
                printed.lines().filter_map(|line| Some(line.strip_prefix(name)?.trim().to_owned())),
            )
        };
        let ours = |key: &str| {
            Vec::from_iter(
                report["agents"]
                    .column(key)
                    .iter()
                    .map(|value| value.to_string().replace('"', "").to_uppercase()),
            )
        };
        assert_eq!(
            [ours("id"), ours("type"), ours("compute_units")],
            ["  Node:", "  Device Type:", "  Compute Unit:"].map(field),
            "{printed}"
        );
        assert_eq!(ours("id"), ["0", "1"]);
        assert_eq!(
            report["log"].with("function", "hsa_agent_get_info").argument("agent"),
            "agent 0 (cpu)"
        );

        let counts = report["calls"]
            .items()
            .iter()
            .map(|call| (call["function"].text().to_owned(), call["count"].number()));
        assert_eq!(counts.collect::<BTreeMap<_, _>>(), independent_counts(&libraries));
        assert_eq!(
            report["calls"].with("function", "hsa_init")["results"],
            json!({"HSA_STATUS_SUCCESS": 1})
        );
    }
}

#[test]
fn waits_and_allocations_have_the_right_durations_and_sizes() {
    let daemon = Daemon::start();
    for libraries in runtimes() {
        let (said, report) = daemon.trace(
            &mut Workload::spawn(workload("hsa_real").env("LD_LIBRARY_PATH", &libraries)),
            "--domain hsa_core,hsa_amd_ext,wait",
        );
        let wait = report["hsa"]["waits"].with("signal", said["signal"].clone());
        let pool = &report["hsa"]["pools"][0];
        assert_close(&wait["total_ns"], &said["waited_ns"], 5);
        assert!(
            wait["call_site"].mentions("timed_wait (hsa_real.c:")
                && wait["spinning_ns"].number() > 300_000_000,
            "{wait}"
        );
        assert_eq!(
            ["allocations", "allocated_bytes", "outstanding_bytes"].map(|key| pool[key].number()),
            [3, 6 << 20, 4 << 20]
        );
        assert_eq!(
            report["log"].with("function", "hsa_signal_create").argument("signal"),
            said["signal"]
        );
        assert_eq!(
            report["log"].with("function", "hsa_agent_get_info").argument("agent"),
            format!("agent {} (cpu)", said["node"])
        );
    }
}
