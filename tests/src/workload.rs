//! A running workload, stepped by lines on its input (see `workloads/workload.h`).

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};

use serde_json::Value;

use crate::{WORKLOADS, eventually};

/// The command for a line such as `hangs deadlock`.
pub fn workload(line: &str) -> Command {
    let mut words = line.split(' ');
    let mut command = Command::new(format!("{WORKLOADS}/{}", words.next().unwrap()));
    command.args(words);
    command
}

/// The same command as another user, who need not be able to reach the checkout.
pub fn as_user(command: &Command, uid: u32) -> Command {
    let program = File::open(command.get_program()).unwrap();
    let mut copy = Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()));
    copy.arg0(command.get_program()).args(command.get_args()).uid(uid).gid(uid).current_dir("/");
    // The descriptor must outlive the command.
    let _ = program.into_raw_fd();
    copy
}

pub struct Workload {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Workload {
    pub fn start(line: &str) -> Self {
        Self::spawn(&mut workload(line))
    }

    /// Returns once it is ready.
    pub fn spawn(command: &mut Command) -> Self {
        let mut started = Self::launch(command);
        assert_eq!(started.read_line(), "ready");
        started
    }

    /// For a program that does not say when it is ready.
    pub fn launch(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn read_line(&mut self) -> String {
        let mut line = String::new();
        assert!(
            self.output.read_line(&mut line).unwrap() > 0,
            "the workload ended: {:?}",
            self.child.wait()
        );
        line.trim_end().into()
    }

    pub fn nudge(&mut self) {
        self.child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    }

    pub fn read_json(&mut self) -> Value {
        let line = self.read_line();
        serde_json::from_str(&line).unwrap_or_else(|_| panic!("not JSON: {line}"))
    }

    /// Lets it take its next step, and gives what it says about it.
    pub fn step(&mut self) -> Value {
        self.nudge();
        self.read_json()
    }

    /// Waits until this many threads of a process sleep on a futex.
    pub fn await_blocked(pid: u64, threads: usize) {
        let is_blocked = |task: &std::fs::DirEntry| {
            std::fs::read_to_string(task.path().join("syscall"))
                .is_ok_and(|call| call.starts_with("202 "))
        };
        eventually("threads to block", || {
            let blocked = || {
                std::fs::read_dir(format!("/proc/{pid}/task"))
                    .unwrap()
                    .flatten()
                    .filter(is_blocked)
                    .count()
                    >= threads
            };
            // A barrier on the way is a futex too, so look twice.
            (blocked() && (std::thread::sleep(std::time::Duration::from_millis(50)), blocked()).1)
                .then_some(())
        });
    }

    /// Where the start of a function of its C library differs from the file.
    pub fn breakpoints_in(&self, function: &str) -> Vec<usize> {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", self.pid())).unwrap();
        let mapping = maps.lines().find(|line| line.ends_with("/libc.so.6")).unwrap();
        let path = &mapping[mapping.find('/').unwrap()..];
        let hex = |text| u64::from_str_radix(text, 16).unwrap();
        let symbols =
            String::from_utf8(Command::new("nm").args(["-D", path]).output().unwrap().stdout)
                .unwrap();
        let offset =
            hex(&symbols.lines().find(|line| line.contains(&format!(" {function}@"))).unwrap()
                [..16]);
        let read = |path: &str, at| {
            let mut bytes = [0; 32];
            File::open(path).unwrap().read_exact_at(&mut bytes, at).map(|()| bytes).unwrap()
        };
        let in_memory = read(
            &format!("/proc/{}/mem", self.pid()),
            hex(mapping.split('-').next().unwrap()) + offset,
        );
        let original = read(path, offset);
        (0..original.len()).filter(|&at| in_memory[at] != original[at]).collect()
    }

    /// Closes its input, on which it exits.
    pub fn finish(&mut self) -> ExitStatus {
        self.child.wait().unwrap()
    }
}

impl Drop for Workload {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
