//! `inspect` explains a process that hung before we came.

use std::process::Command;

use rocprofsys_tests::{Daemon, Json, SOURCES, Workload, ctl, json_of};
use serde_json::{Value, json};

/// Lets the workload hang, and inspects it or its child once that many threads are blocked.
fn inspect(job: &mut Workload, blocked: usize) -> (Value, Value) {
    let said = job.step();
    let pid = said["child"].as_u64().filter(|&child| child != 0).unwrap_or(job.pid().into());
    Workload::await_blocked(pid, blocked);
    (said, json_of(&mut ctl(&format!("--json inspect --pid {pid}"))))
}

fn sorted(tids: &Value) -> Vec<u64> {
    let mut tids: Vec<_> = tids.items().iter().map(Json::number).collect();
    tids.sort();
    tids
}

/// Field case 2.
#[test]
fn an_old_deadlock_is_found_with_its_locks_stacks_and_victims() {
    let mut job = Workload::start("hangs deadlock");
    let (said, inspection) = inspect(&mut job, 5);
    let [finding] = inspection["findings"].items() else { panic!("{}", inspection["findings"]) };
    assert_eq!(
        (finding["kind"].text(), sorted(&finding["tids"])),
        ("deadlock", sorted(&said["tids"]))
    );
    for words in
        ["`deposit` (hangs.c:", "`audit` (hangs.c:", "`accounts`", "`ledger`", "3 more threads"]
    {
        assert!(finding.mentions(words), "{finding}");
    }
    let waits_on = &inspection["threads"].with("tid", said["tids"][0].clone())["waits_on"];
    assert_eq!(
        (&waits_on["kind"], &waits_on["address"], &waits_on["owner_tid"]),
        (&json!("mutex"), &said["ledger"], &said["tids"][1])
    );
    assert_eq!(inspection["groups"][0]["tids"].items().len(), 3);

    let daemon = Daemon::start();
    let report = daemon.attach(&job, "").stop();
    assert_eq!(report["findings"], inspection["findings"], "a session finds it too");
    let lock = report["locks"].with("name", "ledger");
    assert!(
        lock["waits_in_progress"] == 4
            && lock["wait_ns"].number() > 0
            && lock["holders"].mentions("audit"),
        "{lock}"
    );
}

#[test]
fn a_deadlock_is_followed_into_another_process() {
    let (said, inspection) = inspect(&mut Workload::start("hangs shared"), 1);
    assert_eq!(
        sorted(&inspection["findings"].with("kind", "deadlock")["tids"]),
        sorted(&said["tids"])
    );
}

#[test]
fn a_deadlock_inside_a_pid_namespace_has_the_hosts_thread_ids() {
    let program = format!("{}/hangs", rocprofsys_tests::WORKLOADS);
    let mut job = Workload::spawn(Command::new("unshare").args([
        "--pid",
        "--fork",
        "--kill-child",
        &program,
        "deadlock",
    ]));
    job.step();
    let finding = rocprofsys_tests::eventually("the deadlock", || {
        json_of(&mut ctl(&format!("--json inspect --pid {}", job.pid())))["findings"]
            .get(0)
            .cloned()
    });
    assert!(
        finding["kind"] == "deadlock"
            && finding["tids"].items().iter().all(|tid| tid.number() > 10),
        "{finding}"
    );
}

/// Field case 3.
#[test]
fn a_healthy_program_raises_no_alarm() {
    let daemon = Daemon::start();
    let mut job = Workload::start("hangs healthy");
    let session = daemon.attach(&job, "--domain mutex");
    job.step();
    for _ in 0..10 {
        assert_eq!(daemon.json(&format!("inspect --pid {}", job.pid()))["findings"], json!([]));
    }
    let report = session.stop();
    assert!(
        report["findings"] == json!([]) && report.count("pthread_mutex_lock") > 100,
        "{}",
        report["findings"]
    );
}

/// Field case 4.
#[test]
fn a_lock_left_behind_by_fork_or_exit_is_an_orphan() {
    let (said, inspection) = inspect(&mut Workload::start("hangs forked"), 1);
    assert_eq!(inspection["threads"][0]["waits_on"]["owner_tid"], said["tids"][0]);
    assert!(
        inspection["findings"]
            .with("kind", "orphaned_lock")
            .mentions("was held when this one was forked")
    );

    let (_, inspection) = inspect(&mut Workload::start("hangs exited"), 1);
    let finding = inspection["findings"].with("kind", "orphaned_lock");
    assert!(finding.mentions("`table`") && finding.mentions("has exited"), "{finding}");

    let (_, inspection) = inspect(&mut Workload::start("hangs forked_ownerless"), 1);
    assert!(inspection["findings"].with("kind", "orphaned_lock").mentions("records no owner"));
    assert!(
        inspection["threads"][0]["stack"].mentions("main")
            && inspection["threads"][0]["waits_on"]["owner_tid"].is_null()
    );
}

#[test]
fn a_thread_on_a_spin_lock_is_waiting_and_not_working() {
    let mut job = Workload::start("hangs spins");
    job.step();
    rocprofsys_tests::eventually("the finding", || {
        json_of(&mut ctl(&format!("--json inspect --pid {}", job.pid())))["findings"]
            .mentions("spinning in `spin`")
            .then_some(())
    });
}

#[test]
fn a_python_deadlock_shows_both_lines_and_says_that_no_owner_is_recorded() {
    let script = format!("{SOURCES}/deadlock.py");
    let (_, inspection) =
        inspect(&mut Workload::spawn(Command::new("/usr/bin/python3").arg(&script)), 3);
    let finding = inspection["findings"].with("kind", "deadlock");
    let source = std::fs::read_to_string(script).unwrap();
    for function in ["save", "load"] {
        let line = 1 + source
            .lines()
            .position(|line| line.contains(&format!("{function} is stuck here")))
            .unwrap();
        assert!(finding.mentions(&format!("`{function}` (deadlock.py:{line})")), "{finding}");
    }
    assert!(finding.mentions("record no owner"));
}
