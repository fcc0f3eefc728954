//! Uprobes in groups: many sites appended to one tracefs event.
//!
//! Closing an event waits for RCU, so one for each site would make a stop take seconds. Unlike a
//! `uprobe_multi` link, a group works before Linux 6.6 and is inherited across `fork`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use aya_obj::generated::{
    bpf_attach_type, bpf_attr, bpf_cmd, perf_event_attr, perf_sw_ids, perf_type_id,
};
use itertools::Itertools;
use rustix::fs::{Mode, OFlags};

use super::object::mount_privately;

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

struct Definition(String);

impl Definition {
    fn new<'a>(kind: char, sites: impl IntoIterator<Item = (&'a File, u64)>) -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let owner = owner_name(std::process::id()).context("cannot read /proc/self/stat")?;
        let definition = Self(format!("{owner}/g{}", NEXT.fetch_add(1, Ordering::Relaxed)));
        let line = |(file, offset): (&File, u64)| {
            format!("{kind}:{} /proc/self/fd/{}:{offset:#x}\n", definition.0, file.as_raw_fd())
        };
        command(&sites.into_iter().map(line).join(""))?;
        Ok(definition)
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

pub struct Group {
    /// The program's link, which keeps the first event open. It must close before the definition.
    link: OnceLock<OwnedFd>,
    definition: Definition,
    event_id: u64,
    cookie: u64,
}

/// Keeps a group's breakpoints in one process, and in the tasks that its thread makes from now on.
pub struct Anchor {
    _event: OwnedFd,
    _group: Arc<Group>,
}

impl Group {
    pub fn new<'a>(
        sites: impl IntoIterator<Item = (&'a File, u64)>,
        returns: bool,
        cookie: u64,
    ) -> Result<Arc<Self>> {
        let definition = Definition::new(if returns { 'r' } else { 'p' }, sites)
            .context("cannot define the uprobes")?;
        let event_id = read_tracefs(&format!("events/{}/id", definition.0))?.trim().parse()?;
        Ok(Arc::new(Self { link: OnceLock::new(), definition, event_id, cookie }))
    }

    pub(super) fn anchor(self: &Arc<Self>, tid: u32, program: BorrowedFd) -> Result<Anchor> {
        let open = |inherit| {
            open_event(perf_type_id::PERF_TYPE_TRACEPOINT, self.event_id, tid, inherit)
                .with_context(|| format!("the kernel refused the uprobes of {}", self.definition.0))
        };
        // A program belongs to the tracefs event, so one link serves every process. The link's own
        // event is not inherited: the first copy to exit would detach the program for all.
        if self.link.get().is_none() {
            let link = link(program, &open(false)?, self.cookie)
                .context("cannot attach the uprobe program")?;
            self.link.get_or_init(|| link);
        }
        Ok(Anchor { _event: open(true)?, _group: self.clone() })
    }
}

/// Stops a thread's anchors from wandering. At a context switch the kernel may swap the events of
/// two tasks that have the same inherited set, and the first of them to exit would take the
/// other's probes with it. One event that is not inherited makes the set unlike any other.
pub fn pin_events(tid: u32) -> io::Result<OwnedFd> {
    open_event(
        perf_type_id::PERF_TYPE_SOFTWARE,
        perf_sw_ids::PERF_COUNT_SW_DUMMY as u64,
        tid,
        false,
    )
}

fn open_event(kind: perf_type_id, config: u64, tid: u32, inherit: bool) -> io::Result<OwnedFd> {
    const CLOEXEC: libc::c_ulong = 8;
    // SAFETY: the attributes are all integers.
    let mut attributes: perf_event_attr = unsafe { std::mem::zeroed() };
    (attributes.type_, attributes.config) = (kind as u32, config);
    attributes.size = size_of::<perf_event_attr>() as u32;
    // The program runs even so, and a disabled event costs nothing at a context switch.
    attributes.set_disabled(1);
    attributes.set_inherit(inherit.into());
    // SAFETY: the attributes outlive the call, which returns a new descriptor or -1.
    unsafe {
        descriptor(libc::syscall(
            libc::SYS_perf_event_open,
            &raw const attributes,
            tid,
            -1,
            -1,
            CLOEXEC,
        ))
    }
}

fn link(program: BorrowedFd, event: &OwnedFd, cookie: u64) -> io::Result<OwnedFd> {
    // SAFETY: the attributes are all integers and outlive the call, which returns a new
    // descriptor or -1.
    unsafe {
        let mut attributes: bpf_attr = std::mem::zeroed();
        let link = &mut attributes.link_create;
        link.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
        link.__bindgen_anon_2.target_fd = event.as_raw_fd() as u32;
        link.attach_type = bpf_attach_type::BPF_PERF_EVENT as u32;
        link.__bindgen_anon_3.perf_event.bpf_cookie = cookie;
        descriptor(libc::syscall(
            libc::SYS_bpf,
            bpf_cmd::BPF_LINK_CREATE,
            &raw const attributes,
            size_of::<bpf_attr>(),
        ))
    }
}

/// # Safety
/// A result other than -1 must be an open descriptor that nothing else owns.
unsafe fn descriptor(result: libc::c_long) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise.
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(unsafe { OwnedFd::from_raw_fd(result as i32) })
    }
}
