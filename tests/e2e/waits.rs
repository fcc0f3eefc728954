//! A default session names the lock, its waiters and its holder.

use std::process::Command;

use rocprofsys_tests::{Daemon, Json, SOURCES, Workload, assert_close, workload};
use serde_json::{Value, json};

#[test]
fn wait_times_and_holders_are_right_in_each_language() {
    let daemon = Daemon::start();
    for (program, kind, name) in [
        ("contend_mutex", "mutex", "queue_lock"),
        ("contend_std_mutex", "mutex", "jobs::queue_lock"),
        ("contend_shared_mutex", "rwlock", "jobs::queue_lock"),
        ("contend_rust", "mutex", "contend_rust::QUEUE_LOCK"),
        ("contend_openmp", "mutex", "queue_lock"),
    ] {
        // Otherwise libgomp spins for a while first, which is running and not waiting.
        let mut job = Workload::spawn(workload(program).env("OMP_WAIT_POLICY", "passive"));
        let (said, report) = daemon.trace(&mut job, "");
        let lock = &report["locks"][0];
        assert_eq!(
            (lock["kind"].text(), lock["name"].text(), &lock["address"]),
            (kind, name, &said["address"]),
            "{program}"
        );
        assert_close(&lock["wait_ns"], &said["waited_ns"], 5);
        assert_close(
            &report["threads"].with("tid", job.pid())["time"]["lock_ns"],
            &said["waited_ns"],
            5,
        );
        assert_eq!(
            (&lock["holder_threads"][0]["tid"], &lock["waiter_threads"][0]["tid"]),
            (&said["holder"], &json!(job.pid()))
        );
        assert!(
            lock["waiters"][0]["stack"].mentions("wait_for_lock")
                && lock["holders"][0]["stack"].mentions("hold_lock"),
            "{lock}"
        );
        let finding = report["findings"].with("kind", "contention")["text"].text();
        assert!(
            finding.contains(&format!("`{name}`")) && finding.contains("hold_lock` (contend"),
            "{finding}"
        );
    }
}

#[test]
fn each_kind_of_wait_is_told_apart_even_in_a_stripped_glibc() {
    let daemon = Daemon::start();
    // conda-forge's glibc has no debug file here, whatever the host's may have.
    let libraries =
        format!("{}/glibc-2.39/x86_64-conda-linux-gnu/sysroot/lib64", rocprofsys_tests::TOOLS);
    let plain = workload("waits kinds");
    let mut stripped = Command::new(format!("{libraries}/ld-linux-x86-64.so.2"));
    stripped.args(["--library-path", &libraries]).arg(plain.get_program()).arg("kinds");
    for mut command in [plain, stripped] {
        let mut job = Workload::spawn(&mut command);
        let (_, report) = daemon.trace(&mut job, "");
        let locks = &report["locks"];
        let kinds = ["busy", "changed", "step", "tokens", "bare_word"]
            .map(|name| locks.with("name", name)["kind"].text());
        assert_eq!(kinds, ["mutex", "condition", "barrier", "semaphore", "futex"]);
        assert_eq!(locks[0]["name"], "busy", "idle waits never outrank contention");
        assert_eq!(
            locks[0]["holder_threads"][0]["tid"],
            job.pid(),
            "after a timeout, the owner field names the holder"
        );
        assert!(locks.with("kind", "join")["wait_ns"].number() > 100_000_000);
        for (routine, parts) in [
            ("on_cpu", &["running_ns", "runnable_ns"][..]),
            ("on_pipe", &["io_ns"]),
            ("on_timer", &["sleep_ns"]),
            ("on_semaphore", &["sleep_ns"]),
            ("on_timed_lock", &["lock_ns"]),
        ] {
            let thread = report["threads"].with("start_routine", routine);
            let time = &thread["time"];
            let life = thread["end_ns"].number() - thread["start_ns"].number();
            assert_close(
                &json!(time.as_object().unwrap().values().map(Json::number).sum::<u64>()),
                &json!(life),
                5,
            );
            assert!(
                parts.iter().map(|part| time[part].number()).sum::<u64>() * 2 > life,
                "{thread}"
            );
        }
    }
}

#[test]
fn a_connection_and_a_childs_exit_name_their_wakers() {
    let daemon = Daemon::start();
    let mut job = Workload::start("waits wakers");
    let session = daemon.attach(&job, "--domain sched");
    job.step();
    let report = session.stop();
    let lines = std::fs::read_to_string(session.export("jsonl")).unwrap();
    let events = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let events = Vec::from_iter(events);
    let waker = |kind: &str, tid: &Value| {
        let own = events.iter().filter(|event| event["function"] == kind && event["tid"] == *tid);
        let longest = own.max_by_key(|event| event["duration_ns"].number()).unwrap();
        json!(longest.argument("waker").parse::<u32>().unwrap())
    };
    let parent = &json!(job.pid());
    let child = &report["processes"].with("parent_pid", job.pid())["pid"];
    assert_eq!([&waker("io", child), &waker("sleep", parent)], [parent, child]);
}

#[test]
fn one_long_hold_outranks_many_short_ones() {
    let (_, report) = Daemon::start().trace(&mut Workload::start("waits rare"), "");
    let lock = report["locks"].with("name", "guard");
    assert!(
        lock["holders"][0]["stack"].mentions("hold_long")
            && lock["holders"].mentions("hold_briefly"),
        "{lock}"
    );
    assert_close(&lock["holders"][0]["wait_ns"], &lock["wait_max_ns"], 5);
    assert!(lock["wait_p50_ns"].number() * 20 < lock["wait_max_ns"].number());
}

#[test]
fn a_condition_wait_is_not_part_of_the_hold() {
    let daemon = Daemon::start();
    for (domains, acquisitions) in [("mutex,cond", 8), ("mutex", 4)] {
        let (said, report) =
            daemon.trace(&mut Workload::start("waits holds"), &format!("--domain {domains}"));
        let lock = report["locks"].with("name", "guard");
        assert_eq!(lock["acquisitions"], acquisitions);
        assert_close(&lock["hold_ns"], &said["elapsed_ns"], 10);
    }
}

#[test]
fn the_gil_and_the_python_code_that_holds_it_are_named() {
    let (_, report) = Daemon::start().trace(
        &mut Workload::spawn(Command::new("/usr/bin/python3").arg(format!("{SOURCES}/gil.py"))),
        "",
    );
    assert_eq!(
        (&report["locks"][0]["kind"], &report["locks"][0]["name"]),
        (&json!("gil"), &json!("GIL"))
    );
    let finding: &Value = report["findings"].with("kind", "contention");
    assert!(
        finding.mentions("Python's GIL")
            && finding.mentions("thread `hog`")
            && finding.mentions("gil.py:"),
        "{finding}"
    );
}
