//! The target's behaviour never changes.

use std::time::Instant;

use rocprofsys_tests::{Daemon, Json, Workload};
use rustix::process::Signal;
use serde_json::json;

const SELECTIONS: [&str; 4] =
    ["", "--domain mutex,cond,thread,numa,hsa_core", "--causal", "--domain wait"];

/// Field cases 1, 6, 7 and 8. `ROCPROFSYS_CYCLES` asks for a longer run.
#[test]
fn targets_that_fork_throw_cancel_switch_fibers_and_use_seccomp_survive_many_sessions() {
    let cycles = std::env::var("ROCPROFSYS_CYCLES").map_or(100, |cycles| cycles.parse().unwrap());
    let mut daemon = Daemon::with_config("[limits]\nattaches_per_minute = 100000");
    let mut jobs = ["fragile plain", "fragile seccomp"].map(Workload::start);
    for cycle in 0..cycles {
        let job = &mut jobs[cycle % 2];
        let selection = SELECTIONS[cycle / 2 % SELECTIONS.len()];
        let id = daemon.attach(job, selection).id;
        assert_eq!(job.step(), json!({"faults": 0, "interruptions": 0}), "in cycle {cycle}");
        if cycle == cycles / 2 {
            daemon.end(Signal::KILL);
            daemon.restart();
        }
        let report = daemon.json(&format!("stop {id}"));
        assert!(
            cycle == cycles / 2
                || selection == "--domain wait"
                || report.count("pthread_create") + report.count("hsa_iterate_agents") > 0,
            "cycle {cycle} saw nothing: {report}"
        );
        daemon.json(&format!("delete {id}"));
    }
    for job in &mut jobs {
        assert_eq!(job.step(), json!({"faults": 0, "interruptions": 0}));
        assert!(job.finish().success());
    }
}

#[test]
fn a_library_rebuilt_in_place_does_not_get_the_old_ones_probes() {
    let daemon = Daemon::start();
    let script = r#"cp "$1/libstub.so" "$0"; export LD_PRELOAD="$0"
        exec sh -c 'echo ready; read _; exec env -u LD_PRELOAD sh -c "cp $1/libimpostor.so $0; $1/loader early $0; :"' "$0" "$1""#;
    let mut job = Workload::spawn(
        std::process::Command::new("sh")
            .args(["-c", script])
            .arg(daemon.path("library.so"))
            .arg(rocprofsys_tests::WORKLOADS),
    );
    let session = daemon.attach(&job, "--domain hsa_core,hsa_amd_ext,marker");
    let start = Instant::now();
    job.nudge();
    assert_eq!(job.read_line(), "ready");
    assert!(start.elapsed().as_secs() < 40, "the copy waited for the kernel to break our lease");
    rocprofsys_tests::eventually("the new probes", || {
        let report = session.report();
        let has_exits = report["coverage"].with("function", "hsa_init")["status"] == "full";
        (has_exits && report["gaps"].mentions("library.so")).then_some(())
    });
    assert_eq!(job.step()["status"], 0x1000);
    assert_eq!(
        session.stop()["calls"].with("function", "hsa_init")["results"],
        json!({"HSA_STATUS_ERROR": 5})
    );
}

/// Field case 8.
#[test]
fn what_is_given_up_for_a_seccomp_filter_is_named() {
    let (_, report) =
        Daemon::start().trace(&mut Workload::start("fragile seccomp"), "--domain numa");
    assert!(
        report.count("migrate_pages") > 0
            && report["calls"].with("function", "migrate_pages")["returned"] == 0
    );
    assert!(
        report["not_measured"].mentions("No results or durations for migrate_pages")
            && report["not_measured"].mentions("seccomp")
    );
}
