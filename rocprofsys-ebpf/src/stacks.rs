//! Copies of user stacks, for the daemon to unwind.
//!
//! The kernel's own user-stack walker is never used: it needs frame pointers, and beside uprobes
//! it can panic kernels older than 6.13.

use aya_ebpf::bindings::{
    BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP, BPF_RB_RING_SIZE,
};
use aya_ebpf::macros::{map, perf_event};
use aya_ebpf::maps::{Array, RingBuf};
use aya_ebpf::programs::PerfEventContext;
use rocprofsys_common::event::{Registers, STACK_BYTES, StackCopy, WAKER_PLACE, kind};

use crate::kernel::{Thread, User, now, read_user, read_user_value, scramble};
use crate::session::{Session, lose, value};

const PAGE: usize = 4096;
const PLACE_SLOTS: u32 = 16384;
/// How many stacks may be copied in a burst before the session's rate applies.
const BURST: u64 = 256;
/// A known place is copied again after this many of the session's stack intervals.
const REVISIT: u64 = 100;

#[map]
static STACKS: RingBuf = RingBuf::with_byte_size(4096, 0);
/// When each place was last copied. A collision or a race costs only a copy more or less.
#[map]
static PLACES: Array<Visit> = Array::with_max_entries(PLACE_SLOTS, 0);
/// The time until which earlier copies have used up the session's rate.
#[map]
static SPENT_UNTIL: Array<u64> = Array::with_max_entries(1, 0);

#[repr(C)]
struct Visit {
    place: u64,
    copied: u64,
}

#[repr(C)]
struct Record {
    copy: StackCopy,
    /// The slack lets the verifier see that a page fits at any offset.
    bytes: [u8; STACK_BYTES + PAGE],
}

#[perf_event]
pub fn on_sample(_: PerfEventContext) -> u32 {
    let thread = Thread::current();
    if Session::get().is_some_and(|session| session.traces(thread))
        && !thread.is_exiting()
        && !copy(thread, thread.user().registers(), now(), 0, 0)
    {
        lose(|losses| Some(&mut losses.events[usize::from(kind::SAMPLE)]));
    }
    0
}

/// Gives a key for where the current thread waits on or wakes a futex, and copies its stack if
/// that place is new or has not been copied lately. So a rare long wait gets its own stack, and
/// a frequent one costs next to nothing.
#[inline(always)]
pub fn note_place(
    session: Session,
    thread: Thread,
    user: User,
    time: u64,
    address: u64,
    role: u64,
) -> u64 {
    let interval = session.0.stack_interval_ns;
    if interval == u64::MAX {
        return 0;
    }
    let registers = user.registers();
    let place = fingerprint(thread, registers, address) & !WAKER_PLACE | role;
    if let Some(visit) = value(PLACES.get_ptr_mut((place >> 32) as u32 % PLACE_SLOTS))
        && (visit.place != place || time > visit.copied + REVISIT * interval)
        && let Some(spent_until) = value(SPENT_UNTIL.get_ptr_mut(0))
        // Revisits leave most of the burst to new places.
        && *spent_until < time + interval * if visit.place == place { BURST / 8 } else { BURST }
        && copy(thread, registers, time, place, address)
    {
        *spent_until = time.max(*spent_until) + interval;
        *visit = Visit { place, copied: time };
    }
    place
}

/// Two callers can reach a lock at the same stack depth, so the hash also takes in the program's
/// own return addresses near the top of the stack.
#[inline(always)]
fn fingerprint(thread: Thread, registers: Registers, address: u64) -> u64 {
    let mix = |hash: u64, word: u64| scramble(hash.rotate_left(26) ^ word);
    let mut top = core::mem::MaybeUninit::<[u64; 24]>::uninit();
    read_user_value(&mut top, registers.sp);
    // SAFETY: the read fills the buffer, with zeroes if it fails.
    let top = unsafe { top.assume_init_ref() };
    let code = thread.code();
    let mut hash = mix(mix(mix(thread.pid().into(), registers.sp), registers.ip), address);
    for &word in top {
        // All ones if the word is in the code. Branches here would swamp the verifier.
        let inside = (!word.wrapping_sub(code.start) & word.wrapping_sub(code.end)) as i64 >> 63;
        hash = hash.rotate_left(7) ^ word & inside as u64;
    }
    mix(hash, 0) | 1
}

/// Copies page by page, since the stack may end before the buffer does.
#[inline(always)]
fn copy(thread: Thread, registers: Registers, time: u64, place: u64, address: u64) -> bool {
    let Some(mut entry) = STACKS.reserve::<Record>(0) else { return false };
    // SAFETY: the reservation has the record's size and alignment, and any bytes are valid for
    // it. What lies past `length` is this session's own old data, and the daemon ignores it.
    let record = unsafe { &mut *entry.as_mut_ptr() };
    let mut length = 0;
    for _ in 0..STACK_BYTES / PAGE {
        let from = registers.sp + length;
        let bytes = PAGE as u64 - from % PAGE as u64;
        let Some(page) = record.bytes[length as usize % STACK_BYTES..].first_chunk_mut::<PAGE>()
        else {
            break;
        };
        if !read_user(page, from, bytes) {
            break;
        }
        length += bytes;
    }
    let (pid, tid) = (thread.pid(), thread.tid());
    record.copy = StackCopy { time, pid, tid, place, address, registers, length };
    let filling =
        STACKS.query(BPF_RB_AVAIL_DATA.into()) > STACKS.query(BPF_RB_RING_SIZE.into()) / 4;
    entry.submit(if filling { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP }.into());
    true
}
