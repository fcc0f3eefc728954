//! Probes reach the code that is really mapped, in every process, and say when they came late.

use std::fs;
use std::process::Command;

use rocprofsys_proto::target::Kind;
use rocprofsys_proto::tracer_client::TracerClient;
use rocprofsys_proto::{StartRequest, SyncRequest, Target};
use rocprofsys_tests::{Daemon, Json, WORKLOADS, Workload, ctl, eventually};
use serde_json::{Value, json};

/// Field case 10.
#[test]
fn the_mapped_file_is_traced_though_renamed_unlinked_and_in_a_private_mount() {
    let daemon = Daemon::start();
    let mount = daemon.path("private");
    fs::create_dir(&mount).unwrap();
    let script = r#"mount -t tmpfs none "$0" && cp "$1/libstub.so" "$0/bundled.so" && exec "$1/loader" early "$0/bundled.so""#;
    let mut job = Workload::spawn(
        Command::new("unshare").args(["--mount", "sh", "-c", script]).arg(&mount).arg(WORKLOADS),
    );
    let inside = format!("/proc/{}/root{}/bundled.so", job.pid(), mount.display());
    fs::remove_file(&inside).unwrap();
    for path in [inside.into(), mount.join("bundled.so")] {
        fs::copy(format!("{WORKLOADS}/libimpostor.so"), path).unwrap();
    }
    let (_, report) = daemon.trace(&mut job, "");
    assert_eq!(
        report["calls"].with("function", "hsa_init")["results"],
        json!({"HSA_STATUS_SUCCESS": 5})
    );
    assert_eq!(report["coverage"].with("function", "hsa_init")["library"], "bundled.so");
}

/// Field case 11.
#[test]
fn a_library_loaded_later_is_probed_and_its_gap_is_stated() {
    let daemon = Daemon::start();
    let mut job = Workload::start(&format!("loader late {WORKLOADS}/libstub.so"));
    let session = daemon.attach(&job, "");
    assert_eq!(session.report()["coverage"].with("function", "hsa_init")["status"], "absent");
    job.step();
    eventually("the gap", || session.report()["gaps"].mentions("libstub.so").then_some(()));
    job.step();
    let report = session.stop();
    assert_eq!(
        report["calls"].with("function", "hsa_init")["results"],
        json!({"HSA_STATUS_SUCCESS": 5})
    );
    assert!(report["not_measured"].mentions("the probes in libstub.so came late"));
}

/// The daemon may notice a library by itself, before the launcher asks it to look.
#[test]
fn probes_are_late_only_once_a_launcher_has_let_go() {
    let daemon = Daemon::start();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let mut client = runtime.block_on(TracerClient::connect(daemon.address())).unwrap();
    let mut has_gap = |last| {
        let mut job = Workload::start(&format!("loader late {WORKLOADS}/libstub.so"));
        let target = Some(Target { kind: Some(Kind::Pid(job.pid())) });
        let request = StartRequest { target, launched: true, ..StartRequest::default() };
        let session = runtime.block_on(client.start(request)).unwrap().into_inner().session;
        runtime.block_on(client.sync(SyncRequest { session, last })).unwrap();
        job.step();
        eventually("the library's probes", || {
            daemon.json(&format!("report {session}"))["coverage"].mentions("libstub").then_some(())
        });
        daemon.json(&format!("stop {session}"))["gaps"].mentions("came late")
    };
    assert_eq!([has_gap(false), has_gap(true)], [false, true]);
}

#[test]
fn one_file_seen_through_two_overlay_mounts_counts_once() {
    let daemon = Daemon::start();
    let script = r#"cd "$0" && mkdir lower empty a b && cp "$1/libstub.so" lower &&
        for view in a b; do mount -t overlay -o lowerdir=lower:empty none $view || exit; done &&
        LD_PRELOAD="$0/a/libstub.so" exec sh -c 'echo ready; read _; LD_PRELOAD= "$1/loader" early "$0/b/libstub.so"; :' "$0" "$1""#;
    let mut job = Workload::spawn(
        Command::new("unshare")
            .args(["--mount", "sh", "-c", script])
            .arg(daemon.path(""))
            .arg(WORKLOADS),
    );
    let session = daemon.attach(&job, "");
    job.nudge();
    assert_eq!(job.read_line(), "ready");
    std::thread::sleep(std::time::Duration::from_secs(1));
    job.step();
    assert_eq!(session.stop().count("hsa_init"), 5);
}

#[test]
fn children_are_probed_from_their_first_instruction_through_fork_and_exec() {
    let (_, report) = Daemon::start()
        .trace(&mut Workload::start("pthreads children 20"), "--domain mutex:lock --domain cond");
    assert_eq!((report.count("pthread_cond_signal"), report["processes"].items().len()), (200, 21));
    // The loader and exit take a few locks of their own.
    assert!((20_000..20_400).contains(&report.count("pthread_mutex_lock")), "{}", report["calls"]);
}

#[test]
fn children_older_than_the_session_are_traced_too() {
    let script = format!("{WORKLOADS}/pthreads rounds; :");
    let (_, report) = Daemon::start()
        .trace(&mut Workload::spawn(Command::new("sh").args(["-c", &script])), "--domain cond");
    assert_eq!(report.count("pthread_cond_signal"), 3);
}

#[test]
fn tracing_goes_on_when_the_leader_exits_or_another_thread_execs() {
    let daemon = Daemon::start();
    let mut job = Workload::start("pthreads leader_exits");
    let session = daemon.attach(&job, "--domain mutex:lock");
    job.step();
    let before = eventually("new anchors", || {
        Some(session.report()).filter(|report| report["gaps"] != json!([]))
    })
    .count("pthread_mutex_lock");
    job.step();
    assert_eq!(session.stop().count("pthread_mutex_lock") - before, 50);

    let mut job = Workload::start("pthreads thread_execs");
    let session = daemon.attach(&job, "--domain cond");
    job.nudge();
    assert_eq!(job.read_line(), "ready");
    eventually("the new program", || {
        session.report()["processes"].mentions("rounds").then_some(())
    });
    job.step();
    assert_eq!(session.stop().count("pthread_cond_signal"), 3);
}

#[test]
fn run_misses_no_call_and_exits_with_the_programs_status() {
    let run = |line: &str| {
        let output = ctl(&format!("--json run {line}")).output().unwrap();
        (output.status.code(), serde_json::from_slice::<Value>(&output.stdout).unwrap())
    };
    let (code, report) = run(&format!("-- {WORKLOADS}/gpu_job at_once"));
    assert_eq!(
        (code, &report["calls"].with("function", "hsa_init")["results"]),
        (Some(0), &json!({"HSA_STATUS_SUCCESS": 1}))
    );
    assert_eq!(report["gaps"], json!([]));
    let (code, report) = run(&format!("--domain mutex -- {WORKLOADS}/pthreads_static at_once 123"));
    assert_eq!(
        (code, report["locks"].column("acquisitions").contains(&&json!(123))),
        (Some(7), true)
    );
}
