//! Uprobe events as tracefs defines them. A definition outlives its process, so each is named for
//! its owner and the dead's are swept away.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use itertools::Itertools;
use rustix::fs::{Mode, OFlags};

use crate::mount::mount_privately;

const GROUP_PREFIX: &str = "rocprofsys_";

fn tracefs_file(path: &str, flags: OFlags) -> Result<File> {
    static TRACEFS: OnceLock<Result<OwnedFd, String>> = OnceLock::new();
    let mount =
        TRACEFS.get_or_init(|| mount_privately("tracefs").map_err(|error| format!("{error:#}")));
    let file = rustix::fs::openat(
        mount.as_ref().map_err(|error| anyhow!("{error}"))?,
        path,
        flags | OFlags::CLOEXEC,
        Mode::empty(),
    );
    Ok(file
        .with_context(|| {
            format!("cannot open {path} in tracefs; the kernel needs CONFIG_UPROBE_EVENTS")
        })?
        .into())
}

fn read_tracefs(path: &str) -> Result<String> {
    let mut bytes = Vec::new();
    tracefs_file(path, OFlags::RDONLY)?.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

fn command(lines: &str) -> Result<()> {
    Ok(tracefs_file("uprobe_events", OFlags::WRONLY | OFlags::APPEND)?
        .write_all(lines.as_bytes())?)
}

/// Tells the daemon that made a definition from any other that has had its pid.
fn owner_name(pid: u32) -> Option<String> {
    let stat = procfs::process::Process::new(pid as i32).ok()?.stat().ok()?;
    (stat.state != 'Z').then(|| format!("{GROUP_PREFIX}{pid}_{}", stat.starttime))
}

/// Removes the definitions that a killed daemon left. They are inert, but they hold files open.
pub fn sweep() -> Result<()> {
    let listing = read_tracefs("uprobe_events")?;
    let events = listing.lines().filter_map(|line| line.split([':', ' ']).nth(1));
    for event in events.unique() {
        let Some((group, _)) = event.split_once('/') else { continue };
        let pid =
            group.strip_prefix(GROUP_PREFIX).and_then(|rest| rest.split('_').next()?.parse().ok());
        if pid.is_some_and(|pid| owner_name(pid).as_deref() != Some(group)) {
            // Another daemon may be sweeping too.
            let _ = command(&format!("-:{event}\n"));
        }
    }
    Ok(())
}

pub struct Definition(String);

impl Definition {
    pub fn new<'a>(kind: char, sites: impl IntoIterator<Item = (&'a File, u64)>) -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let owner = owner_name(std::process::id()).context("cannot read /proc/self/stat")?;
        let definition = Self(format!("{owner}/g{}", NEXT.fetch_add(1, Ordering::Relaxed)));
        let line = |(file, offset): (&File, u64)| {
            format!("{kind}:{} /proc/self/fd/{}:{offset:#x}\n", definition.0, file.as_raw_fd())
        };
        command(&sites.into_iter().map(line).join(""))?;
        Ok(definition)
    }

    pub fn event_id(&self) -> Result<u64> {
        Ok(read_tracefs(&format!("events/{}/id", self.0))?.trim().parse()?)
    }
}

impl Drop for Definition {
    fn drop(&mut self) {
        // A helper that is just starting holds copies of our descriptors for a moment.
        for _ in 0..100 {
            match command(&format!("-:{}\n", self.0)).map_err(anyhow::Error::downcast::<io::Error>)
            {
                Err(Ok(error)) if error.kind() == io::ErrorKind::ResourceBusy => {
                    std::thread::sleep(Duration::from_millis(20))
                }
                _ => return,
            }
        }
        tracing::warn!("uprobe event {} stays defined until the next start", self.0);
    }
}

/// Whether two files are one to a uprobe, as when two overlay mounts share a lower layer. Their
/// numbers do not tell, but the kernel refuses the same site twice in one event.
pub fn is_same_file(a: &File, b: &File) -> bool {
    let defined =
        Definition::new('p', [(a, 0), (b, 0)]).map_err(anyhow::Error::downcast::<io::Error>);
    matches!(defined, Err(Ok(error)) if error.kind() == io::ErrorKind::AlreadyExists)
}
