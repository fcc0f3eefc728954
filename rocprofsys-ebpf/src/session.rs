//! A session's maps, and the checks that every probe makes before it records.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::macros::map;
use aya_ebpf::maps::ring_buf::RingBufEntry;
use aya_ebpf::maps::{Array, HashMap, RingBuf};
use rocprofsys_common::access::denial;
use rocprofsys_common::control::{Control, Losses};
use rocprofsys_common::event::Header;
use rocprofsys_common::task::Clock;

use crate::dispatch::members;
use crate::kernel::{Thread, add, scramble};

#[map]
static CONTROL: Array<Control> = Array::with_max_entries(1, 0);
#[map]
static LOSSES: Array<Losses> = Array::with_max_entries(1, 0);
// The loader sizes the maps that are declared with one entry or one page.
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(4096, 0);
#[map]
pub static THREADS: HashMap<u32, Clock> = HashMap::with_max_entries(1, 0);

/// A map's value. Other CPUs may hold it too: shared counters go through [`add`], and a thread's
/// clock changes only under its run queue's lock or in the thread itself.
#[inline(always)]
pub fn value<T>(entry: Option<*mut T>) -> Option<&'static mut T> {
    // SAFETY: RCU keeps a map's value valid while the program runs.
    entry.map(|entry| unsafe { &mut *entry })
}

#[inline(always)]
pub fn clock(thread: Thread) -> Option<&'static mut Clock> {
    value(THREADS.get_ptr_mut(thread.tid()))
}

#[inline(always)]
pub fn lose(counter: impl FnOnce(&mut Losses) -> Option<&mut u64>) {
    if let Some(counter) = value(LOSSES.get_ptr_mut(0)).and_then(counter) {
        add(counter, 1);
    }
}

#[repr(C)]
pub struct Event<Body> {
    pub header: Header,
    pub body: Body,
}

#[derive(Clone, Copy)]
pub struct Session(pub &'static Control);

impl Session {
    #[inline(always)]
    pub fn get() -> Option<Self> {
        CONTROL.get(0).map(Self)
    }

    #[inline(always)]
    pub fn has_member(self, thread: Thread) -> bool {
        members(thread.pid()).is_some_and(|sessions| *sessions & self.0.member_bit != 0)
    }

    #[inline(always)]
    pub fn denial(self, thread: Thread) -> u32 {
        self.0.client.denial(
            #[inline(always)]
            || thread.credentials(),
        )
    }

    /// Credentials change without warning, so they are checked at every event.
    #[inline(always)]
    pub fn may_record(self, thread: Thread) -> bool {
        let allowed = self.denial(thread) == denial::NONE;
        if !allowed {
            lose(|losses| Some(&mut losses.denied));
        }
        allowed
    }

    #[inline(always)]
    pub fn traces(self, thread: Thread) -> bool {
        self.has_member(thread) && self.may_record(thread)
    }

    /// Reserves an event and fills in its header, or counts it as lost. The caller must write
    /// the whole body.
    #[inline(always)]
    pub fn begin<Body>(
        self,
        thread: Thread,
        time: u64,
        kind: u8,
        code: u16,
    ) -> Option<Draft<Body>> {
        let Some(mut entry) = EVENTS.reserve::<Event<Body>>(0) else {
            lose(|losses| losses.events.get_mut(usize::from(kind)));
            return None;
        };
        let (pid, tid, words) = (thread.pid(), thread.tid(), size_of::<Body>() as u32 / 8);
        // SAFETY: the reservation has the event's size and alignment, and any bytes are valid
        // for its integers.
        let event = unsafe { &mut *entry.as_mut_ptr() };
        event.header = Header { time, pid, tid, code, kind, flags: 0, words };
        Some(Draft { event, entry, session: self })
    }
}

pub struct Draft<Body: 'static> {
    pub event: &'static mut Event<Body>,
    entry: RingBufEntry<Event<Body>>,
    session: Session,
}

impl<Body> Draft<Body> {
    /// The daemon drains the ring on a timer, so only the events that take it past the threshold
    /// pay for an interrupt.
    #[inline(always)]
    pub fn submit(self) {
        const WAKEUP_WINDOW: u64 = 16384;
        // So many small events fit in the window that one in eight will do for looking.
        let looks = size_of::<Event<Body>>() > 128 || scramble(self.event.header.time) >> 61 == 0;
        let excess =
            || EVENTS.query(BPF_RB_AVAIL_DATA.into()).wrapping_sub(self.session.0.wakeup_bytes);
        let wakes = looks && excess() < WAKEUP_WINDOW;
        let wakeup = if wakes { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
        self.entry.submit(wakeup.into());
    }
}
