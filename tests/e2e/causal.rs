//! Causal profiles: stored recordings give their known answers, and a poor one gives its reason.
//! Accuracy on live programs is a benchmark.

use std::time::Duration;

use rocprofsys_tests::{
    Daemon, Json, WORKLOADS, Workload, ctl, eventually, json_of, output_of, workload,
};
use serde_json::{Value, json};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures");

fn gains(profile: &Value, name: &str, speedups: [u64; 3]) -> [f64; 3] {
    let curve = &profile["candidates"].with("name", name)["curve"];
    speedups.map(|speedup| curve.with("speedup", speedup)["program_speedup"].as_f64().unwrap())
}

/// They are also the fixtures of format version 1, which every later release must open.
#[test]
fn stored_recordings_give_the_true_speedups() {
    for (shape, name, speedups, truth) in [
        ("race", "work_a", [10, 20, 30], [10.0, 20.0, 20.0]),
        ("race", "work_b", [10, 20, 30], [0.0; 3]),
        ("pipeline", "work_b", [10, 30, 60], [10.0, 30.0, 40.0]),
        ("pipeline", "work_a", [10, 30, 60], [0.0; 3]),
        ("spin", "work_a", [10, 30, 60], [10.0, 30.0, 40.0]),
        ("logger", "work_a", [10, 30, 60], [10.0, 30.0, 57.0]),
        ("crowd", "work_b", [10, 30, 60], [3.0, 10.0, 19.0]),
        ("openmp", "work_a", [10, 30, 60], [3.0, 10.0, 21.0]),
        ("spinlock", "work_a", [10, 30, 60], [10.0, 30.0, 49.0]),
        ("spinlock", "work_b", [10, 30, 60], [0.0; 3]),
    ] {
        let predicted = gains(
            &json_of(&mut ctl(&format!("--json causal {FIXTURES}/v1-{shape}.recording"))),
            name,
            speedups,
        );
        assert!(
            predicted.iter().zip(truth).all(|(predicted, truth)| (predicted - truth).abs() <= 5.0),
            "{shape} {name}: {predicted:?}"
        );
    }
    let race = format!("{FIXTURES}/v1-race.recording");
    let report = json_of(&mut ctl(&format!("--json report {race}")));
    let advice = output_of(&mut ctl(&format!("causal {race}")));
    assert!(
        report["state"] == "stopped"
            && report["events"]["made"].number() > 500
            && report["threads"].mentions("race_a")
    );
    assert!(
        advice.contains("limited by `work_b`") && advice.contains("faster gains nothing"),
        "{advice}"
    );
    let coz = output_of(&mut ctl(&format!("export {race} --format coz --output -")));
    assert!(
        coz.contains("experiment\tselected=work_a\tspeedup=0.00\tduration=")
            && coz.contains("throughput-point\tname=progress_point\tdelta=")
    );
}

#[test]
fn a_live_session_gives_curves_and_credits_over_grpc() {
    let daemon = Daemon::start();
    let job = Workload::launch(&mut workload("shapes io 60"));
    let session = daemon.attach(&job, "--causal --progress progress_point");
    std::thread::sleep(Duration::from_secs(1));
    let profile = session.json("causal --credits work_a --speedup 50");
    let speedups: Vec<_> = profile["candidates"].with("name", "work_a")["curve"]
        .column("speedup")
        .into_iter()
        .map(Json::number)
        .collect();
    assert_eq!(speedups, (0..=100).step_by(5).collect::<Vec<_>>());
    let credits: Vec<_> =
        profile["credits"].column("credit_ns").into_iter().map(Json::number).collect();
    assert!(
        profile["total_delay_ns"].number() > 0
            && credits.contains(&profile["total_delay_ns"].number()),
        "{profile}"
    );
}

#[test]
fn the_code_under_a_spin_lock_is_found_however_the_lock_is_linked() {
    let daemon = Daemon::start();
    for program in ["shapes", "shapes_without_stubs", "shapes_static"] {
        let job = Workload::launch(&mut workload(&format!("{program} spinlock 60")));
        let session = daemon.attach(&job, "--causal --progress progress_point");
        let candidates = eventually("samples of both regions", || {
            let candidates = session.json("causal")["candidates"].take();
            let has = |name| candidates.column("name").contains(&&json!(name));
            (has("work_a") && has("work_b")).then_some(candidates)
        });
        let held = candidates.with("name", "[holding a spin lock]");
        assert_eq!(held["leads_to"], "work_a", "{program}: {candidates}");
    }
}

#[test]
fn without_a_progress_point_run_predicts_the_whole_run() {
    let daemon = Daemon::start();
    daemon
        .command(&format!("run --causal -- {WORKLOADS}/pthreads at_once 50000000"))
        .output()
        .unwrap();
    let profile = daemon.json("causal 1");
    assert!(
        profile["measure"] == "end_to_end" && gains(&profile, "main", [0, 50, 100])[1] > 35.0,
        "{profile}"
    );
}

/// Field case 15.
#[test]
fn too_little_progress_gives_its_reason_and_no_figure() {
    let daemon = Daemon::start();
    let job = Workload::launch(&mut workload("shapes barrier 60"));
    let reason = |options: &str, pause_ms| {
        let session = daemon.attach(&job, options);
        std::thread::sleep(Duration::from_millis(pause_ms));
        session.stop();
        let profile = session.json("causal");
        assert_eq!(profile["candidates"], json!([]));
        profile
    };
    assert!(
        reason("--causal --progress race_a", 200)["reason"].mentions("`race_a` was never reached")
    );
    assert!(reason("", 0)["reason"].mentions("--causal"));
    let profile = reason("--causal", 1500);
    assert!(profile["reason"].mentions("no progress point"), "{profile}");

    let mut job = Workload::start("gpu_job every");
    let report = daemon.trace(&mut job, "--causal").1;
    assert!(
        daemon.json(&format!("causal {}", report["session"]))["reason"]
            .mentions("The window was too short: `tick` was reached only 5 times")
    );
}
