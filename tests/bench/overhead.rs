//! What tracing costs the target, and everyone else.

use std::process::Command;
use std::time::Duration;

use rocprofsys_tests::{Daemon, Json, SOURCES, TOOLS, WORKLOADS, Workload, eventually, shell};
use serde_json::Value;

use crate::measure::{Figures, Peer, compare, goal, milliseconds};

pub const LOCK_SCRIPT: &str = "
    uprobe:LIBC:pthread_mutex_lock /pid == PID/ { @asked[tid] = nsecs; }
    uretprobe:LIBC:pthread_mutex_lock /pid == PID/ { @wait = hist(nsecs - @asked[tid]); @taken[tid] = nsecs; }
    uprobe:LIBC:pthread_mutex_unlock /pid == PID/ { @hold = hist(nsecs - @taken[tid]); }";
const FUTEX_SCRIPT: &str = "
    tracepoint:syscalls:sys_enter_futex /pid == PID/ {
        if ((args.op & 127) == 1) { @wakers[args.uaddr, ustack] = count(); } else { @since[tid] = nsecs; @on[tid] = args.uaddr; } }
    tracepoint:syscalls:sys_exit_futex /pid == PID && @since[tid]/ { @waited[@on[tid], ustack] = sum(nsecs - @since[tid]); @since[tid] = 0; }";

/// Nanoseconds for each repeat of a mode of `waits`, while whatever `beside` returns is alive.
fn each<T>(mode: &str, repeats: u64, beside: impl FnOnce(&Workload) -> T) -> f64 {
    let mut job = Workload::start(&format!("waits {mode} {repeats}"));
    let _alive = beside(&job);
    job.step()["elapsed_ns"].number() as f64 / repeats as f64
}

/// The same in a session, which must lose nothing.
fn traced(daemon: &Daemon, mode: &str, repeats: u64, options: &str) -> f64 {
    let (said, report) =
        daemon.trace(&mut Workload::start(&format!("waits {mode} {repeats}")), options);
    assert!(
        report["events"]["lost"] == 0 && report["events"]["others"]["waits"]["lost"] == 0,
        "{}",
        report["events"]
    );
    daemon.json(&format!("delete {}", report["session"]));
    settle(daemon);
    said["elapsed_ns"].number() as f64 / repeats as f64
}

/// The kernel goes on calling perf at each context switch for a second after its last event closes.
fn settle(daemon: &Daemon) {
    eventually("the probes to close", || (daemon.defined_probes() == 0).then_some(()));
    std::thread::sleep(Duration::from_millis(1100));
}

pub fn default_session() {
    let daemon = Daemon::start();
    let pairs = 50_000_000;
    let [alone, ours] = compare(
        "ns",
        15,
        [
            ("a lock and unlock", &|| each("uncontended", pairs, |_| ())),
            ("in a default session", &|| traced(&daemon, "uncontended", pairs, "")),
        ],
    );
    goal("Slowdown, %", ours.slowdown_from(&alone), 2.0);
}

pub fn real_programs() {
    let daemon = Daemon::start();
    let scratch = daemon.path("input").display().to_string();
    let python = format!("{TOOLS}/pytorch/bin/python");
    shell(&format!("head -c 150M {TOOLS}/pytorch/lib/libtorch_cpu.so > {scratch}"));
    for (name, line) in [
        ("sysbench", "sysbench cpu --threads=2 --time=0 --events=24000 run".to_owned()),
        ("pigz", format!("pigz --processes 2 --stdout {scratch}")),
        ("threaded Python", format!("{python} {SOURCES}/training.py threads")),
        ("PyTorch", format!("{python} {SOURCES}/training.py train")),
    ] {
        // The shell waits, so that the time is the program's own and holds none of our start-up.
        let run = |trace: bool| {
            let mut job = Workload::spawn(Command::new("sh").args([
                "-c",
                &format!("echo ready; read _; {line} > /dev/null; echo {{}}; read _"),
            ]));
            let session = trace.then(|| daemon.attach(&job, ""));
            let elapsed = milliseconds(|| drop(job.step()));
            session.inspect(|session| drop(session.stop()));
            std::thread::sleep(Duration::from_millis(200));
            elapsed
        };
        let [alone, ours] =
            compare("ms", 15, [(name, &|| run(false)), ("in a default session", &|| run(true))]);
        goal("Slowdown, %", ours.slowdown_from(&alone), 1.0);
    }
}

pub fn per_sleep() {
    let daemon = Daemon::start();
    let rounds = 200_000;
    let [alone, peer, ours] = compare(
        "ns",
        7,
        [
            ("a round of two sleeps", &|| each("ping_pong", rounds, |_| ())),
            ("bpftrace on the futex tracepoints, with stacks", &|| {
                each("ping_pong", rounds, |job| Peer::bpftrace(job.pid(), FUTEX_SCRIPT))
            }),
            ("a default session, with stacks", &|| {
                traced(&daemon, "ping_pong", rounds, "--budget 100%")
            }),
        ],
    );
    goal("Our added time over bpftrace's", added_over(&ours, &peer, &alone), 0.5);
}

pub fn bystanders() {
    let daemon =
        Daemon::with_config("[limits]\nattaches_per_minute = 100000\n[session]\nring = '1 MiB'");
    let idle = Vec::from_iter((0..32).map(|_| Workload::start("hangs healthy")));
    let beside_with = |options, sessions: usize, mode, repeats| {
        let running =
            Vec::from_iter(idle[..sessions].iter().map(|job| daemon.attach(job, options)));
        let figure = each(mode, repeats, |_| ());
        running.iter().for_each(|session| drop((session.stop(), session.json("delete"))));
        if sessions > 0 {
            settle(&daemon);
        }
        figure
    };
    let beside = |sessions, mode, repeats| beside_with("", sessions, mode, repeats);
    let [alone, ours, _] = compare(
        "ns",
        7,
        [
            ("getppid", &|| beside(0, "getppid", 5_000_000)),
            ("beside a session", &|| beside(1, "getppid", 5_000_000)),
            ("beside bpftrace", &|| {
                each("getppid", 5_000_000, |_| Peer::bpftrace(idle[0].pid(), FUTEX_SCRIPT))
            }),
        ],
    );
    goal("Slowdown, %", ours.slowdown_from(&alone), 2.0);
    let round = |sessions| beside(sessions, "ping_pong", 50_000);
    let floor = || each("ping_pong", 50_000, |_| Workload::start("empty_hooks"));
    let [floor, alone, waits_only, one, many] = compare(
        "ns",
        11,
        [
            ("a round beside empty programs: the floor", &floor),
            ("a round of two sleeps", &|| round(0)),
            ("beside 1 session with --domain wait", &|| {
                beside_with("--domain wait", 1, "ping_pong", 50_000)
            }),
            ("beside 1 default session", &|| round(1)),
            ("beside 32", &|| round(32)),
        ],
    );
    println!("Slowdown at the floor, %: {:.3}", floor.slowdown_from(&alone));
    println!("Slowdown with no uprobes, %: {:.3}", waits_only.slowdown_from(&alone));
    goal("Slowdown beside 1, %", one.slowdown_from(&alone), 3.0);
    goal("Slowdown beside 32, %", many.slowdown_from(&alone), 15.0);
}

/// Where in the two functions we put our probes.
pub fn our_sites(daemon: &Daemon) -> [String; 2] {
    let job = Workload::start("waits uncontended 1");
    let session = daemon.attach(&job, "--domain mutex:lock,unlock");
    let sites = ["pthread_mutex_lock", "pthread_mutex_unlock"]
        .map(|name| format!("{name}+{}", job.breakpoints_in(name)[0]));
    session.stop();
    sites
}

pub fn per_call() {
    let daemon = Daemon::start();
    let [lock, unlock] = our_sites(&daemon);
    let by_hand = format!(
        "uprobe:LIBC:{lock} /pid == PID/ {{ @taken[tid] = nsecs; }}
         uprobe:LIBC:{unlock} /pid == PID/ {{ @hold = hist(nsecs - @taken[tid]); }}"
    );
    let empty = format!("uprobe:LIBC:{lock} {{}} uprobe:LIBC:{unlock} {{}}");
    let bpftrace =
        |script: &str, pairs| each("uncontended", pairs, |job| Peer::bpftrace(job.pid(), script));
    // It loads its own library into the program, so both run in the peers' root.
    let uftrace = || {
        let said = shell(&format!(
            "cd {TOOLS}/peers; unshare --mount sh -ec 'mount --rbind /proc proc; mount --rbind /dev dev
                 mount -t tmpfs none tmp; cp {WORKLOADS}/waits tmp
                 chroot . uftrace record --force -d /tmp/data /tmp/waits uncontended 1000000' | tail -n 1"
        ));
        serde_json::from_str::<Value>(&said).unwrap()["elapsed_ns"].number() as f64 / 1e6
    };
    let [alone, peer, _, _, floor, ours] = compare(
        "ns",
        11,
        [
            ("a lock and unlock", &|| each("uncontended", 10_000_000, |_| ())),
            ("bpftrace at the symbols, with wait and hold times", &|| {
                bpftrace(LOCK_SCRIPT, 20_000)
            }),
            ("bpftrace with our offsets typed in by hand", &|| bpftrace(&by_hand, 500_000)),
            ("uftrace, which must launch the program", &uftrace),
            ("empty probes at our sites: the floor", &|| bpftrace(&empty, 500_000)),
            ("--domain mutex, none lost", &|| {
                traced(&daemon, "uncontended", 500_000, "--domain mutex")
            }),
        ],
    );
    goal("Our added time over bpftrace's", added_over(&ours, &peer, &alone), 0.1);
    goal("Our time above the floor's, %", ours.slowdown_from(&floor), 20.0);
}

fn added_over(ours: &Figures, peer: &Figures, alone: &Figures) -> f64 {
    (ours.median() - alone.median()) / (peer.median() - alone.median())
}
