//! Nothing is lost silently: totals stay exact, and the report says what it lacks.

use std::process::Stdio;

use rocprofsys_tests::{Daemon, Json, Workload, assert_close, eventually};
use rustix::process::Signal;
use serde_json::Value;

/// Each `pthread_create` takes one of the loader's locks too.
const PAIRS: u64 = 8 * (20_000 + 1);

#[track_caller]
fn assert_exact_despite_loss(report: &Value) {
    let [made, recorded, lost] =
        ["made", "recorded", "lost"].map(|key| report["events"][key].number());
    assert_eq!(
        [report.count("pthread_mutex_lock"), report.count("pthread_mutex_unlock"), made],
        [PAIRS, PAIRS, 2 * PAIRS]
    );
    assert!(lost > 0 && recorded > 0 && recorded + lost == made, "{}", report["events"]);
    assert!(report["not_measured"].mentions(&format!("{lost} of {made} calls were lost")));
}

/// Field case 12, with the daemon itself stalled.
#[test]
fn counts_stay_exact_when_the_ring_overflows() {
    let daemon = Daemon::with_config("[session]\nring = '64 KiB'");
    let mut job = Workload::start("pthreads flood 20000");
    let session = daemon.attach(&job, "--domain mutex");
    daemon.signal(Signal::STOP);
    job.step();
    daemon.signal(Signal::CONT);
    assert_exact_despite_loss(&session.stop());
}

/// Field case 12, with the client stalled.
#[test]
fn a_stalled_watcher_loses_only_its_own_events_and_is_told_how_many() {
    let daemon = Daemon::start();
    let mut job = Workload::start("pthreads flood 20000");
    let session = daemon.attach(&job, "--domain mutex");
    let mut watcher = daemon
        .command(&format!("--json watch {} --domain mutex", session.id))
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let mut opening = [0; 11];
    std::io::Read::read_exact(watcher.stdout.as_mut().unwrap(), &mut opening).unwrap();
    job.step();
    let report = session.stop();
    let watched: Value = serde_json::from_slice(
        &[&opening[..], &watcher.wait_with_output().unwrap().stdout].concat(),
    )
    .unwrap();
    let shown = watched["events"].items().len() as u64;
    let dropped = watched["dropped"].number();
    assert_eq!(
        (report["events"]["recorded"].number(), report["events"]["lost"].number()),
        (2 * PAIRS, 0)
    );
    assert!(dropped > 0 && shown + dropped == 2 * PAIRS, "{shown} shown and {dropped} dropped");
}

#[test]
fn at_the_cap_events_stop_and_totals_go_on() {
    let daemon =
        Daemon::with_config("[limits]\nrecording = '20 KiB'\nrecordings_per_user = '30 KiB'");
    let mut job = Workload::start("pthreads flood 20000");
    let (_, report) = daemon.trace(&mut job, "--domain mutex");
    assert_exact_despite_loss(&report);
    assert!(report["not_measured"].mentions("reached its cap of 20.0 KiB"));
    assert!(daemon.failure(&format!("start --pid {}", job.pid())).contains("rocprofsysctl delete"));
    daemon.json(&format!("delete {}", report["session"]));
    daemon.attach(&job, "");
}

#[test]
fn a_locks_total_stays_exact_when_its_waits_are_lost() {
    let roomy = Daemon::start();
    let cramped = Daemon::with_config("[session]\nring = '16 KiB'");
    let mut job = Workload::start("waits ping_pong 5000");
    let whole = roomy.attach(&job, "--domain wait");
    let lossy = cramped.attach(&job, "--domain wait");
    cramped.signal(Signal::STOP);
    job.step();
    cramped.signal(Signal::CONT);
    let whole = whole.stop();
    let lossy = lossy.stop();
    assert!(
        lossy["events"]["others"]["waits"]["lost"].number() > 1000
            && lossy["not_measured"].mentions("waits were lost")
    );
    let whole = whole["locks"].with("name", "turns");
    let lossy = lossy["locks"].with("name", "turns");
    assert_eq!(lossy["waits"], whole["waits"]);
    assert_close(&lossy["wait_ns"], &whole["wait_ns"], 10);
}

#[test]
fn after_a_crash_the_recording_opens_and_no_probe_is_left() {
    let mut daemon = Daemon::start();
    let mut job = Workload::start("pthreads rounds");
    let id = daemon.attach(&job, "--domain mutex").id;
    job.step();
    std::thread::sleep(std::time::Duration::from_secs(1));
    daemon.end(Signal::KILL);
    job.step();
    let _sweeper = Daemon::start();
    eventually("the sweep", || (daemon.defined_probes() == 0).then_some(()));
    daemon.restart();
    assert_eq!(daemon.json("list")["sessions"][0]["state"], "interrupted");
    let report = daemon.json(&format!("report {id}"));
    assert!(
        report.count("pthread_mutex_lock") == 10
            && report["not_measured"].mentions("the daemon died"),
        "{report}"
    );
}
