//! Holding off whoever would write over a probed file until its probes are out. They would
//! otherwise go into the new code at the old offsets, and corrupt it.

use std::fs::File;
use std::os::fd::AsRawFd;

const F_SETSIG: libc::c_int = 10;

pub struct Lease(File);

impl Lease {
    /// Not every file system gives leases, and none does on a file that is open for writing.
    pub fn take(file: &File) -> Option<Self> {
        let lease = Self(File::open(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?);
        // The holder asks from time to time, so the kernel's signal is one that is ignored.
        (lease.control(F_SETSIG, libc::SIGURG) == 0
            && lease.control(libc::F_SETLEASE, libc::F_RDLCK) == 0)
            .then_some(lease)
    }

    pub fn is_wanted_back(&self) -> bool {
        self.control(libc::F_GETLEASE, 0) != libc::F_RDLCK
    }

    fn control(&self, command: libc::c_int, argument: libc::c_int) -> libc::c_int {
        // SAFETY: the descriptor is open, and these commands take only an integer.
        unsafe { libc::fcntl(self.0.as_raw_fd(), command, argument) }
    }
}
