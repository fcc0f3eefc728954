//! A real `rocprofsysd` with its own socket and state, and `rocprofsysctl` pointed at it.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::{Json, Workload, binary, eventually, output_of};

/// `rocprofsysctl` with these space-separated arguments, and no daemon unless they name one.
pub fn ctl(line: &str) -> Command {
    let mut command = Command::new(binary("rocprofsysctl"));
    command
        .env("ROCPROFSYS_SOCKET", "/nonexistent")
        .args(line.split_whitespace())
        .stdin(Stdio::null());
    command
}

#[track_caller]
pub fn json_of(command: &mut Command) -> Value {
    serde_json::from_str(&output_of(command)).unwrap()
}

/// What a command that must fail says.
#[track_caller]
pub fn failure(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(
        !output.status.success() && output.stdout.is_empty(),
        "{command:?} did not fail cleanly: {output:?}"
    );
    String::from_utf8(output.stderr).unwrap()
}

pub struct Daemon {
    child: Child,
    directory: TempDir,
}

impl Daemon {
    pub fn start() -> Self {
        Self::with_config("")
    }

    pub fn with_config(config: &str) -> Self {
        let directory =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir().unwrap();
        fs::write(directory.path().join("config.toml"), config).unwrap();
        Self { child: Self::launch(&directory), directory }
    }

    fn command_in(directory: &TempDir) -> Command {
        let mut command = Command::new(binary("rocprofsysd"));
        command.current_dir(directory).args([
            "--config",
            "config.toml",
            "--socket",
            "socket",
            "--state-dir",
            "state",
        ]);
        command
    }

    fn launch(directory: &TempDir) -> Child {
        let log = directory.path().join("log");
        let mut child =
            Self::command_in(directory).stderr(File::create(&log).unwrap()).spawn().unwrap();
        eventually("the daemon's socket", || {
            assert!(
                child.try_wait().unwrap().is_none(),
                "the daemon ended: {}",
                fs::read_to_string(&log).unwrap()
            );
            UnixStream::connect(directory.path().join("socket")).ok()
        });
        child
    }

    /// The command that started it.
    pub fn own_command(&self) -> Command {
        Self::command_in(&self.directory)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// For a gRPC client.
    pub fn address(&self) -> String {
        format!("unix://{}", self.path("socket").display())
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn end(&mut self, signal: Signal) -> std::process::ExitStatus {
        self.signal(signal);
        self.child.wait().unwrap()
    }

    pub fn restart(&mut self) {
        self.child = Self::launch(&self.directory);
    }

    pub fn command(&self, line: &str) -> Command {
        ctl(&format!("--socket {} {line}", self.path("socket").display()))
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        json_of(&mut self.command(&format!("--json {line}")))
    }

    #[track_caller]
    pub fn text(&self, line: &str) -> String {
        output_of(&mut self.command(line))
    }

    #[track_caller]
    pub fn failure(&self, line: &str) -> String {
        failure(&mut self.command(line))
    }

    #[track_caller]
    pub fn session(&self, line: &str) -> Session<'_> {
        Session { daemon: self, id: self.json(&format!("start {line}"))["session"].number() }
    }

    #[track_caller]
    pub fn attach(&self, workload: &Workload, options: &str) -> Session<'_> {
        self.session(&format!("--pid {} {options}", workload.pid()))
    }

    /// Traces one step of a workload. Gives what it said, and the report.
    #[track_caller]
    pub fn trace(&self, workload: &mut Workload, options: &str) -> (Value, Value) {
        let session = self.attach(workload, options);
        (workload.step(), session.stop())
    }

    /// How many uprobe sites it has defined in the kernel.
    pub fn defined_probes(&self) -> usize {
        let script = "mount -t tracefs tracefs /sys/kernel/tracing 2>/dev/null; cat /sys/kernel/tracing/uprobe_events";
        let listing =
            Command::new("unshare").args(["--mount", "sh", "-c", script]).output().unwrap();
        assert!(listing.status.success(), "{listing:?}");
        String::from_utf8_lossy(&listing.stdout)
            .matches(&format!(":rocprofsys_{}_", self.pid()))
            .count()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if self.child.try_wait().is_ok_and(|status| status.is_none()) {
            self.signal(Signal::CONT);
            self.end(Signal::TERM);
        }
        if std::thread::panicking() {
            eprintln!(
                "the daemon's log:\n{}",
                fs::read_to_string(self.path("log")).unwrap_or_default()
            );
        }
    }
}

pub struct Session<'a> {
    daemon: &'a Daemon,
    pub id: u64,
}

impl Session<'_> {
    /// Runs a command on this session, such as `set --domain cond`.
    #[track_caller]
    pub fn json(&self, command: &str) -> Value {
        self.daemon.json(&format!("{command} {}", self.id))
    }

    #[track_caller]
    pub fn stop(&self) -> Value {
        self.json("stop")
    }

    #[track_caller]
    pub fn report(&self) -> Value {
        self.json("report")
    }

    #[track_caller]
    pub fn export(&self, format: &str) -> PathBuf {
        let path = self.daemon.path(&format!("{}.{format}", self.id));
        self.json(&format!("export --format {format} --output {}", path.display()));
        path
    }
}
