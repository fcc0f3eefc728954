//! The daemon under faults, bad files and churn. The variables named here ask for longer runs.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use rocprofsys_tests::{Daemon, Json, WORKLOADS, Workload, eventually, shell};
use rustix::process::Signal;
use rustix::thread::UnshareFlags;
use serde_json::json;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// A seeded sequence of numbers below a bound.
fn random(seed: u64) -> impl FnMut(u64) -> u64 {
    let mut state = seed;
    move |bound| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) % bound
    }
}

/// `ROCPROFSYS_KILLS`.
#[test]
fn a_kill_at_any_moment_leaves_the_recording_readable_and_no_probe() {
    let mut daemon = Daemon::start();
    let mut job = Workload::start("hangs healthy");
    let mut random = random(1);
    job.step();
    for _ in 0..setting("ROCPROFSYS_KILLS", 6) {
        let mut start = daemon.command(&format!("start --pid {} --domain mutex,thread", job.pid()));
        let starting =
            std::thread::spawn(move || start.output().unwrap().status.success().then(Instant::now));
        let longest_ms = [200, 1600][random(2) as usize];
        std::thread::sleep(Duration::from_millis(random(longest_ms)));
        let killed = Instant::now();
        daemon.end(Signal::KILL);
        let lived =
            starting.join().unwrap().map(|started| killed.saturating_duration_since(started));
        assert_eq!(job.breakpoints_in("pthread_mutex_lock"), [0; 0]);
        daemon.restart();
        let sessions = daemon.json("list")["sessions"].items().to_vec();
        assert!(lived.is_none() || sessions.len() == 1);
        for session in &sessions {
            assert_eq!(session["state"], "interrupted");
            let recorded = Duration::from_nanos(
                daemon.json(&format!("report {}", session["session"]))["duration_ns"].number(),
            );
            assert!(
                recorded + Duration::from_secs(1) >= lived.unwrap_or_default(),
                "{recorded:?} of {lived:?}"
            );
            daemon.json(&format!("delete {}", session["session"]));
        }
    }
}

#[test]
fn a_full_disk_costs_events_but_not_totals_and_a_read_only_one_is_refused() {
    // SAFETY: only unsharing the descriptor table is unsound, and this does not.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
    let mut daemon = Daemon::start();
    daemon.end(Signal::TERM);
    let state = daemon.path("state").display().to_string();
    shell(&format!("mount --make-rprivate /; mount -t tmpfs -o size=1100k none {state}"));
    daemon.restart();
    let mut job = Workload::start("pthreads flood 50000");
    let report = daemon.trace(&mut job, "--domain mutex").1;
    assert!(
        report.count("pthread_mutex_lock") == 8 * 50_001
            && report["not_measured"].mentions("No space left on device"),
        "{}",
        report["not_measured"]
    );
    shell(&format!("dd if=/dev/zero of={state}/filler bs=4k 2>/dev/null || :"));
    assert!(
        daemon.failure(&format!("start --pid {}", job.pid())).contains("free or repair that disk")
    );
    daemon.end(Signal::TERM);
    shell(&format!("mount -o remount,ro {state}"));
    assert!(rocprofsys_tests::failure(&mut daemon.own_command()).contains("Read-only file system"));
    shell(&format!("umount {state}"));
}

#[test]
fn a_damaged_library_costs_only_its_own_symbols() {
    let daemon = Daemon::start();
    let original = fs::read(format!("{WORKLOADS}/libstub.so")).unwrap();
    let mut random = random(2);
    let mut complaints = 0;
    for round in 0..setting("ROCPROFSYS_DAMAGED", 24) {
        let path = daemon.path(&format!("damaged{round}.so"));
        fs::write(&path, &original).unwrap();
        let job = Workload::start(&format!("loader early {}", path.display()));
        let mut damaged = original.clone();
        (0..1 << random(10))
            .for_each(|_| damaged[random(original.len() as u64) as usize] = random(256) as u8);
        damaged.truncate(if round % 4 == 0 {
            random(original.len() as u64) as usize
        } else {
            usize::MAX
        });
        fs::write(&path, damaged).unwrap();
        let report = daemon.attach(&job, "--domain thread,hsa_core,hsa_amd_ext,marker").stop();
        assert_eq!(report["coverage"].with("function", "pthread_create")["status"], "full");
        complaints += usize::from(
            report["not_measured"].mentions(&format!("damaged{round}.so could not be read")),
        );
    }
    assert!(complaints > 0);
}

#[test]
fn files_are_read_without_privilege_and_a_reader_that_never_answers_is_replaced() {
    let daemon = Daemon::with_config("[limits]\nfile_time = '2s'");
    let mut job = Workload::start(&format!("loader late {WORKLOADS}/libstub.so"));
    let session = daemon.attach(&job, "");
    let helper = shell(&format!("cat /proc/{}/task/*/children", daemon.pid()))
        .split(' ')
        .next()
        .unwrap()
        .to_owned();
    let status = fs::read_to_string(format!("/proc/{helper}/status")).unwrap();
    assert!(
        status.contains("Uid:\t65534\t65534\t65534")
            && status.contains("CapPrm:\t0000000000000000"),
        "{status}"
    );
    shell(&format!("kill -STOP {helper}"));
    job.step();
    eventually("the complaint", || {
        session.report()["not_measured"].mentions("libstub.so could not be read, so it has no probes or symbols: reading it took too long").then_some(())
    });
    assert_eq!(
        daemon
            .trace(&mut Workload::start("pthreads rounds"), "--domain cond")
            .1
            .count("pthread_cond_signal"),
        3
    );
}

#[test]
fn each_limit_gets_a_quick_refusal_that_names_it() {
    let daemon = Daemon::with_config(
        "[limits]\nsessions_per_user = 1\nattaches_per_minute = 3\nthreads_per_session = 3\nsites_per_session = 6",
    );
    let mut crowd = Workload::start("hangs healthy");
    let job = Workload::start("pthreads rounds");
    crowd.step();
    assert!(
        daemon
            .failure(&format!("start --pid {}", crowd.pid()))
            .contains("limits.threads_per_session")
    );
    let session = daemon.attach(&job, "--domain mutex,rwlock");
    assert!(
        daemon.failure(&format!("start --pid {}", job.pid())).contains("limits.sessions_per_user")
    );
    assert!(session.stop()["not_measured"].mentions("limits.sites_per_session"));
    daemon.json(&format!("inspect --pid {}", job.pid()));
    assert!(
        daemon
            .failure(&format!("inspect --pid {}", job.pid()))
            .contains("limits.attaches_per_minute")
    );
    assert!(
        daemon
            .failure(&format!("start --pid 1 --domain {}", "x".repeat(100_000)))
            .contains("limit is: 65536 bytes")
    );
}

#[test]
fn past_its_share_of_the_time_a_session_stops_attaching_and_says_so() {
    let daemon = Daemon::with_config("[limits]\nattach_time_percent = 0.0001");
    let script = format!("echo ready; read _; for _ in 1 2 3; do {WORKLOADS}/shapes io 0.1; done");
    let mut job = Workload::spawn(Command::new("sh").args(["-c", &script]));
    let session = daemon.attach(&job, "--domain thread");
    job.nudge();
    job.finish();
    let report = session.stop();
    assert!(report["not_measured"].mentions("limits.attach_time_percent"), "{report}");
    assert!(report["gaps"].mentions("before all its libraries were probed"), "{report}");
    assert_eq!(report.count("pthread_create"), 6, "the inherited probes still count");
}

/// Field case 17, beside a flood and many threads. `ROCPROFSYS_SOAK` is the seconds to go on for.
#[test]
fn under_churn_counts_stay_exact_and_the_daemon_levels_off() {
    let seconds = setting("ROCPROFSYS_SOAK", 0);
    let (quiet_sessions, threads, children) =
        if seconds > 0 { (29, 5000, 500) } else { (4, 500, 150) };
    // More processes come and go than a thread table holds, so one that leaked would fill.
    let daemon = Daemon::with_config(&format!(
        "[session]\nring = '1 MiB'\n[limits]\nthreads_per_session = {}",
        threads + 50
    ));
    let mut crowd = Workload::start(&format!("hangs healthy {threads}"));
    let script = format!(
        "echo ready; while read _; do for _ in $(seq {children}); do {WORKLOADS}/pthreads at_once 10; done; echo {{}}; done"
    );
    let mut churn = Workload::spawn(Command::new("sh").args(["-c", &script]));
    let mut quiet = Vec::from_iter((0..quiet_sessions).map(|_| Workload::start("pthreads rounds")));
    let crowded = daemon.attach(&crowd, "");
    let churning = daemon.attach(&churn, "--domain mutex");
    let sessions = Vec::from_iter(quiet.iter().map(|job| daemon.attach(job, "--domain cond")));
    crowd.step();
    let usage = || {
        let rss_kb = shell(&format!("awk '/RssAnon/ {{print $2}}' /proc/{}/status", daemon.pid()))
            .trim()
            .parse::<usize>()
            .unwrap();
        (rss_kb, fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().count())
    };
    let start = Instant::now();
    let mut history = Vec::new();
    while history.len() < 4 || start.elapsed().as_secs() < seconds {
        let mut flood = Workload::start("pthreads flood 20000");
        let flooded = daemon.attach(&flood, "--domain mutex");
        flood.nudge();
        churn.step();
        quiet.iter_mut().for_each(|job| drop(job.step()));
        flood.read_json();
        assert_eq!(flooded.stop().count("pthread_mutex_lock"), 8 * 20_001);
        flooded.json("delete");
        std::thread::sleep(Duration::from_secs(if seconds > 0 { 4 } else { 2 }));
        history.push(usage());
    }
    println!("{} rounds of {children} processes; kB and descriptors: {history:?}", history.len());
    let (early_kb, early_fds) = history[history.len() / 2 - 1];
    let (late_kb, late_fds) = history[history.len() - 1];
    assert!(late_kb <= early_kb * 5 / 4 + 8192 && late_fds <= early_fds + 32, "{history:?}");
    for report in sessions.iter().map(|session| session.stop()) {
        assert_eq!(
            (report.count("pthread_cond_signal"), &report["events"]["lost"]),
            (3 * history.len() as u64, &json!(0))
        );
    }
    assert_eq!(crowded.stop()["threads"].items().len(), threads + 2);
    let report = churning.stop();
    let exact =
        report["locks"].column("acquisitions").into_iter().filter(|taken| **taken == 10).count();
    println!("{exact} of {} processes were counted exactly", children * history.len());
    assert!(!report["not_measured"].mentions("threads_per_session"), "{}", report["not_measured"]);
    assert!(
        exact == children * history.len() || report["gaps"] != json!([]),
        "{exact} processes were counted, and no gap explains the rest"
    );
}
