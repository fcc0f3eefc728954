//! Each sleep of a traced thread: what it waited for, for how long, and who ended it.
//!
//! An uncontended lock never reaches the scheduler, so it costs nothing here.

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::BtfTracePointContext;
use rocprofsys_common::access::denial;
use rocprofsys_common::control::{LockKey, LockTotal};
use rocprofsys_common::event::{WAKER_PLACE, Wait, kind};
use rocprofsys_common::filter::domain;
use rocprofsys_common::task::{Clock, MUTEX_OWNER_OFFSET, state};

use crate::dispatch::{ON_SWITCH, ON_WAKING, pass_on};
use crate::kernel::{Thread, add, argument, now, opaque, read_user_value};
use crate::session::{Session, clock, lose, value};
use crate::stacks;

/// Waits that found the ring full, so that each lock's count and time stay exact.
#[map]
static LOCK_TOTALS: HashMap<LockKey, LockTotal> = HashMap::with_max_entries(1, 0);

#[btf_tracepoint(function = "sched_switch")]
pub fn on_switch(context: BtfTracePointContext) -> u32 {
    if let Some(session) = Session::get() {
        let preempted = argument::<u64>(context.as_ptr(), 0) as u8 != 0;
        let time = now();
        switch_out(session, argument(context.as_ptr(), 1), preempted, time);
        switch_in(session, argument(context.as_ptr(), 2), time);
    }
    pass_on(&context, &ON_SWITCH)
}

#[btf_tracepoint(function = "sched_waking")]
pub fn on_waking(context: BtfTracePointContext) -> u32 {
    if let Some(session) = Session::get() {
        wake(session, argument(context.as_ptr(), 0));
    }
    pass_on(&context, &ON_WAKING)
}

#[inline(always)]
fn member_clock(session: Session, thread: Thread) -> Option<&'static mut Clock> {
    if session.has_member(thread) { clock(thread) } else { None }
}

#[inline(always)]
fn switch_out(session: Session, thread: Thread, preempted: bool, time: u64) -> Option<()> {
    let clock = member_clock(session, thread)?;
    clock.spent[state::RUNNING as usize] += time.saturating_sub(clock.since);
    (clock.since, clock.state) = (time, state::RUNNABLE);
    (clock.address, clock.place, clock.owner) = (0, 0, 0);
    if preempted || !session.may_record(thread) {
        return None;
    }
    let user = thread.user();
    let syscall = user.syscall();
    clock.state = syscall.state(thread.state());
    if state::is_futex(clock.state) {
        clock.address = syscall.arguments[0];
        clock.place = stacks::note_place(session, thread, user, time, clock.address, 0);
        // A wait that times out has no waker, so the owner field is the only witness.
        if syscall.has_futex_timeout() {
            read_user_value(&mut clock.owner, clock.address + MUTEX_OWNER_OFFSET);
        }
    }
    Some(())
}

/// Runs in the waker, and may come just before the sleeper's switch-out on another CPU.
#[inline(always)]
fn wake(session: Session, sleeper: Thread) -> Option<()> {
    let clock = clock(sleeper)?;
    let time = now();
    (clock.woken, clock.waker, clock.waker_place) = (time, 0, 0);
    let waker = Thread::current();
    if !session.traces(waker) && !is_exiting_child(session, waker, sleeper) {
        return None;
    }
    // In an interrupt the current thread is a bystander, so it counts as the waker only if its
    // own system call explains the wake-up.
    let user = waker.user();
    let (waking, waiting) = (user.syscall(), sleeper.user().syscall());
    let awaited = waiting.awaited_futex();
    if let Some(address) = awaited
        && waking.wakes(&waiting, waker.pid() == sleeper.pid())
    {
        clock.waker = waker.tid();
        clock.waker_place = stacks::note_place(session, waker, user, time, address, WAKER_PLACE);
    } else if waking.exits() && (awaited.is_some() || waiting.reaps())
        || (waking.transfers() || waking.exits()) && waiting.state(1) == state::IO
    {
        clock.waker = waker.tid();
    }
    Some(())
}

/// A process has left the session by the time that its exit wakes its parent.
#[inline(always)]
fn is_exiting_child(session: Session, thread: Thread, parent: Thread) -> bool {
    thread.is_exiting()
        && thread.parent_pid() == parent.pid()
        && session.denial(thread) == denial::NONE
}

#[inline(always)]
fn switch_in(session: Session, thread: Thread, time: u64) -> Option<()> {
    let clock = member_clock(session, thread)?;
    let (state, duration) = (clock.state, time.saturating_sub(clock.since));
    let runnable = match state {
        state::RUNNABLE => duration,
        _ if clock.woken == 0 => 0,
        _ => time.saturating_sub(clock.woken).min(duration),
    };
    // Like its event, a lock's total runs until the thread has a CPU again.
    let queued = if state::is_futex(state) { 0 } else { runnable };
    clock.spent[state::RUNNABLE as usize] += queued;
    *clock.spent.get_mut(opaque(state.into()) as usize)? += duration - queued;
    (clock.since, clock.state, clock.woken) = (time, state::RUNNING, 0);

    let wanted = match state {
        state::RUNNING => false,
        state::FUTEX | state::LOCK | state::GPU => session.0.wait_events != 0,
        _ => session.0.filter.has_domain(domain::SCHED),
    };
    if !wanted || !session.may_record(thread) {
        return None;
    }
    let Clock { address, place, owner, .. } = *clock;
    let (waker, waker_place) =
        if state == state::RUNNABLE { (0, 0) } else { (clock.waker, clock.waker_place) };
    if let Some(draft) = session.begin::<Wait>(thread, time, kind::WAIT, state as u16) {
        draft.event.body = Wait { duration, runnable, address, place, waker_place, waker, owner };
        draft.submit();
    } else if state::is_futex(state) {
        add_to_total(LockKey { pid: thread.pid().into(), address }, duration);
    }
    Some(())
}

#[inline(always)]
fn add_to_total(lock: LockKey, duration: u64) {
    if LOCK_TOTALS.get_ptr(lock).is_none() {
        let _ = LOCK_TOTALS.insert(lock, LockTotal::default(), BPF_NOEXIST.into());
    }
    match value(LOCK_TOTALS.get_ptr_mut(lock)) {
        Some(total) => {
            add(&mut total.waits, 1);
            add(&mut total.wait_ns, duration);
        }
        None => lose(|losses| Some(&mut losses.lock_totals)),
    }
}
