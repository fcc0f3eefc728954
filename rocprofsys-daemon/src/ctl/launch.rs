//! Starting a program so that it misses no probe.
//!
//! The launcher holds its own child with `ptrace` while the loader maps each library, and lets go
//! for good at the program's entry point. The child's memory and environment are not touched.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result};
use nix::sys::ptrace::{self, AddressType, Options};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

pub struct Launched(Pid);

pub enum Stop {
    /// It has mapped more code.
    Mapped,
    /// Its libraries are loaded and initialised, and it is about to begin.
    Entry,
    Exited(u8),
}

impl Launched {
    /// Returns with the program held before its first instruction.
    pub fn spawn(
        program: &[OsString],
        user: Option<(u32, u32)>,
        keep_stdout: bool,
    ) -> Result<Self> {
        let mut command = Command::new(&program[0]);
        command.args(&program[1..]);
        if !keep_stdout {
            command.stdout(std::io::stderr());
        }
        if let Some((uid, gid)) = user {
            command.uid(uid).gid(gid);
        }
        // SAFETY: the hook makes one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(ptrace::traceme()?)) };
        let child =
            command.spawn().with_context(|| format!("cannot run {}", program[0].display()))?;
        let launched = Self(Pid::from_raw(child.id() as i32));
        waitpid(launched.0, None)?;
        ptrace::setoptions(
            launched.0,
            Options::PTRACE_O_TRACESYSGOOD
                | Options::PTRACE_O_TRACEEXEC
                | Options::PTRACE_O_EXITKILL,
        )?;
        launched.break_at_entry()?;
        Ok(launched)
    }

    pub fn pid(&self) -> u32 {
        self.0.as_raw() as u32
    }

    /// A debug register, unlike a planted breakpoint, does not pass to a child that is forked.
    fn break_at_entry(&self) -> Result<()> {
        let entry = procfs::process::Process::new(self.0.as_raw())?.auxv()?.remove(&libc::AT_ENTRY);
        self.set_debug_register(0, entry.context("the program has no entry point")?)?;
        self.set_debug_register(7, 1)
    }

    fn set_debug_register(&self, index: usize, value: u64) -> Result<()> {
        let offset = std::mem::offset_of!(libc::user, u_debugreg) + 8 * index;
        ptrace::write_user(self.0, offset as AddressType, value as libc::c_long)
            .context("cannot set a hardware breakpoint")
    }

    pub fn next_stop(&self) -> Result<Stop> {
        let mut signal = None;
        loop {
            ptrace::syscall(self.0, signal.take())?;
            match waitpid(self.0, None)? {
                WaitStatus::PtraceSyscall(_) => {
                    let registers = ptrace::getregs(self.0)?;
                    // On the way in, the result is always an error.
                    let has_mapped =
                        registers.orig_rax == libc::SYS_mmap as u64 && registers.rax as i64 > 0;
                    if has_mapped && registers.rdx & libc::PROT_EXEC as u64 != 0 {
                        return Ok(Stop::Mapped);
                    }
                }
                WaitStatus::PtraceEvent(..) => return self.break_at_entry().map(|()| Stop::Mapped),
                WaitStatus::Stopped(_, Signal::SIGTRAP) => return Ok(Stop::Entry),
                WaitStatus::Stopped(_, other) => signal = Some(other),
                WaitStatus::Exited(_, code) => return Ok(Stop::Exited(code as u8)),
                WaitStatus::Signaled(_, signal, _) => return Ok(Stop::Exited(128 + signal as u8)),
                _ => {}
            }
        }
    }

    pub fn release(&self) -> Result<()> {
        self.set_debug_register(7, 0)?;
        Ok(ptrace::detach(self.0, None)?)
    }

    pub fn signal(&self, signal: Signal) {
        // It may just have exited.
        let _ = nix::sys::signal::kill(self.0, signal);
    }

    /// Its exit code, or as in a shell 128 plus the signal that ended it.
    pub fn wait(&self) -> tokio::task::JoinHandle<Result<u8>> {
        let pid = rustix::process::Pid::from_raw(self.0.as_raw());
        tokio::task::spawn_blocking(move || {
            let ended = rustix::io::retry_on_intr(|| {
                rustix::process::waitpid(pid, rustix::process::WaitOptions::empty())
            })?;
            let status = ExitStatus::from_raw(ended.context("the program vanished")?.1.as_raw());
            Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
        })
    }
}
