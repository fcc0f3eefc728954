//! Opening a target's files without letting them block the daemon.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;
use nix::unistd::{setfsgid, setfsuid};
use procfs::process::MMapPath;
use rocprofsys_common::access::Client;
use rustix::fs::{AtFlags, FileType, MemfdFlags, Mode, OFlags, ResolveFlags, Statx, StatxFlags};

use super::{Process, patience};
use crate::config::Limits;
use crate::mount::mount_privately;

/// Tells files apart. The change time is in it because overlayfs keeps a file's number when it
/// replaces the file beneath.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Identity {
    pub device: (u32, u32),
    pub inode: u64,
    pub size: u64,
    pub changed: (i64, u32),
    pub modified: (i64, u32),
}

impl Identity {
    pub fn of(file: impl AsFd) -> Result<Self> {
        let status = cached_status(file)?;
        Ok(Self {
            device: (status.stx_dev_major, status.stx_dev_minor),
            inode: status.stx_ino,
            size: status.stx_size,
            modified: (status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec),
            changed: (status.stx_ctime.tv_sec, status.stx_ctime.tv_nsec),
        })
    }

    /// Whether this is the same file as `old`, with other contents.
    pub fn replaces(&self, old: &Self) -> bool {
        (self.device, self.inode) == (old.device, old.inode) && self != old
    }
}

/// What the kernel already knows of a file. It asks no server.
fn cached_status(file: impl AsFd) -> Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    Ok(rustix::fs::statx(file, "", flags, StatxFlags::BASIC_STATS | StatxFlags::MNT_ID)?)
}

/// A file that has been found but not opened, so its file system has not yet been asked anything.
pub struct Located {
    handle: OwnedFd,
    status: Statx,
}

impl Located {
    fn new(handle: OwnedFd) -> Result<Self> {
        let status = cached_status(&handle)?;
        ensure!(
            FileType::from_raw_mode(status.stx_mode.into()).is_file(),
            "it is not a regular file"
        );
        Ok(Self { handle, status })
    }

    /// The very file behind a mapping, even if it has been deleted or replaced.
    pub fn mapped(process: &Process, (start, end): (u64, u64)) -> Result<Self> {
        Self::new(process.locate(format!("map_files/{start:x}-{end:x}"))?)
    }

    pub fn identity(&self) -> Result<Identity> {
        Identity::of(&self.handle)
    }

    pub fn open(self, process: &Process, limits: &Limits) -> Result<File> {
        if !limits.allow_fuse {
            self.refuse_fuse(process)?;
        }
        let source = format!("{:?}", self.identity()?);
        let path = move || format!("/proc/self/fd/{}", self.handle.as_raw_fd());
        patience::within(limits.file_time, source, move || Ok(File::open(path())))
            .map_err(|_| anyhow!("opening it took too long"))?
            .map_err(Into::into)
    }

    /// Asking the file's own file system would be asking the one who serves it. FUSE's control
    /// file system lists every connection by device, in whatever namespace it is mounted.
    fn refuse_fuse(&self, process: &Process) -> Result<()> {
        if self.status.stx_dev_major != 0
            || !std::fs::read_to_string("/proc/filesystems")?.contains("fusectl")
        {
            return Ok(());
        }
        let control = mount_privately("fusectl")?;
        let listing = std::fs::read_dir(format!("/proc/self/fd/{}", control.as_raw_fd()))?;
        let connections = listing.flatten().collect_vec();
        let device = self.status.stx_dev_minor.to_string();
        ensure!(
            connections.iter().all(|connection| connection.file_name() != *device),
            "it is on a FUSE mount, which limits.allow_fuse forbids"
        );
        // Nothing tells what an overlay rests on, and a user's may rest on any user's connection.
        let is_a_users = |connection: &std::fs::DirEntry| {
            connection.metadata().is_ok_and(|status| status.uid() != 0)
        };
        ensure!(
            !connections.iter().any(is_a_users) || !self.may_be_on_a_users_overlay(process),
            "it is on an overlay that may rest on FUSE, which limits.allow_fuse forbids"
        );
        Ok(())
    }

    /// A mount is known to be root's only if it is in a mount namespace that only root can change.
    fn may_be_on_a_users_overlay(&self, process: &Process) -> bool {
        const INITIAL_USER_NAMESPACE: u64 = 0xEFFF_FFFD;
        let id = format!("{} ", self.status.stx_mnt_id);
        process.text("mountinfo").lines().find(|line| line.starts_with(&id)).is_none_or(|mount| {
            mount.contains(" - overlay ")
                && process.namespace("user") != Some(INITIAL_USER_NAMESPACE)
        })
    }
}

/// A copy of the code that the kernel maps into every process, for its symbols and unwind tables.
pub fn vdso() -> Result<File> {
    static COPY: LazyLock<Result<File>> = LazyLock::new(|| {
        let own = Process::open(std::process::id(), std::process::id(), Client::ROOT)?;
        let map = own.maps()?.into_iter().find(|map| map.pathname == MMapPath::Vdso);
        let (start, end) = map.context("the daemon has none")?.address;
        let mut copy = File::from(rustix::fs::memfd_create("vdso", MemfdFlags::CLOEXEC)?);
        copy.write_all(&own.read(start, (end - start) as usize).unwrap_or_default())?;
        Ok(copy)
    });
    Ok(COPY.as_ref().map_err(|error| anyhow!("{error:#}"))?.try_clone()?)
}

/// The separate debug file for a build id, in the target's root or else in the host's.
pub fn debug_file(process: &Process, build_id: &[u8], limits: &Limits) -> Option<File> {
    let (first, rest) = build_id.split_first()?;
    let path = format!("/usr/lib/debug/.build-id/{first:02x}/{:02x}.debug", rest.iter().format(""));
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let roots =
        [process.locate("root".into()).ok(), rustix::fs::open("/", flags, Mode::empty()).ok()];
    roots.into_iter().flatten().find_map(|root| {
        let (client, path) = (process.client, path.clone());
        let source = format!("mount {}", cached_status(&root).ok()?.stx_mnt_id);
        let found = patience::within(patience::USUAL, source, move || {
            // Staying on the root's mount keeps the look-up out of others that a user serves.
            let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_XDEV;
            let find = || rustix::fs::openat2(root, path, flags, Mode::empty(), resolve);
            Located::new(as_client(client, find)?)
        });
        let is_public = |found: &Located| {
            Mode::from_raw_mode(found.status.stx_mode.into()).contains(Mode::ROTH)
        };
        found.ok().filter(is_public)?.open(process, limits).ok()
    })
}

/// Has this thread reach files with the client's rights, not root's.
fn as_client<T>(client: Client, act: impl FnOnce() -> T) -> T {
    let gid = setfsgid(client.gid.into());
    let uid = setfsuid(client.uid.into());
    let result = act();
    setfsuid(uid);
    setfsgid(gid);
    result
}
