//! Predicted speedups against those from really making the code faster.

use std::process::Command;
use std::time::Duration;

use rocprofsys_tests::{Daemon, Json, SOURCES, Workload, output_of, shell, workload};

use crate::measure::{goal, median, milliseconds};

const SHAPES: [&str; 13] = [
    "race",
    "barrier",
    "pipeline",
    "lock",
    "io",
    "crowd",
    "pool",
    "processes",
    "spin",
    "phases",
    "readers",
    "relay",
    "prefetch",
];
const SPEEDUPS: [u64; 3] = [10, 30, 60];

fn rate(said: &str) -> f64 {
    said.lines().find_map(|line| line.strip_suffix(" visits/s")).unwrap().parse().unwrap()
}

fn run(line: &str) -> f64 {
    rate(&output_of(&mut workload(&format!("shapes {line}"))))
}

/// The shape's rate while traced, its profile, and the milliseconds that the profile took.
fn record(daemon: &Daemon, command: &mut Command, seconds: u64) -> (f64, serde_json::Value, f64) {
    let mut job = Workload::launch(command.arg(format!("{seconds}.2")));
    std::thread::sleep(Duration::from_millis(20));
    let session =
        daemon.attach(&job, &format!("--causal --progress progress_point --duration {seconds}s"));
    let rate = rate(&job.read_line());
    let mut profile = Default::default();
    session.stop();
    let elapsed = milliseconds(|| profile = session.json("causal"));
    (rate, profile, elapsed)
}

/// Coz's rate for a shape, and the gain that it finds at each speedup for each region's line.
fn coz(daemon: &Daemon, shape: &str) -> (f64, Vec<Option<f64>>) {
    let program = daemon.path("shapes").display().to_string();
    let output = daemon.path(&format!("{shape}.coz")).display().to_string();
    shell(&format!(
        "cc -O2 -pthread -DWITH_COZ -gdwarf-4 -gno-variable-location-views {SOURCES}/shapes.c -o {program} -ldl"
    ));
    let mut rates = SPEEDUPS.map(|speedup| {
        rate(&shell(&format!(
            "coz run --fixed-speedup {speedup} -o {output} --- {program} {shape} 5 2> /dev/null"
        )))
    });
    let baseline = rate(&shell(&format!(
        "coz run --fixed-speedup 0 -o /dev/null --- {program} {shape} 2 2> /dev/null"
    )));
    let text = std::fs::read_to_string(output).unwrap();
    let source = std::fs::read_to_string(format!("{SOURCES}/shapes.c")).unwrap();
    let field = |line: &str, key: &str| {
        line.split('\t').find_map(|field| field.strip_prefix(key)?.parse::<f64>().ok())
    };
    let gain = |region: &str, speedup: u64| {
        let line =
            1 + source.lines().position(|line| line.contains(&format!("void work_{region}(")))?;
        let lines = Vec::from_iter(text.lines());
        let wanted = format!("shapes.c:{line}\tspeedup={:.2}", speedup as f64 / 100.0);
        let experiments = lines
            .windows(2)
            .filter(|pair| pair[0].contains(&wanted))
            .filter_map(|pair| field(pair[0], "duration=").zip(field(pair[1], "delta=")));
        let (ns, visits) = experiments.reduce(|a, b| (a.0 + b.0, a.1 + b.1))?;
        Some((1.0 - baseline * ns / 1e9 / visits) * 100.0)
    };
    (
        median(&mut rates),
        ["a", "b"]
            .iter()
            .flat_map(|region| SPEEDUPS.map(|speedup| gain(region, speedup)))
            .collect(),
    )
}

pub fn accuracy_and_cost() {
    let daemon = Daemon::start();
    let mut errors = Vec::new();
    let mut contained = 0;
    let mut costs = Vec::new();
    let mut coz_errors = Vec::new();
    let mut coz_costs = Vec::new();
    println!("  shape: slowdown; then true/predicted gain for a and b at 10, 30 and 60%");
    for (position, shape) in SHAPES.into_iter().enumerate() {
        let (traced, profile, _) = record(&daemon, &mut workload(&format!("shapes {shape}")), 5);
        let mut baselines = Vec::new();
        let faster = ["a", "b"].map(|region| {
            baselines.push(run(&format!("{shape} 1")));
            SPEEDUPS.map(|speedup| (region, speedup, run(&format!("{shape} 1 {region} {speedup}"))))
        });
        baselines.push(run(&format!("{shape} 1")));
        let baseline = median(&mut baselines);
        let mut truths = Vec::new();
        costs.push((1.0 - traced / baseline) * 100.0);
        print!("  {shape:10} {:4.1}% ", costs[position]);
        for (region, speedup, rate) in faster.into_iter().flatten() {
            let point = profile["candidates"].with("name", format!("work_{region}"))["curve"]
                .with("speedup", speedup);
            let [predicted, low, high] =
                ["program_speedup", "low", "high"].map(|key| point[key].as_f64().unwrap());
            let truth = (1.0 - baseline / rate) * 100.0;
            print!(" {truth:5.1}/{predicted:<5.1}");
            errors.push((predicted - truth).abs());
            contained += usize::from((low..=high).contains(&truth));
            truths.push(truth);
        }
        println!();
        if position < 5 {
            let (rate, gains) = coz(&daemon, shape);
            coz_costs.push((1.0 - rate / baseline) * 100.0);
            coz_errors.extend(
                gains
                    .into_iter()
                    .zip(truths)
                    .filter_map(|(gain, truth)| Some((gain? - truth).abs())),
            );
        }
    }
    let mean = |all: &[f64]| all.iter().sum::<f64>() / all.len() as f64;
    let worst = |all: &[f64]| all.iter().copied().fold(0.0, f64::max);
    goal("Mean error, points", mean(&errors), 2.0);
    goal("Worst error, points", worst(&errors), 6.0);
    goal(
        "Truths outside the bounds, %",
        100.0 - contained as f64 * 100.0 / errors.len() as f64,
        10.0,
    );
    goal("Mean slowdown, %", mean(&costs), 3.0);
    println!(
        "Coz, from 15 s of each of the first five: {} of 30 points, mean error {:.1}, worst {:.1}; mean slowdown {:.0}%",
        coz_errors.len(),
        mean(&coz_errors),
        worst(&coz_errors),
        mean(&coz_costs)
    );
    let (_, profile, elapsed) = record(&daemon, workload("shapes pool").env("WORKERS", "64"), 10);
    assert!(profile["reason"] == "", "{}", profile["reason"]);
    goal("All curves of 64 threads for 10 s, in ms", elapsed, 1000.0);
}
