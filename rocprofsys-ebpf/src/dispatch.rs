//! The only programs attached to the scheduler, shared by all sessions.
//!
//! They run at every context switch of the host, so a stranger costs one or two loads however
//! many sessions there are. For a member they call each of its sessions' programs in turn.

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::{Array, PerCpuArray, ProgramArray};
use aya_ebpf::programs::BtfTracePointContext;
use rocprofsys_common::control::{MAX_PIDS, MAX_SESSIONS};

use crate::kernel::{Thread, argument};
use crate::session::value;

/// For each process id, a bit for each session that traces it.
#[map]
static MEMBERS: Array<u64> = Array::with_max_entries(MAX_PIDS, BPF_F_MMAPABLE);
#[map]
pub static ON_SWITCH: ProgramArray = ProgramArray::with_max_entries(MAX_SESSIONS, 0);
#[map]
pub static ON_WAKING: ProgramArray = ProgramArray::with_max_entries(MAX_SESSIONS, 0);
/// The sessions still to be called. Both tracepoints run with interrupts off, so it is exclusive.
#[map]
static PENDING: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
pub fn members(pid: u32) -> Option<&'static mut u64> {
    value(MEMBERS.get_ptr_mut(pid))
}

#[inline(always)]
fn sessions_of(thread: Thread) -> u64 {
    members(thread.pid()).map_or(0, |sessions| *sessions)
}

#[btf_tracepoint(function = "sched_switch")]
pub fn dispatch_switch(context: BtfTracePointContext) -> u32 {
    let [previous, next] = [1, 2].map(|index| argument(context.as_ptr(), index));
    call(&context, &ON_SWITCH, sessions_of(previous) | sessions_of(next))
}

#[btf_tracepoint(function = "sched_waking")]
pub fn dispatch_waking(context: BtfTracePointContext) -> u32 {
    call(&context, &ON_WAKING, sessions_of(argument(context.as_ptr(), 0)))
}

/// Ends a session's program by handing over to the next session's.
#[inline(always)]
pub fn pass_on(context: &BtfTracePointContext, programs: &ProgramArray) -> u32 {
    call(context, programs, PENDING.get(0).map_or(0, |sessions| *sessions))
}

#[inline(always)]
fn call(context: &BtfTracePointContext, programs: &ProgramArray, sessions: u64) -> u32 {
    if sessions != 0
        && let Some(pending) = value(PENDING.get_ptr_mut(0))
    {
        *pending = sessions & (sessions - 1);
        let lowest = ((sessions & sessions.wrapping_neg()) - 1).count_ones();
        // SAFETY: every slot holds a program for this tracepoint: a session's, or one that skips.
        unsafe { programs.tail_call(context, lowest) };
    }
    0
}

/// Stands in the slots of sessions that do not watch the scheduler, to keep the chain going.
#[btf_tracepoint(function = "sched_switch")]
pub fn skip_switch(context: BtfTracePointContext) -> u32 {
    pass_on(&context, &ON_SWITCH)
}

#[btf_tracepoint(function = "sched_waking")]
pub fn skip_waking(context: BtfTracePointContext) -> u32 {
    pass_on(&context, &ON_WAKING)
}
