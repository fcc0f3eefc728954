//! Opening a target's files without letting them block the daemon.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Result, ensure};
use itertools::Itertools;
use nix::unistd::{setfsgid, setfsuid};
use rocprofsys_common::access::Client;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, ResolveFlags, Statx, StatxFlags};

use super::Process;

/// Tells files apart. The change time is in it because overlayfs keeps a file's number when it
/// replaces the file beneath.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Identity {
    pub device: (u32, u32),
    pub inode: u64,
    pub size: u64,
    pub changed: (i64, u32),
    pub modified: (i64, i64),
}

/// A file that has been found but not opened, so its file system has not yet been asked anything.
pub struct Located {
    handle: OwnedFd,
    status: Statx,
}

impl Located {
    fn new(handle: OwnedFd) -> Result<Self> {
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let status = rustix::fs::statx(&handle, "", flags, StatxFlags::BASIC_STATS)?;
        ensure!(
            FileType::from_raw_mode(status.stx_mode.into()).is_file(),
            "it is not a regular file"
        );
        Ok(Self { handle, status })
    }

    /// The very file behind a mapping, even if it has been deleted or replaced.
    pub fn mapped(process: &Process, (start, end): (u64, u64)) -> Result<Self> {
        Self::new(process.locate(&format!("map_files/{start:x}-{end:x}"))?)
    }

    pub fn identity(&self) -> Identity {
        let status = &self.status;
        Identity {
            device: (status.stx_dev_major, status.stx_dev_minor),
            inode: status.stx_ino,
            size: status.stx_size,
            modified: (status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec.into()),
            changed: (status.stx_ctime.tv_sec, status.stx_ctime.tv_nsec),
        }
    }

    pub fn open(&self, allow_fuse: bool) -> Result<File> {
        ensure!(
            allow_fuse || !self.is_on_fuse()?,
            "it is on a FUSE mount, which limits.allow_fuse forbids"
        );
        Ok(File::open(format!("/proc/self/fd/{}", self.handle.as_raw_fd()))?)
    }

    /// Asking the file's own file system would be asking the one who serves it. FUSE's control
    /// file system lists every connection by device, in whatever namespace it is mounted.
    fn is_on_fuse(&self) -> Result<bool> {
        if self.status.stx_dev_major != 0
            || !std::fs::read_to_string("/proc/filesystems")?.contains("fusectl")
        {
            return Ok(false);
        }
        let connections = crate::mount::mount_privately("fusectl")?;
        Ok(rustix::fs::statat(connections, self.status.stx_dev_minor.to_string(), AtFlags::empty())
            .is_ok())
    }
}

/// The separate debug file for a build id, in the target's root or else in the host's.
pub fn debug_file(process: &Process, build_id: &[u8], allow_fuse: bool) -> Option<File> {
    let (first, rest) = build_id.split_first()?;
    let path = format!("/usr/lib/debug/.build-id/{first:02x}/{:02x}.debug", rest.iter().format(""));
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let roots = [process.locate("root").ok(), rustix::fs::open("/", flags, Mode::empty()).ok()];
    roots.iter().flatten().find_map(|root| {
        // Staying on one mount keeps the look-up itself out of file systems that a user serves.
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_XDEV;
        let found = as_client(process.client, || {
            rustix::fs::openat2(root, &path, flags, Mode::empty(), resolve)
        });
        let found = Located::new(found.ok()?).ok()?;
        let public = Mode::from_raw_mode(found.status.stx_mode.into()).contains(Mode::ROTH);
        public.then(|| found.open(allow_fuse).ok())?
    })
}

/// Has this thread reach files with the client's rights, not root's.
fn as_client<T>(client: Client, act: impl FnOnce() -> T) -> T {
    let (gid, uid) = (setfsgid(client.gid.into()), setfsuid(client.uid.into()));
    let result = act();
    setfsuid(uid);
    setfsgid(gid);
    result
}
