//! Private mounts.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags};

/// Mounts a kernel file system where only this descriptor reaches it, so the host's mounts stay
/// as they are.
pub fn mount_privately(kind: &str) -> Result<OwnedFd> {
    let mount = || {
        let context = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
        rustix::mount::fsconfig_create(&context)?;
        rustix::mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
    };
    mount()
        .with_context(|| format!("cannot mount {kind}, which takes root and a kernel that has it"))
}
