//! Programs that we did not write.

use std::process::Command;

use rocprofsys_tests::{Daemon, Json, WORKLOADS, Workload, json_of};
use serde_json::json;

#[test]
fn sysbench_takes_its_mutexes_as_often_as_it_was_asked_to() {
    let report = Daemon::start().json("run --domain mutex,thread -- sysbench mutex --threads=4 --mutex-num=1 --mutex-locks=5000 --mutex-loops=10 run");
    assert!(
        report["locks"].column("acquisitions").contains(&&json!(20_000)),
        "{}",
        report["calls"]
    );
    assert_eq!(
        [
            report.count("pthread_create"),
            report.count("pthread_join"),
            report["events"]["lost"].number()
        ],
        [4, 4, 0]
    );
}

#[test]
fn migratepages_makes_its_one_call() {
    let job = Workload::start("hangs healthy");
    let report = Daemon::start().json(&format!("run -- migratepages {} 0 0", job.pid()));
    let call = report["log"].with("function", "numa_migrate_pages");
    assert_eq!(
        [call.argument("pid"), call.argument("to"), call["result"].text()],
        [&job.pid().to_string(), "0", "0"]
    );
}

#[test]
fn python_threads_are_counted() {
    let script =
        "import threading as t\nfor _ in range(7): x = t.Thread(target=int); x.start(); x.join()";
    let report = json_of(Daemon::start().command("--json run -- /usr/bin/python3 -c").arg(script));
    assert_eq!((report.count("pthread_create"), report["threads"].items().len()), (7, 8));
}

#[test]
fn the_hip_domain_traces_debians_runtime() {
    let (said, report) = Daemon::start().trace(&mut Workload::start("hip"), "--domain hip");
    assert_eq!(
        report["calls"].with("function", "hipGetDeviceCount")["results"],
        json!({said["status"].to_string(): 3})
    );
    assert_eq!(report.count("hipRuntimeGetVersion"), 1);
}

#[test]
fn the_mpi_domain_traces_both_ranks_of_an_open_mpi_job() {
    let daemon = Daemon::start();
    // Shared memory between the ranks, and loopback for the launcher.
    let mpirun = "mpirun --allow-run-as-root --oversubscribe -np 2 --mca btl self,vader --mca pml ob1 --mca oob_tcp_if_include lo";
    let mut command: Command =
        daemon.command(&format!("--json run --domain mpi,wait -- {mpirun} {WORKLOADS}/ranks"));
    let report = json_of(&mut command);
    assert_eq!(report["calls"].with("function", "MPI_Allreduce")["results"], json!({"0": 50}));
    let ranks: Vec<_> = report["processes"]
        .column("workload")
        .iter()
        .filter_map(|workload| workload["rank"].as_u64())
        .collect();
    assert_eq!(ranks, [0, 1]);
}
