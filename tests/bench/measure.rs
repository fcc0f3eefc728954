//! Taking figures in turn, and running the peers.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use rocprofsys_tests::shell;
use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::UnshareFlags;

pub const LIBC: &str = "/lib/x86_64-linux-gnu/libc.so.6";

/// The peers need tracefs mounted, and the daemons a network. Both are ours alone.
pub fn isolate() {
    // SAFETY: only unsharing the descriptor table is unsound, and this does not.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
    shell(
        "mount --make-rprivate /; mount -t tracefs none /sys/kernel/tracing || :; mount -t debugfs none /sys/kernel/debug || :",
    );
    rocprofsys_tests::cluster::enter_private_network();
}

pub fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// One contender's figure in each round.
pub struct Figures(Vec<f64>);

impl Figures {
    pub fn median(&self) -> f64 {
        median(&mut self.0.clone())
    }

    /// In percent, round by round, since the machine's speed drifts by more than most slowdowns.
    /// Prints the range in which the true median lies with about 95% confidence.
    pub fn slowdown_from(&self, alone: &Self) -> f64 {
        let pairs = self.0.iter().zip(&alone.0);
        let mut percents = Vec::from_iter(pairs.map(|(own, alone)| (own / alone - 1.0) * 100.0));
        let middle = median(&mut percents);
        let outside = (percents.len() / 2).saturating_sub(percents.len().isqrt());
        let low = percents[outside];
        let high = percents[percents.len() - 1 - outside];
        println!("  {:58} {middle:10.2} %  ({low:.2} to {high:.2})", "paired slowdown");
        middle
    }
}

/// Runs the contenders in turn, forwards and then backwards, and prints their figures.
pub fn compare<const N: usize>(
    unit: &str,
    rounds: usize,
    contenders: [(&str, &dyn Fn() -> f64); N],
) -> [Figures; N] {
    let mut figures = [const { Figures(Vec::new()) }; N];
    for round in 0..rounds {
        for turn in (0..N).map(|turn| if round % 2 == 0 { turn } else { N - 1 - turn }) {
            figures[turn].0.push(contenders[turn].1());
        }
    }
    for ((name, _), Figures(all)) in contenders.iter().zip(&figures) {
        let mut sorted = all.clone();
        let middle = median(&mut sorted);
        println!("  {name:58} {middle:10.2} {unit}  [{:.2} {:.2}]", sorted[0], sorted[rounds - 1]);
    }
    figures
}

pub fn goal(what: &str, figure: f64, most: f64) {
    println!(
        "{what}: {figure:.3}; the goal is at most {most}: {}",
        if figure <= most { "met" } else { "MISSED" }
    );
}

pub fn milliseconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1e3
}

pub fn quietly(command: &mut Command) {
    assert!(
        command.stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().success(),
        "{command:?} failed"
    );
}

/// The CPU time of a process's live threads and, roughly, its helpers'.
pub fn cpu_ns(pid: u32) -> f64 {
    let tasks = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let of_task = |task: std::fs::DirEntry| {
        let read = |name| std::fs::read_to_string(task.path().join(name)).unwrap_or_default();
        read("schedstat").split(' ').next().and_then(|ns| ns.parse().ok()).unwrap_or(0.0)
            + read("children").split_whitespace().flat_map(str::parse).map(cpu_ns).sum::<f64>()
    };
    tasks.map(of_task).sum()
}

/// A peer that runs until it is dropped.
pub struct Peer(pub Child);

impl Peer {
    /// Returns once its probes are live: it runs its interval probes only then.
    pub fn bpftrace(pid: u32, script: &str) -> Self {
        let script = format!(
            "{} interval:ms:5 /@said == 0/ {{ @said = 1; printf(\"live\\n\"); }}",
            script.replace("PID", &pid.to_string()).replace("LIBC", LIBC)
        );
        let mut command = Command::new("bpftrace");
        let mut child = command
            .args(["-B", "none", "-p", &pid.to_string(), "-e", &script])
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        assert!(
            lines.any(|line| line == "live"),
            "bpftrace did not start: {:?}",
            child.wait_with_output()
        );
        std::thread::spawn(move || lines.count());
        Self(child)
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        kill_process(Pid::from_child(&self.0), Signal::INT).unwrap();
        self.0.wait().unwrap();
    }
}
