//! The life of a session, its filters, and what a user is told when something is wrong.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;

use rocprofsys_tests::{
    Daemon, Json, WORKLOADS, Workload, as_user, ctl, eventually, failure, json_of,
};
use rustix::process::Signal;
use serde_json::{Value, json};

#[test]
fn sessions_run_side_by_side_each_with_its_own_filter() {
    let daemon = Daemon::start();
    let mut job = Workload::start("pthreads rounds");
    let mut bystander = Workload::start("pthreads rounds");
    let sessions = ["mutex", "mutex:unlock", "cond:3"]
        .map(|domain| daemon.attach(&job, &format!("--domain {domain}")));
    job.step();
    bystander.step();
    assert_eq!(daemon.json("status")["running_sessions"], 3);
    let counts = |report: Value| {
        ["pthread_mutex_lock", "pthread_mutex_unlock", "pthread_cond_signal"]
            .map(|name| report.count(name))
    };
    assert_eq!(
        sessions.each_ref().map(|session| counts(session.stop())),
        [[10, 10, 0], [0, 10, 0], [0, 0, 3]]
    );
    eventually("the probes to go", || (daemon.defined_probes() == 0).then_some(()));
}

#[test]
fn set_changes_a_live_session_and_its_probes() {
    let daemon = Daemon::start();
    let mut job = Workload::start("pthreads rounds");
    let session = daemon.attach(&job, "--domain mutex");
    assert_eq!(job.breakpoints_in("pthread_mutex_lock").len(), 1);
    job.step();
    assert_eq!(session.json("set --domain cond:signal")["domains"], json!(["cond", "wait"]));
    eventually("the trap to go", || {
        job.breakpoints_in("pthread_mutex_lock").is_empty().then_some(())
    });
    job.step();
    job.step();
    session.json("set --domain mutex:lock --domain cond");
    job.step();
    session.json("set --domain wait");
    eventually("every trap to go", || {
        job.breakpoints_in("pthread_mutex_lock").is_empty().then_some(())
    });
    let report = session.stop();
    assert_eq!(
        ["pthread_mutex_lock", "pthread_mutex_unlock", "pthread_cond_signal"]
            .map(|name| report.count(name)),
        [20, 10, 9]
    );
    assert!(daemon.failure(&format!("set {} --domain cond", session.id)).contains("has ended"));
}

#[test]
fn watch_narrows_only_its_own_stream() {
    let daemon = Daemon::start();
    let mut job = Workload::start("pthreads rounds");
    let session = daemon.attach(&job, "--domain mutex,cond");
    let mut watcher = daemon
        .command(&format!("--json watch {} --domain cond", session.id))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stream = BufReader::new(watcher.stdout.take().unwrap());
    let mut text = Vec::new();
    stream.read_until(b'[', &mut text).unwrap();
    job.step();
    assert_eq!(session.stop().count("pthread_mutex_lock"), 10);
    stream.read_to_end(&mut text).unwrap();
    let watched: Value = serde_json::from_slice(&text).unwrap();
    assert_eq!(watched["events"].column("function"), [&json!("pthread_cond_signal"); 3]);
    assert!(watched["dropped"] == 0 && watcher.wait().unwrap().success());
}

#[test]
fn a_session_ends_with_its_duration_or_target_and_its_recording_stands_alone() {
    let mut daemon = Daemon::start();
    let mut job = Workload::start("pthreads rounds");
    let timed = daemon.attach(&job, "--duration 300ms");
    let open = daemon.attach(&job, "--domain cond");
    eventually("the duration", || {
        (timed.report()["end_reason"] == "its duration passed").then_some(())
    });
    assert!(daemon.failure(&format!("delete {}", open.id)).contains("still running"));
    job.step();
    job.finish();
    let report = eventually("the exit", || {
        Some(open.report()).filter(|report| report["end_reason"] == "the target exited")
    });
    assert_eq!((open.stop(), report.count("pthread_cond_signal")), (report.clone(), 3));
    let file = open.export("recording");
    let kept = open.id;
    timed.json("delete");
    assert!(daemon.end(Signal::TERM).success() && !daemon.path("socket").exists());
    assert_eq!(json_of(&mut ctl(&format!("--json report {}", file.display()))), report);
    daemon.restart();
    assert_eq!(daemon.json("list")["sessions"].column("session"), [&json!(kept)]);
}

#[test]
fn root_needs_no_daemon_for_a_timed_session() {
    let job = Workload::start("hangs healthy");
    let report = json_of(&mut ctl(&format!("--json start --pid {} --duration 200ms", job.pid())));
    assert_eq!(
        (report["end_reason"].text(), &report["threads"][0]["tid"]),
        ("its duration passed", &json!(job.pid()))
    );
}

/// Field case 14 is the first.
#[test]
fn each_mistake_gets_its_cause_and_its_fix() {
    let daemon = Daemon::start();
    let job = Workload::start("pthreads rounds");
    let start = format!("start --pid {}", job.pid());
    for (line, expected) in [
        ("start --pid 4194000", "no process has the id 4194000"),
        ("start --pid 2", "kernel thread"),
        (&format!("{start} --domain mutx"), "Did you mean mutex?"),
        (&format!("{start} --domain mutex:512"), "operation not found"),
        (&format!("{start} --budget 0%"), "more than 0%"),
        (&format!("{start} --progress nowhere"), "no function \"nowhere\""),
        ("stop 99", "no session 99"),
        ("run -- /nonexistent", "cannot run /nonexistent"),
        (&format!("report {WORKLOADS}/pthreads"), "not a rocprofsys recording"),
    ] {
        let said = daemon.failure(line);
        assert!(said.contains(expected), "{line}: {said}");
    }
    assert_eq!(daemon.json("list")["sessions"], json!([]), "a failed start leaves nothing");
    assert!(failure(&mut ctl("list")).contains("sudo systemctl start rocprofsysd"));
    assert!(
        failure(as_user(&daemon.own_command(), 4242).current_dir(daemon.path("")))
            .contains("run rocprofsysd as root")
    );
    assert!(failure(&mut daemon.own_command()).contains("another rocprofsysd"));
    fs::write(daemon.path("config.toml"), "[limits]\nsesions_per_user = 1").unwrap();
    assert!(failure(&mut daemon.own_command()).contains("sesions_per_user"));
}

#[test]
fn doctor_and_domains_describe_this_host() {
    let daemon = Daemon::start();
    let checks = &daemon.json("doctor")["checks"];
    for name in ["privileges", "uprobes", "scheduler", "cpu samples", "migrations"] {
        assert_eq!(checks.with("name", name)["status"], "ok", "{checks}");
    }
    let domains = &daemon.json("domains")["domains"];
    assert_eq!(domains.with("name", "numa")["operations"].with("opcode", 10)["name"], "numa_free");
    assert_eq!(
        ["wait", "mutex", "mpi"].map(|name| domains.with("name", name)["default"] == true),
        [true, false, false]
    );
}

#[test]
fn an_administrator_adds_a_domain_without_code() {
    let daemon = Daemon::with_config(
        "[[domain]]\nname = 'pid'\nlibraries = ['libc.so*']\nsymbols = ['getpp*']",
    );
    let (_, report) = daemon.trace(&mut Workload::start("waits getppid 77"), "--domain pid");
    assert_eq!((report["calls"][0]["domain"].text(), report.count("getppid")), ("pid", 77));
}

#[test]
fn over_budget_the_costliest_default_probe_goes_but_a_named_one_stays() {
    let daemon = Daemon::start();
    let mut job = Workload::start("pthreads busy_joins 3000");
    let default = daemon.attach(&job, "");
    let named = daemon.attach(&job, "--domain thread");
    job.step();
    let default = default.stop();
    let named = named.stop();
    assert!(
        default["cost"]["actions"].mentions("pthread_tryjoin_np was detached"),
        "{}",
        default["cost"]
    );
    assert!(default["not_measured"].mentions("its count stops there"));
    assert!(named["cost"]["actions"] == json!([]) && named["cost"]["percent"].as_f64() > Some(2.0));
    assert!(named.count("pthread_tryjoin_np") > default.count("pthread_tryjoin_np"));
}
