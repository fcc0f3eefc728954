//! What sessions share: the map of who traces which process, and the scheduler programs that read
//! it. It exists only while a session does.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use anyhow::{Result, bail};
use aya::Ebpf;
use aya::maps::{Map, MapData, ProgramArray};
use aya::programs::ProgramFd;
use aya::programs::tp_btf::BtfTracePointLink;
use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;
use rocprofsys_common::access::Client;
use rocprofsys_common::control::{MAX_PIDS, MAX_SESSIONS};

use super::object::{Kernel, Sizes, skipped_runs, take_map, tracepoint};
use crate::mount::mount_privately;
use crate::refusal::refuse;

/// The kernel follows 32 tail calls, and a context switch involves two processes.
const SESSIONS_PER_PROCESS: u32 = 16;
/// Of that limit and of the slots, so that users cannot lock root out.
const KEPT_FOR_ROOT: u32 = 4;
/// For each tracepoint: its name, and the suffix of its programs' names.
pub const HOOKS: [(&str, &str); 2] = [("sched_switch", "switch"), ("sched_waking", "waking")];

struct Dispatcher {
    pins: OwnedFd,
    members: MmapRaw,
    state: Mutex<State>,
}

struct State {
    ebpf: Ebpf,
    arrays: [ProgramArray<MapData>; 2],
    taken: u64,
    listening: u64,
    links: Vec<BtfTracePointLink>,
}

/// One session's place in the dispatcher.
pub struct Slot {
    dispatcher: Arc<Dispatcher>,
    index: u32,
    /// How far below each limit this client must stay.
    margin: u32,
    /// Every process that may be a member, unless the probes add members too.
    added: Mutex<Option<Vec<u32>>>,
    skipped_before: u64,
}

impl Dispatcher {
    fn shared() -> Result<Arc<Self>> {
        static SHARED: Mutex<Weak<Dispatcher>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock();
        if let Some(dispatcher) = shared.upgrade() {
            return Ok(dispatcher);
        }
        let pins = mount_privately("bpf")?;
        let mut ebpf = Kernel::get()?.load(&pins, &Sizes::SMALLEST)?;
        let Some(Map::Array(members)) = ebpf.map("MEMBERS") else {
            bail!("the object has no map of members")
        };
        let members = MmapOptions::new()
            .len(MAX_PIDS as usize * 8)
            .map_raw(members.fd().as_fd().as_raw_fd())?;
        let arrays = [take_map(&mut ebpf, "ON_SWITCH")?, take_map(&mut ebpf, "ON_WAKING")?];
        let state = Mutex::new(State { ebpf, arrays, taken: 0, listening: 0, links: Vec::new() });
        let dispatcher = Arc::new(Self { pins, members, state });
        *shared = Arc::downgrade(&dispatcher);
        Ok(dispatcher)
    }

    fn members(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, has this many words, lives as long as `self`, and
        // the probes too change it only atomically.
        unsafe { std::slice::from_raw_parts(self.members.as_ptr().cast(), MAX_PIDS as usize) }
    }
}

impl Slot {
    pub fn take(client: Client) -> Result<Self> {
        let margin = if client.is_root() { 0 } else { KEPT_FOR_ROOT };
        let dispatcher = Dispatcher::shared()?;
        let index = {
            let mut state = dispatcher.state.lock();
            let index = state.taken.trailing_ones();
            if state.taken.count_ones() + margin >= MAX_SESSIONS {
                refuse!(
                    OverLimit,
                    "this host already has {} sessions; stop one first",
                    state.taken.count_ones()
                );
            }
            state.taken |= 1 << index;
            index
        };
        let skipped_before = skipped_runs(&dispatcher.state.lock().ebpf);
        let added = Mutex::new(Some(Vec::new()));
        let slot = Self { dispatcher, index, margin, added, skipped_before };
        slot.listen(None)?;
        Ok(slot)
    }

    pub fn bit(&self) -> u64 {
        1 << self.index
    }

    pub fn pins(&self) -> &OwnedFd {
        &self.dispatcher.pins
    }

    pub fn expect_forks(&self) {
        *self.added.lock() = None;
    }

    pub fn skipped_runs(&self) -> u64 {
        skipped_runs(&self.dispatcher.state.lock().ebpf).saturating_sub(self.skipped_before)
    }

    pub fn has_member(&self, pid: u32) -> bool {
        self.dispatcher
            .members()
            .get(pid as usize)
            .is_some_and(|word| word.load(Ordering::SeqCst) & self.bit() != 0)
    }

    pub fn add_member(&self, pid: u32) -> Result<()> {
        let word = &self.dispatcher.members()[pid as usize];
        if (word.load(Ordering::SeqCst) & !self.bit()).count_ones() + self.margin
            >= SESSIONS_PER_PROCESS
        {
            refuse!(OverLimit, "process {pid} is already in too many sessions; stop one first");
        }
        word.fetch_or(self.bit(), Ordering::SeqCst);
        if let Some(added) = &mut *self.added.lock() {
            added.push(pid);
        }
        Ok(())
    }

    pub fn remove_member(&self, pid: u32) {
        self.dispatcher.members()[pid as usize].fetch_and(!self.bit(), Ordering::SeqCst);
    }

    pub fn remove_all_members(&self) {
        let sweep = || (0..MAX_PIDS).filter(|&pid| self.has_member(pid)).collect();
        let members = self.added.lock().as_mut().map_or_else(sweep, std::mem::take);
        members.into_iter().for_each(|pid| self.remove_member(pid));
    }

    /// Has the scheduler's events for this session's members sent to `programs`, or to nothing.
    pub fn listen(&self, programs: Option<[ProgramFd; 2]>) -> Result<()> {
        let State { ebpf, arrays, listening, links, .. } = &mut *self.dispatcher.state.lock();
        for (hook, (name, suffix)) in HOOKS.into_iter().enumerate() {
            let skip = tracepoint(ebpf, &format!("skip_{suffix}"), name)?.fd()?;
            arrays[hook].set(
                self.index,
                programs.as_ref().map_or(skip, |programs| &programs[hook]),
                0,
            )?;
        }
        *listening =
            if programs.is_some() { *listening | self.bit() } else { *listening & !self.bit() };
        if *listening == 0 {
            links.clear();
        }
        for (name, suffix) in HOOKS.iter().skip(links.len()).filter(|_| *listening != 0) {
            let program = tracepoint(ebpf, &format!("dispatch_{suffix}"), name)?;
            let link = program.attach()?;
            links.push(program.take_link(link)?);
        }
        Ok(())
    }
}

impl Drop for Slot {
    /// The session's fork probe must be gone by now, or it could add a member behind this sweep.
    fn drop(&mut self) {
        if let Err(error) = self.listen(None) {
            tracing::error!("cannot leave the scheduler dispatcher: {error:#}");
        }
        self.remove_all_members();
        self.dispatcher.state.lock().taken &= !self.bit();
    }
}
