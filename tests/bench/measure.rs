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

/// Runs the contenders in turn, round after round. Prints their figures, and gives the medians.
pub fn compare<const N: usize>(
    unit: &str,
    rounds: usize,
    contenders: [(&str, &dyn Fn() -> f64); N],
) -> [f64; N] {
    let mut figures = [const { Vec::new() }; N];
    for _ in 0..rounds {
        contenders
            .iter()
            .zip(&mut figures)
            .for_each(|((_, measure), figures)| figures.push(measure()));
    }
    std::array::from_fn(|index| {
        let (middle, all) = (median(&mut figures[index]), &figures[index]);
        println!(
            "  {:58} {middle:10.2} {unit}  [{:.2} {:.2}]",
            contenders[index].0,
            all[0],
            all[rounds - 1]
        );
        middle
    })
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
