//! Predicted speedups against those from really making the code faster.

use std::process::Command;
use std::time::Duration;

use rocprofsys_tests::{Daemon, Json, SOURCES, Workload, output_of, shell, workload};

use crate::measure::{goal, median, milliseconds};

/// Coz runs on these too.
const FIRST: &str = "race barrier pipeline lock io";
/// The replay's rules were made with these in view.
const KNOWN: &str = "crowd pool processes spin phases readers relay prefetch spinlock scatter server \
    logger dispatch stages openmp hotspin sharded tasks ranks loader cache rpc team";
const UNSEEN: &str = "jobs ring checkpoint solver accounts";
const LEGEND: &str = "  shape: slowdown; then true/predicted gain for a and b at 10, 30 and 60%";
const REGIONS: [&str; 2] = ["a", "b"];
const SPEEDUPS: [u64; 3] = [10, 30, 60];

fn rate(said: &str) -> f64 {
    said.lines().find_map(|line| line.strip_suffix(" visits/s")).unwrap().parse().unwrap()
}

fn run(line: &str) -> f64 {
    rate(&output_of(&mut workload(&format!("shapes {line}"))))
}

/// The shape's own rate, and then each region's true gain at each speedup. One run is off by a few
/// points now and then, so each is the median of three, taken in turn.
fn truths(shape: &str) -> (f64, Vec<(&'static str, u64, f64)>) {
    let changes = Vec::from_iter(REGIONS.iter().flat_map(|&region| SPEEDUPS.map(|s| (region, s))));
    let rounds = [(); 3].map(|()| {
        let faster = changes.iter().map(|(region, s)| run(&format!("{shape} 1 {region} {s}")));
        let unchanged = || run(&format!("{shape} 1"));
        (unchanged(), Vec::from_iter(faster), unchanged())
    });
    let baseline = median(rounds.each_ref().map(|round| [round.0, round.2]).as_flattened_mut());
    let gains = changes.iter().enumerate().map(|(position, &(region, speedup))| {
        let rate = median(&mut rounds.each_ref().map(|round| round.1[position]));
        (region, speedup, (1.0 - baseline / rate) * 100.0)
    });
    (baseline, gains.collect())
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
        "cc -O2 -fopenmp -DWITH_COZ -gdwarf-4 -gno-variable-location-views {SOURCES}/shapes.c -o {program} -ldl"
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
        REGIONS.iter().flat_map(|region| SPEEDUPS.map(|speedup| gain(region, speedup))).collect(),
    )
}

/// Errors are in points, and costs in percent.
#[derive(Default)]
struct Scores {
    errors: Vec<f64>,
    costs: Vec<f64>,
    outside_bounds: usize,
}

impl Scores {
    fn add(&mut self, daemon: &Daemon, shape: &str) -> (f64, Vec<f64>) {
        let (traced, profile, _) = record(daemon, &mut workload(&format!("shapes {shape}")), 5);
        let (baseline, truths) = truths(shape);
        let cost = (1.0 - traced / baseline) * 100.0;
        self.costs.push(cost);
        print!("  {shape:10} {cost:4.1}% ");
        for &(region, speedup, truth) in &truths {
            let curve = &profile["candidates"].with("name", format!("work_{region}"))["curve"];
            let point = curve.with("speedup", speedup);
            let [predicted, low, high] =
                ["program_speedup", "low", "high"].map(|key| point[key].as_f64().unwrap());
            print!(" {truth:5.1}/{predicted:<5.1}");
            self.errors.push((predicted - truth).abs());
            self.outside_bounds += usize::from(!(low..=high).contains(&truth));
        }
        println!();
        (baseline, truths.into_iter().map(|(.., truth)| truth).collect())
    }

    fn judge(&self) {
        let Self { errors, costs, outside_bounds } = self;
        goal("Mean error, points", mean(errors), 2.0);
        goal("Worst error, points", worst(errors), 6.0);
        let outside = *outside_bounds as f64 * 100.0 / errors.len() as f64;
        goal(&format!("Truths outside the bounds, % of {}", errors.len()), outside, 10.0);
        goal("Mean slowdown, %", mean(costs), 3.0);
    }
}

fn mean(all: &[f64]) -> f64 {
    all.iter().sum::<f64>() / all.len() as f64
}

fn worst(all: &[f64]) -> f64 {
    all.iter().copied().fold(0.0, f64::max)
}

pub fn unseen() {
    accuracy(UNSEEN);
}

pub fn known() {
    accuracy(KNOWN);
}

fn accuracy(shapes: &str) {
    let (daemon, mut scores) = (Daemon::start(), Scores::default());
    println!("{LEGEND}");
    shapes.split(' ').for_each(|shape| drop(scores.add(&daemon, shape)));
    scores.judge();
}

pub fn beside_coz() {
    let daemon = &Daemon::start();
    println!("{LEGEND}");
    let [mut ours, mut peer] = [(); 2].map(|()| Scores::default());
    for shape in FIRST.split(' ') {
        let (baseline, truths) = ours.add(daemon, shape);
        let (rate, gains) = coz(daemon, shape);
        peer.costs.push((1.0 - rate / baseline) * 100.0);
        let error = |(gain, truth): (Option<f64>, f64)| Some((gain? - truth).abs());
        peer.errors.extend(gains.into_iter().zip(truths).filter_map(error));
    }
    ours.judge();
    let Scores { errors, costs, .. } = &peer;
    println!("Coz, from 15 s of each: {} points, mean slowdown {:.0}%", errors.len(), mean(costs));
    println!("Coz's mean error {:.1}, worst {:.1}", mean(errors), worst(errors));
    let (_, profile, elapsed) = record(daemon, workload("shapes pool").env("WORKERS", "64"), 10);
    assert!(profile["reason"] == "", "{}", profile["reason"]);
    goal("All curves of 64 threads for 10 s, in ms", elapsed, 1000.0);
}
