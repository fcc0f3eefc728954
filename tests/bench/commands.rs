//! How long the commands take, and what a recording costs.

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use rocprofsys_tests::{Daemon, Workload, binary, eventually, shell};

use crate::measure::{LIBC, Peer, compare, cpu_ns, goal, milliseconds, quietly};
use crate::overhead::{LOCK_SCRIPT, our_sites};

pub const EVENTS: u64 = 10_000_000;

/// Runs a shell line. Gives its seconds and its peak memory in MB.
fn time_and_memory(what: &str, line: &str) -> (f64, f64) {
    let said = shell(&format!(
        "/usr/bin/time --format '%e %M' --output /dev/fd/3 {line} 3>&1 > /dev/null 2>&1"
    ));
    let [seconds, kb] = Vec::from_iter(said.split_whitespace().flat_map(str::parse::<f64>))[..]
    else {
        panic!("{said}")
    };
    println!("  {what:58} {seconds:10.2} s, {:.0} MB", kb / 1e3);
    (seconds, kb / 1e3)
}

pub fn recording_and_export() {
    let daemon = Daemon::start();
    let sites = our_sites(&daemon);
    let data = daemon.path("perf.data").display().to_string();
    let saturating = || Workload::start(&format!("waits uncontended {}", EVENTS / 2));
    let per_event = |who: &str, cpu_ns: f64, file: &str, lost: &str| {
        let figures =
            [cpu_ns, fs::metadata(file).unwrap().len() as f64].map(|total| total / EVENTS as f64);
        println!(
            "  {who:58} {:10.1} ns of CPU and {:.2} bytes an event; lost: {lost}",
            figures[0], figures[1]
        );
        figures
    };
    let mut job = saturating();
    let session = daemon.attach(&job, "--domain mutex");
    let before = cpu_ns(daemon.pid());
    job.step();
    let spent = cpu_ns(daemon.pid()) - before;
    let lost = session.stop()["events"]["lost"].to_string();
    let recording = session.export("recording").display().to_string();
    let ours = per_event("the daemon", spent, &recording, &lost);
    let our_total = (spent + cpu_ns(job.pid())) / EVENTS as f64;

    let mut job = saturating();
    let group = format!("bench_{}", std::process::id());
    shell(&format!(
        "perf probe -q -x {LIBC} -a '{group}:lock={} %di' -a '{group}:unlock={} %di'",
        sites[0], sites[1]
    ));
    let arguments = [
        "record",
        "-z",
        "-m",
        "16M",
        "-e",
        &format!("{group}:*"),
        "-o",
        &data,
        "-p",
        &job.pid().to_string(),
    ];
    let perf = Peer(Command::new("perf").args(arguments).stderr(Stdio::null()).spawn().unwrap());
    eventually("perf's probes", || job.breakpoints_in("pthread_mutex_unlock").first().copied());
    std::thread::sleep(Duration::from_secs(1));
    let before = cpu_ns(perf.0.id());
    job.step();
    let spent = cpu_ns(perf.0.id()) - before;
    drop(perf);
    shell(&format!("perf probe -q -d '{group}:*'"));
    let recorded = shell(&format!(
        "perf report -i {data} --stats 2> /dev/null | awk '/SAMPLE events/ {{ print $3; exit }}'"
    ));
    let theirs = per_event(
        "perf record -z",
        spent,
        &data,
        &EVENTS.saturating_sub(recorded.trim().parse().unwrap()).to_string(),
    );
    goal("Our bytes over perf's", ours[1] / theirs[1], 0.5);
    goal("The recorder's CPU over perf's", ours[0] / theirs[0], 0.5);
    println!(
        "With the target's time in the probes: {our_total:.0} ns an event, against {:.0}",
        (spent + cpu_ns(job.pid())) / EVENTS as f64
    );
    exports(&recording, &data);
}

/// `data` is perf's recording of the same events.
fn exports(recording: &str, data: &str) {
    let ctl = binary("rocprofsysctl").display().to_string();
    let summary = time_and_memory("perf report", &format!("perf report --stdio -i {data}")).0;
    let listing = time_and_memory("perf script", &format!("perf script -i {data}")).0;
    for (format, peer) in [
        ("", summary),
        ("pprof", summary),
        ("folded", summary),
        ("html", summary),
        ("jsonl", listing),
        ("perfetto", listing),
    ] {
        let command = if format.is_empty() {
            "report".into()
        } else {
            format!("export --output - --format {format}")
        };
        let (seconds, megabytes) =
            time_and_memory(&command, &format!("{ctl} {command} {recording}"));
        goal("    Our time over perf's", seconds / peer, 0.5);
        assert!(megabytes < 256.0);
    }
}

pub fn start_to_report() {
    let daemon = Daemon::start();
    let job = Workload::start("pthreads rounds");
    let session = |options| {
        let elapsed = milliseconds(|| {
            drop(daemon.text(&format!(
                "stop {}",
                daemon.text(&format!("start --pid {} {options}", job.pid()))
            )))
        });
        eventually("the probes to close", || (daemon.defined_probes() == 0).then_some(()));
        elapsed
    };
    let [peer, ours, _] = compare(
        "ms",
        9,
        [
            ("bpftrace with three probes", &|| {
                milliseconds(|| drop(Peer::bpftrace(job.pid(), LOCK_SCRIPT)))
            }),
            ("start and stop, with --domain mutex", &|| session("--domain mutex")),
            ("start and stop, with the defaults", &|| session("")),
        ],
    );
    goal("Our time over bpftrace's", ours.median() / peer.median(), 0.5);
}

pub fn idle_threads(threads: usize) -> Workload {
    let mut job = Workload::start(&format!("hangs healthy {threads} idle"));
    job.step();
    Workload::await_blocked(job.pid().into(), threads);
    job
}

pub fn snapshot() {
    let daemon = Daemon::start();
    let job = idle_threads(1000);
    let time = |mut command: Command| milliseconds(|| quietly(&mut command));
    let peer = |line: &str| {
        let mut command = Command::new(line.split(' ').next().unwrap());
        command
            .args(line.split(' ').skip(1).map(|word| word.replace('_', " ")))
            .arg(job.pid().to_string());
        time(command)
    };
    let inspect = format!("inspect --pid {}", job.pid());
    let [elfutils, gdb, ours, _] = compare(
        "ms",
        5,
        [
            ("eu-stack, which stops the threads", &|| peer("eu-stack -p")),
            ("gdb, which stops the threads", &|| peer("gdb -batch -ex thread_apply_all_bt -p")),
            ("inspect, with files and lines", &|| time(daemon.command(&inspect))),
            ("inspect with no daemon running", &|| time(rocprofsys_tests::ctl(&inspect))),
        ],
    );
    goal(
        "Our time over the faster peer's",
        ours.median() / elfutils.median().min(gdb.median()),
        0.5,
    );
}
