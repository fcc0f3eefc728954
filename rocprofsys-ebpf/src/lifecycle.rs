//! Which threads a session traces: those that exist, and those that fork, exec and exit.

use core::ffi::c_void;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::{BPF_ANY, BPF_NOEXIST, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::generated::bpf_seq_write;
use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::RingBuf;
use aya_ebpf::programs::BtfTracePointContext;
use aya_log_ebpf::warn;
use rocprofsys_common::access::denial;
use rocprofsys_common::task::{Clock, Notice, Task, notice, state};

use crate::dispatch::members;
use crate::kernel::{Object, Thread, argument, clear, copy_value, now, set_bit};
use crate::session::{Session, THREADS, clock, lose};

/// Apart from the events, so that a flood of calls cannot hide a fork.
#[map]
static NOTICES: RingBuf = RingBuf::with_byte_size(4096, 0);

/// A reference, so that the clock takes no room on the stack.
#[inline(always)]
fn new_clock() -> &'static Clock {
    // SAFETY: a clock is all integers.
    static ZEROED: Clock = unsafe { core::mem::zeroed() };
    &ZEROED
}

#[btf_tracepoint(function = "sched_process_fork")]
pub fn on_fork(context: BtfTracePointContext) -> u32 {
    let Some(session) = Session::get() else { return 0 };
    let [parent, child]: [Thread; 2] = [0, 1].map(|index| argument(context.as_ptr(), index));
    let traced = session.traces(parent);
    if child.pid() == child.tid()
        && traced != session.has_member(child)
        && let Some(sessions) = members(child.pid())
    {
        set_bit(sessions, session.0.member_bit, traced);
    }
    if !traced {
        return 0;
    }
    if let Some(new) = enrol(child, state::RUNNABLE) {
        new.creator = parent.tid();
        new.start_routine = clock(parent).map_or(0, |old| core::mem::take(&mut old.next_routine));
    } else {
        warn!(&context, "thread {} does not fit the thread table", child.tid());
        lose(|losses| Some(&mut losses.threads));
    }
    notify(session, notice::SPAWN, child);
    0
}

#[btf_tracepoint(function = "sched_process_exec")]
pub fn on_exec(context: BtfTracePointContext) -> u32 {
    let (thread, old_tid): (Thread, u32) = (Thread::current(), argument(context.as_ptr(), 1));
    let Some(session) = Session::get().filter(|session| session.has_member(thread)) else {
        return 0;
    };
    // A thread other than the leader takes over the leader's id.
    if old_tid != thread.tid() {
        let _ = THREADS.remove(old_tid);
        enrol(thread, state::RUNNING);
    }
    notify(session, notice::EXEC, thread);
    if session.denial(thread) != denial::NONE {
        dismiss(session, thread);
    }
    0
}

#[btf_tracepoint(function = "sched_process_exit")]
pub fn on_exit(_: BtfTracePointContext) -> u32 {
    let thread = Thread::current();
    let Some(session) = Session::get() else { return 0 };
    // A sibling that exits at the same moment may already have ended the membership.
    let member = session.has_member(thread);
    if member || clock(thread).is_some() {
        let last = member && thread.process_has_ended();
        notify(session, if last { notice::PROCESS_EXIT } else { notice::THREAD_EXIT }, thread);
        let _ = THREADS.remove(thread.tid());
        if last {
            dismiss(session, thread);
        }
    }
    0
}

/// Lists the session's threads, and enrols those that are older than it.
#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
pub fn list_tasks(context: *mut c_void) -> u32 {
    let (meta, thread): (Object, Thread) = (argument(context, 0), argument(context, 1));
    let Some(session) = Session::get() else { return 0 };
    if thread.is_null() || !session.has_member(thread) || thread.is_exiting() {
        return 0;
    }
    if session.denial(thread) == denial::NONE {
        let _ = THREADS.insert(thread.tid(), new_clock(), BPF_NOEXIST.into());
        if let Some(clock) = clock(thread).filter(|clock| clock.since <= session.0.epoch) {
            let syscall = thread.user().syscall();
            (clock.state, clock.since) = (syscall.state(thread.state()), now());
            (clock.address, clock.place) = (syscall.awaited_futex().unwrap_or(0), 0);
        }
    }
    let mut task = core::mem::MaybeUninit::<Task>::uninit();
    let task = clear(task.as_mut_ptr());
    describe(session, thread, task);
    let output = meta.get::<Object>(0).raw().cast();
    // SAFETY: the verifier checks the file and the record. A full buffer makes the kernel retry.
    unsafe { bpf_seq_write(output, (&raw const *task).cast(), size_of::<Task>() as u32) };
    0
}

#[inline(always)]
fn dismiss(session: Session, thread: Thread) {
    if let Some(sessions) = members(thread.pid()) {
        set_bit(sessions, session.0.member_bit, false);
    }
}

#[inline(always)]
fn enrol(thread: Thread, state: u32) -> Option<&'static mut Clock> {
    THREADS.insert(thread.tid(), new_clock(), BPF_ANY.into()).ok()?;
    let new = clock(thread)?;
    (new.state, new.since) = (state, now());
    Some(new)
}

#[inline(always)]
fn describe(session: Session, thread: Thread, task: &mut Task) {
    (task.time, task.pid, task.tid) = (now(), thread.pid(), thread.tid());
    task.denial = session.denial(thread);
    if task.denial == denial::NONE {
        thread.describe(task);
        if let Some(clock) = clock(thread) {
            copy_value(&mut task.clock, clock);
        }
    }
}

#[inline(always)]
pub fn notify(session: Session, kind: u64, thread: Thread) {
    let Some(mut entry) = NOTICES.reserve::<Notice>(0) else {
        return lose(|losses| Some(&mut losses.notices));
    };
    let record = clear(entry.as_mut_ptr());
    record.kind = kind;
    describe(session, thread, &mut record.task);
    // Only news that may call for more probes is worth waking the daemon.
    let urgent =
        kind != notice::LOADING && (kind == notice::LOADED || thread.pid() == thread.tid());
    entry.submit(if urgent { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP }.into());
}
