//! Whether this kernel's uretprobes are safe in a process that may yet install a seccomp filter.
//!
//! From Linux 6.11 a uretprobe returns through a system call of its own. Until a later fix, the
//! target's filter saw that call, and could kill the target for it.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::sync::LazyLock;

use libc::{sock_filter, sock_fprog};
use rustix::process::DumpableBehavior;

use super::object::Kernel;

const SYS_URETPROBE: libc::c_long = 335;

pub fn are_safe() -> bool {
    static SAFE: LazyLock<bool> = LazyLock::new(|| {
        Kernel::get().is_ok_and(|kernel| !kernel.has_function("__x64_sys_uretprobe"))
            || filters_pass_the_call()
    });
    *SAFE
}

/// Has a child make the call under a filter that kills for any call. If the call gets through,
/// the kernel finds no uretprobe behind it and sends SIGILL instead.
fn filters_pass_the_call() -> bool {
    let trial = || {
        let code = (libc::BPF_RET | libc::BPF_K) as u16;
        let mut kill = sock_filter { code, jt: 0, jf: 0, k: libc::SECCOMP_RET_KILL_PROCESS };
        let filter = sock_fprog { len: 1, filter: &raw mut kill };
        // So that neither death leaves a core file.
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        // SAFETY: the filter outlives the first call, and the second takes no arguments.
        unsafe {
            if libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const filter) == 0
            {
                libc::syscall(SYS_URETPROBE);
            }
        }
        Err(io::Error::last_os_error())
    };
    let mut child = Command::new("/proc/self/exe");
    // SAFETY: the hook makes only system calls, which are safe between fork and exec.
    unsafe { child.pre_exec(trial) };
    child.status().is_ok_and(|status| status.signal() == Some(libc::SIGILL))
}
