//! Uprobes in groups: many sites appended to one tracefs event.
//!
//! Closing an event waits for RCU, so one for each site would make a stop take seconds. Unlike a
//! `uprobe_multi` link, a group works before Linux 6.6 and is inherited across `fork`.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow};
use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, perf_event_attr, perf_type_id};
use itertools::Itertools;
use parking_lot::Mutex;

use super::lease::Lease;
use super::tracefs::Definition;
pub use super::tracefs::{is_same_file, sweep};
use crate::target::Identity;

const MAX_SPARES: usize = 64;

/// The kernel holds a lock while it waits to close an event, and a traced process needs that lock
/// to start or end a thread. So while any group is in use, the events of finished ones are kept,
/// with no program and no breakpoints, for the next group with the same sites.
static POOL: Mutex<Pool> = Mutex::new(Pool { in_use: 0, spare: Vec::new() });

struct Pool {
    in_use: usize,
    spare: Vec<Registration>,
}

/// Whether they are uretprobes, and each site's file and offset.
type Sites = (bool, BTreeSet<(Identity, u64)>);

struct Registration {
    sites: Sites,
    event_id: u64,
    /// Carries the program. It belongs to a thread that has exited, so it sets no breakpoint, and
    /// nothing inherits it: the first copy to exit would detach the program for all.
    holder: OwnedFd,
    _definition: Definition,
}

pub struct Group {
    link: OnceLock<OwnedFd>,
    registration: Option<Registration>,
    pub cookie: u64,
    leases: Vec<Lease>,
}

/// Keeps a group's breakpoints in one process, and in the tasks that its thread makes from now on.
pub struct Anchor {
    _event: OwnedFd,
    /// At a context switch the kernel may swap the events of two tasks that have the same inherited
    /// set, and the first of them to exit would take the other's probes with it. One event that is
    /// not inherited makes the set unlike any other.
    _pin: OwnedFd,
    _group: Arc<Group>,
}

impl Registration {
    fn obtain(files: Vec<(&File, u64)>, returns: bool) -> Result<Self> {
        let identify =
            |&(file, offset): &(&File, u64)| Identity::of(file).map(|identity| (identity, offset));
        let sites: Sites = (returns, files.iter().map(identify).try_collect()?);
        if let Some(spare) = POOL.lock().spare.extract_if(.., |spare| spare.sites == sites).next() {
            return Ok(spare);
        }
        // The kernel remembers a site's instruction for as long as any event has it.
        let is_outdated =
            |(old, _): &(Identity, u64)| sites.1.iter().any(|(new, _)| new.replaces(old));
        let outdated = POOL
            .lock()
            .spare
            .extract_if(.., |spare| spare.sites.1.iter().any(is_outdated))
            .collect_vec();
        drop(outdated);
        let definition = Definition::new(if returns { 'r' } else { 'p' }, files)
            .context("cannot define the uprobes")?;
        let event_id = definition.event_id()?;
        let opener = std::thread::spawn(move || open_event(event_id, Reach::Nobody));
        let holder = opener
            .join()
            .map_err(|_| anyhow!("a thread panicked"))?
            .context("the kernel refused the uprobes")?;
        Ok(Self { sites, event_id, holder, _definition: definition })
    }
}

impl Group {
    pub fn new<'a>(
        sites: impl IntoIterator<Item = (&'a File, u64)>,
        returns: bool,
        cookie: u64,
    ) -> Result<Arc<Self>> {
        let sites = Vec::from_iter(sites);
        let leases = sites
            .iter()
            .map(|(file, _)| *file)
            .unique_by(|file| file.as_raw_fd())
            .flat_map(Lease::take)
            .collect();
        let registration = Some(Registration::obtain(sites, returns)?);
        POOL.lock().in_use += 1;
        Ok(Arc::new(Self { link: OnceLock::new(), registration, cookie, leases }))
    }

    pub fn has_a_writer_waiting(&self) -> bool {
        self.leases.iter().any(Lease::is_wanted_back)
    }

    pub(super) fn anchor(self: &Arc<Self>, tid: u32, program: BorrowedFd) -> Result<Anchor> {
        let Registration { holder, event_id, .. } =
            self.registration.as_ref().context("the group is closed")?;
        // A program belongs to the tracefs event, so one link serves every process.
        if self.link.get().is_none() {
            let link =
                link(program, holder, self.cookie).context("cannot attach the uprobe program")?;
            self.link.get_or_init(|| link);
        }
        let open = |reach| open_event(*event_id, reach).context("the kernel refused the uprobes");
        Ok(Anchor {
            _pin: open(Reach::Thread(tid))?,
            _event: open(Reach::ThreadAndNewTasks(tid))?,
            _group: self.clone(),
        })
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        drop(self.link.take());
        let mut pool = POOL.lock();
        pool.in_use -= 1;
        pool.spare.extend(self.registration.take());
        drop(pool);
        while let Some(surplus) = take_surplus() {
            drop(surplus);
        }
    }
}

fn take_surplus() -> Option<Registration> {
    let mut pool = POOL.lock();
    (pool.spare.len() > if pool.in_use == 0 { 0 } else { MAX_SPARES }).then(|| pool.spare.remove(0))
}

#[derive(PartialEq)]
enum Reach {
    Thread(u32),
    ThreadAndNewTasks(u32),
    /// The calling thread, but only after an `exec` that it will never make.
    Nobody,
}

fn open_event(event_id: u64, reach: Reach) -> io::Result<OwnedFd> {
    const CLOEXEC: libc::c_ulong = 8;
    // SAFETY: the attributes are all integers.
    let mut attributes: perf_event_attr = unsafe { std::mem::zeroed() };
    attributes.type_ = perf_type_id::PERF_TYPE_TRACEPOINT as u32;
    attributes.config = event_id;
    attributes.size = size_of::<perf_event_attr>() as u32;
    // The program runs on every CPU even if the event is disabled and bound to one, and such an
    // event costs a context switch the least.
    attributes.set_disabled(1);
    let cpu = aya::util::online_cpus().map_err(|(_, error)| error)?.pop().unwrap_or(0);
    attributes.set_inherit(matches!(reach, Reach::ThreadAndNewTasks(_)).into());
    attributes.set_enable_on_exec((reach == Reach::Nobody).into());
    let tid = if let Reach::Thread(tid) | Reach::ThreadAndNewTasks(tid) = reach { tid } else { 0 };
    // SAFETY: the attributes outlive the call, which returns a new descriptor or -1.
    unsafe {
        descriptor(libc::syscall(
            libc::SYS_perf_event_open,
            &raw const attributes,
            tid,
            cpu,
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
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        // SAFETY: the caller's promise.
        Ok(unsafe { OwnedFd::from_raw_fd(result as i32) })
    }
}
