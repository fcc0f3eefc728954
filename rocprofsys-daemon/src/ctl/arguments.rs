//! The command line of `rocprofsysctl`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use rocprofsys_proto::target::Kind;
use rocprofsys_proto::{self as proto, StartRequest};

use crate::export::{Format, Profile};

/// Finds out why a running job is slow or stuck, without restarting it.
#[derive(Parser)]
#[command(name = "rocprofsysctl", version)]
pub struct Arguments {
    /// The daemon's Unix socket [default: /run/rocprofsys/rocprofsysd.sock]
    #[arg(long, global = true, value_name = "PATH", env = "ROCPROFSYS_SOCKET")]
    pub socket: Option<PathBuf>,
    #[command(flatten)]
    pub remote: Remote,
    /// Print one JSON document
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Remote hosts")]
pub struct Remote {
    /// Ask these hosts instead: a hostlist such as gpu[001-128], or @FILE; each may have a :PORT
    #[arg(long, global = true, value_name = "LIST")]
    pub hosts: Option<String>,
    /// The directory with ca.pem, cert.pem and key.pem [default: ~/.config/rocprofsys]
    #[arg(long, global = true, value_name = "DIR", env = "ROCPROFSYS_TLS_DIR")]
    pub tls_dir: Option<PathBuf>,
    /// How long to wait for each host
    #[arg(long, global = true, default_value = "10s", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
}

#[derive(Subcommand)]
pub enum Command {
    /// Start tracing; prints the session's id once the probes are live
    Start {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        options: Options,
        /// Wait for the session to end, or for Ctrl-C, and print its report
        #[arg(long)]
        wait: bool,
    },
    /// Trace a program from its start, print the report and exit with the program's status
    Run {
        #[command(flatten)]
        options: Options,
        /// Run the program as this user and group, as after sudo
        #[arg(long, value_name = "UID:GID", value_parser = parse_user)]
        user: Option<(u32, u32)>,
        #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
        program: Vec<OsString>,
    },
    /// End a session and print its report
    Stop { id: u64 },
    /// Print the report of a running or stopped session, or of a recording
    Report {
        #[arg(value_name = "ID|FILE")]
        source: Source,
        /// List every row and call, not just the first few
        #[arg(long)]
        full: bool,
        /// Also say what has changed since this recording or session
        #[arg(long, value_name = "FILE")]
        baseline: Option<Source>,
    },
    /// Predict what the job would gain if each part of it were faster
    Causal {
        #[arg(value_name = "ID|FILE")]
        source: Source,
        /// The progress point or marker range to count [default: the most visited]
        #[arg(long, value_name = "NAME")]
        progress: Option<String>,
        /// Predict the latency of this marker range instead of throughput
        #[arg(long, value_name = "RANGE", conflicts_with = "progress")]
        latency: Option<String>,
        /// Also list each thread's delay credit for this candidate
        #[arg(long, value_name = "CANDIDATE")]
        credits: Option<String>,
        /// The speedup for --credits, in percent
        #[arg(long, default_value = "30")]
        speedup: f64,
    },
    /// Show processes, threads, locks and HSA waits, live [default target: --all]
    #[command(mut_group("Target", |group| group.required(false)))]
    Top {
        #[command(flatten)]
        target: Target,
    },
    /// Show what each thread waits for right now
    Inspect {
        #[command(flatten)]
        target: Target,
    },
    /// Stream a session's events as they happen
    Watch {
        id: u64,
        /// Show only these; the session still records all that it did
        #[arg(long = "domain", value_name = "NAME[:OP,OP]")]
        domains: Vec<String>,
    },
    /// Change what a running session records
    Set {
        id: u64,
        /// The new selection; none means the defaults
        #[arg(long = "domain", value_name = "NAME[:OP,OP]")]
        domains: Vec<String>,
    },
    /// Write a session or recording in another format
    Export {
        /// Several merge into one perfetto trace
        #[arg(value_name = "ID|FILE", required = true)]
        sources: Vec<Source>,
        #[arg(long)]
        format: Format,
        /// Which stacks, for pprof and folded
        #[arg(long, default_value = "waiters")]
        profile: Profile,
        /// The file to write, or - for standard output
        #[arg(long, short, value_name = "FILE")]
        output: PathBuf,
    },
    /// List your sessions
    List,
    /// Delete a stopped session's recording
    Delete { id: u64 },
    /// List this host's CPUs and GPUs
    Agents {
        /// Read a saved copy of /sys/class/kfd/kfd/topology instead
        #[arg(long, value_name = "DIR")]
        topology: Option<PathBuf>,
    },
    /// List what can be traced, with opcodes
    Domains,
    /// Show the daemon's state
    Status,
    /// Test what tracing needs, and say what a missing feature costs
    Doctor,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a directory
    Manual { directory: PathBuf },
}

/// What to trace. Descendants are included, present and future.
#[derive(Args, Clone)]
#[group(required = true, multiple = false)]
pub struct Target {
    /// A process
    #[arg(long)]
    pid: Option<u32>,
    /// A cgroup and those below it
    #[arg(long, value_name = "PATH")]
    cgroup: Option<String>,
    /// A Slurm job
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// A user's processes
    #[arg(long)]
    uid: Option<u32>,
    /// Every process that you may trace
    #[arg(long)]
    all: bool,
}

impl From<Target> for proto::Target {
    fn from(Target { pid, cgroup, job, uid, all }: Target) -> Self {
        let kind = pid
            .map(Kind::Pid)
            .or(cgroup.map(Kind::Cgroup))
            .or(job.map(Kind::Job))
            .or(uid.map(Kind::Uid));
        Self { kind: kind.or(Some(Kind::All(all))) }
    }
}

#[derive(Args, Clone)]
pub struct Options {
    /// What to record, instead of the defaults; may be repeated (see `domains`)
    #[arg(long = "domain", value_name = "NAME[:OP,OP]")]
    domains: Vec<String>,
    /// End the session after this long, such as 10s or 5m [default: 1h]
    #[arg(long, value_parser = humantime::parse_duration)]
    pub duration: Option<Duration>,
    /// The most that tracing may cost the target, such as 5% [default: 2%, for the default domains]
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    budget: Option<f64>,
    /// Also record what `causal` needs: scheduler events and CPU samples
    #[arg(long)]
    causal: bool,
    /// A function of the target whose calls count as progress; may be repeated
    #[arg(long, value_name = "SYMBOL")]
    progress: Vec<String>,
    /// Also save the recording here, once the report has been printed
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

impl Options {
    pub fn request(&self, target: proto::Target) -> StartRequest {
        StartRequest {
            target: Some(target),
            domains: self.domains.clone(),
            duration_ns: self
                .duration
                .map(|duration| duration.as_nanos().try_into().unwrap_or(u64::MAX)),
            budget_percent: self.budget,
            causal: self.causal,
            progress: self.progress.clone(),
            launched: false,
        }
    }
}

/// A number is a session. Write `./12` for a file of that name.
#[derive(Clone)]
pub enum Source {
    Session(u64),
    File(PathBuf),
}

impl From<&str> for Source {
    fn from(text: &str) -> Self {
        text.parse().map_or_else(|_| Self::File(text.into()), Self::Session)
    }
}

fn parse_percent(text: &str) -> Result<f64, std::num::ParseFloatError> {
    text.trim_end_matches('%').trim().parse()
}

fn parse_user(text: &str) -> Result<(u32, u32), String> {
    let ids = text.split_once(':').and_then(|(uid, gid)| uid.parse().ok().zip(gid.parse().ok()));
    ids.ok_or("give two numbers, such as 1000:1000".into())
}
