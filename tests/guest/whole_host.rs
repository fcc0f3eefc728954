//! Targets and settings that reach processes which the test did not start.

use rocprofsys_tests::{Daemon, Json, Workload, as_user, eventually, json_of, shell, workload};

#[test]
fn the_whole_host_has_waits_for_all_and_uprobes_only_on_gpu_jobs() {
    let daemon = Daemon::start();
    let mut plain = Workload::start("contend_mutex");
    let mut gpu = Workload::start("gpu_job every");
    let session = daemon.session("--all");
    (plain.step(), gpu.step());
    let report = session.stop();
    assert_eq!([report.count("hsa_queue_create"), report.count("pthread_create")], [1, 0]);
    assert!(
        report["locks"].with("name", "queue_lock")["holders"].mentions("hold_lock")
            && report["processes"].column("pid").contains(&&1.into())
    );
}

#[test]
fn to_a_user_the_whole_host_is_their_own_processes() {
    let daemon = Daemon::start();
    let _roots = Workload::start("hangs healthy");
    let own = Workload::spawn(&mut as_user(&workload("hangs healthy"), 42001));
    for target in ["--all", "--uid 42001"] {
        let found =
            json_of(&mut as_user(&daemon.command(&format!("--json inspect {target}")), 42001));
        let others = found["processes"]
            .items()
            .iter()
            .filter(|process| !process["command"].mentions("rocprofsysctl"));
        assert_eq!(Vec::from_iter(others.map(|process| &process["pid"])), [own.pid()]);
    }
}

#[test]
fn the_monitor_watches_the_whole_host_and_a_clock_step_changes_no_duration() {
    let daemon = Daemon::with_config("[monitor]\nmetrics = '127.0.0.1:9390'");
    let mut job = Workload::start("contend_mutex");
    eventually("the host's threads", || {
        shell("curl -s http://127.0.0.1:9390/metrics")
            .contains("rocprofsys_job_threads{job_id=\"none\"")
            .then_some(())
    });
    let session = daemon.attach(&job, "");
    shell("date --set '+2 hours'");
    let said = job.step();
    let report = session.stop();
    rocprofsys_tests::assert_close(&report["locks"][0]["wait_ns"], &said["waited_ns"], 5);
    assert!(
        report["end_reason"] == "it was stopped"
            && report["duration_ns"].number() < 600_000_000_000
    );
}

#[test]
fn after_thread_ids_wrap_the_probes_do_not_go_with_a_brief_thread() {
    let daemon = Daemon::start();
    shell("echo 20000 > /proc/sys/kernel/ns_last_pid");
    let mut job = Workload::start("waits brief_thread");
    shell("echo 10000 > /proc/sys/kernel/ns_last_pid");
    job.step();
    let report = daemon.trace(&mut job, "--domain mutex").1;
    assert!(report["threads"].column("tid").iter().any(|tid| tid.number() < job.pid().into()));
    assert!(report["gaps"].items().is_empty(), "{}", report["gaps"]);
    assert_eq!(report["locks"].with("name", "guard")["acquisitions"], 50);
}
