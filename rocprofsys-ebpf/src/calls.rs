//! Function calls and their returns, from uprobes.

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::pt_regs;
use aya_ebpf::helpers::generated::bpf_get_attach_cookie;
use aya_ebpf::macros::{map, uprobe};
use aya_ebpf::maps::{Array, LruHashMap, ProgramArray};
use aya_ebpf::programs::ProbeContext;
use rocprofsys_common::event::{Call, INPUT_WORDS, Inputs, OUTPUT_WORDS, Return, flag, kind};
use rocprofsys_common::site::{self, Capture, Site, role, shape};
use rocprofsys_common::task::notice;

use crate::kernel::{Thread, clear, now, opaque, read_user, read_user_text, read_user_value};
use crate::lifecycle::notify;
use crate::session::{Draft, Session, clock, lose};

#[map]
static SITES: Array<Site> = Array::with_max_entries(1, 0);
/// Calls that have not returned. The key has no thread in it, since a fiber may resume on
/// another. Calls that an exception or cancellation ended are evicted in time.
#[map]
static IN_FLIGHT: LruHashMap<Frame, Awaited> = LruHashMap::with_max_entries(1, 0);
#[map]
static NO_PROGRAMS: ProgramArray = ProgramArray::with_max_entries(1, 0);

#[repr(C)]
struct Frame {
    pid: u64,
    stack_pointer: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Awaited {
    function: u64,
    output: u64,
    output_bytes: u64,
}

#[uprobe]
pub fn on_site(context: ProbeContext) -> u32 {
    if hit(&context).is_none() {
        // Linux 6.13 and later give a large frame one stack per CPU, which a preempted uprobe
        // program would share with the next. A program that holds a tail call is exempt.
        // SAFETY: the array stays empty, so the call falls through.
        unsafe { NO_PROGRAMS.tail_call(&context, 0) };
    }
    0
}

#[inline(always)]
fn hit(context: &ProbeContext) -> Option<()> {
    let (session, thread) = (Session::get()?, Thread::current());
    if !session.traces(thread) {
        return None;
    }
    // SAFETY: a uprobe's context is the thread's registers, and the helper takes that context.
    let (registers, group) = unsafe {
        let is_needed = session.0.many_groups != 0;
        (&*context.regs, if is_needed { bpf_get_attach_cookie(context.as_ptr()) } else { 0 })
    };
    let mut frame = registers.rsp;
    if group == site::URETPROBE_COOKIE {
        frame -= 8;
    } else {
        let site = SITES.get(site::index(group as u32, registers.rip))?;
        let roles = site.roles;
        if session.0.filter.passes(site.domain.into(), site.opcode.into()) {
            enter(session, thread, site, registers);
        }
        if roles & (role::LOADING | role::LOADED) != 0 {
            let loading = roles & role::LOADING != 0;
            notify(session, if loading { notice::LOADING } else { notice::LOADED }, thread);
        }
        if roles & role::EXIT == 0 {
            return Some(());
        }
    }
    leave(session, thread, frame, registers.rax);
    Some(())
}

#[inline(always)]
fn enter(session: Session, thread: Thread, site: &Site, registers: &pt_regs) {
    let call = Entry { session, thread, site, registers };
    if site.roles & role::PLAIN_ENTRY != 0 {
        if let Some(draft) = call.begin::<u64>(kind::PLAIN_CALL) {
            draft.event.body = registers.rdi;
            draft.submit();
        }
    } else if site.roles & role::ENTRY != 0 {
        if site.roles & role::SPAWNS != 0
            && let Some(clock) = clock(thread)
        {
            clock.next_routine = registers.rdx;
        }
        call.record();
    }
}

#[repr(C)]
struct CallWithInputs(Call, Inputs);

#[derive(Clone, Copy)]
struct Entry<'a> {
    session: Session,
    thread: Thread,
    site: &'a Site,
    registers: &'a pt_regs,
}

impl Entry<'_> {
    #[inline(always)]
    fn begin<Body>(self, kind: u8) -> Option<Draft<Body>> {
        let draft = self.session.begin(self.thread, now(), kind, self.site.function);
        if draft.is_none() {
            lose(|losses| losses.calls.get_mut(usize::from(self.site.function)));
        }
        draft
    }

    #[inline(always)]
    fn record(self) -> Option<()> {
        let [first, second] = self.site.inputs;
        if first.shape == shape::NONE {
            let draft = self.begin::<Call>(kind::CALL)?;
            draft.event.header.flags = self.describe(&mut draft.event.body);
            draft.submit();
        } else {
            let draft = self.begin::<CallWithInputs>(kind::CALL)?;
            let CallWithInputs(call, inputs) = clear(&raw mut draft.event.body);
            let mut flags = self.describe(call);
            let read = match first.shape {
                shape::TEXT => read_user_text(inputs, argument(call, first.pointer())),
                _ => copy(first, call, &mut inputs.0[0]),
            };
            flags |= if read { 0 } else { flag::UNREADABLE };
            if second.shape != shape::NONE && !copy(second, call, &mut inputs.0[1]) {
                flags |= flag::UNREADABLE << 1;
            }
            draft.event.header.flags = flags;
            draft.submit();
        }
        Some(())
    }

    /// Fills in the call, notes that its return is awaited, and gives the event's flags.
    #[inline(always)]
    fn describe(self, call: &mut Call) -> u8 {
        let Self { site, registers: user, .. } = self;
        call.frame = user.rsp + u64::from(site.frame_bytes);
        call.asleep = asleep(self.thread);
        let [a, b, c, d, e, f, on_stack @ ..] = &mut call.arguments;
        (*a, *b, *c, *d, *e, *f) = (user.rdi, user.rsi, user.rdx, user.rcx, user.r8, user.r9);
        let stack_bytes = u64::from(site.arguments.saturating_sub(6)) * 8;
        for word in on_stack.iter_mut() {
            *word = opaque(0);
        }
        let readable = read_user_value(&mut call.caller, call.frame)
            & read_user(on_stack, call.frame + 8, stack_bytes);
        let mut flags = if readable { 0 } else { flag::NO_STACK };
        if site.roles & role::RETURNS != 0 {
            let frame = Frame { pid: self.thread.pid().into(), stack_pointer: call.frame };
            let awaited = Awaited {
                function: site.function.into(),
                output: argument(call, site.output.pointer()),
                output_bytes: site.output.bytes(argument(call, site.output.length())),
            };
            // If this fails the return is missed, and the report counts the call as unfinished.
            let _ = IN_FLIGHT.insert(frame, awaited, 0);
            flags |= flag::RETURNS;
        }
        flags
    }
}

#[inline(always)]
fn asleep(thread: Thread) -> u64 {
    clock(thread).map_or(0, |clock| clock.asleep())
}

#[inline(always)]
fn argument(call: &Call, index: usize) -> u64 {
    call.arguments.get(opaque(index as u64) as usize).copied().unwrap_or(0)
}

#[inline(always)]
fn copy(capture: Capture, call: &Call, into: &mut [u64; INPUT_WORDS]) -> bool {
    let mut source = [argument(call, capture.length()), argument(call, capture.pointer())];
    let bitmask = source[1];
    // A `struct bitmask` is a length and a pointer.
    if capture.shape == shape::BITMASK && !read_user_value(&mut source, bitmask) {
        return false;
    }
    read_user(into, source[1], capture.bytes(source[0]))
}

#[repr(C)]
struct ReturnWithArray {
    frame: u64,
    result: u64,
    asleep: u64,
    output: [u64; OUTPUT_WORDS],
}

#[inline(always)]
fn leave(session: Session, thread: Thread, frame: u64, result: u64) -> Option<()> {
    let key = Frame { pid: thread.pid().into(), stack_pointer: frame };
    // SAFETY: the value is copied at once, and only the owner of this frame changes it.
    let Awaited { function, output, output_bytes } = unsafe { *IN_FLIGHT.get(&key)? };
    let _ = IN_FLIGHT.remove(&key);
    let unreadable = |read: bool| if read { 0 } else { flag::UNREADABLE };
    if output_bytes <= 8 {
        let draft = session.begin::<Return>(thread, now(), kind::RETURN, function as u16)?;
        draft.event.body = Return { frame, result, asleep: asleep(thread), output: 0 };
        let read = read_user(&mut draft.event.body.output, output, output_bytes);
        draft.event.header.flags = unreadable(read);
        draft.submit();
    } else {
        let draft =
            session.begin::<ReturnWithArray>(thread, now(), kind::RETURN, function as u16)?;
        let body = clear(&raw mut draft.event.body);
        (body.frame, body.result, body.asleep) = (frame, result, asleep(thread));
        draft.event.header.flags = unreadable(read_user(&mut body.output, output, output_bytes));
        draft.submit();
    }
    Some(())
}
