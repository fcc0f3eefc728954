//! Reading the kernel's structures and the target's memory.

use core::ffi::c_void;
use core::intrinsics::{AtomicOrdering::Relaxed, atomic_and, atomic_or, atomic_xadd};
use core::mem::zeroed;

use aya_ebpf::bindings::pt_regs;
use aya_ebpf::helpers::{self, generated};
use rocprofsys_common::access::Credentials;
use rocprofsys_common::event::Registers;
use rocprofsys_common::kernel::{ABSENT, Layout};
use rocprofsys_common::task::{Syscall, Task};

#[unsafe(no_mangle)]
// SAFETY: a layout is all integers.
pub static LAYOUT: Layout = unsafe { zeroed() };

/// A field of [`LAYOUT`]. The read is volatile because the loader, not the compiler, sets it.
macro_rules! layout {
    ($($field:tt)+) => {
        // SAFETY: the static is initialised and never written while a program runs.
        unsafe { (&raw const $crate::kernel::LAYOUT.$($field)+).read_volatile() }
    };
}
pub(crate) use layout;

/// A pointer whose type the verifier knows. It checks each load against BTF, and a load through
/// a bad pointer gives zero instead of faulting.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Object(*const u8);

impl Object {
    #[inline(always)]
    pub fn get<T>(self, offset: u32) -> T {
        // SAFETY: see the type.
        unsafe { self.0.add(offset as usize).cast::<T>().read_volatile() }
    }

    /// For array members, which the verifier does not let a program load directly.
    #[inline(always)]
    fn copy<T>(self, offset: u32, into: &mut T) {
        let from = self.0.wrapping_add(offset as usize).cast();
        // SAFETY: the helper checks the source, and fills exactly the destination.
        unsafe {
            generated::bpf_probe_read_kernel((&raw mut *into).cast(), size_of::<T>() as u32, from)
        };
    }

    #[inline(always)]
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    #[inline(always)]
    pub fn raw(self) -> *mut c_void {
        self.0.cast_mut().cast()
    }
}

/// The `index`th word of a tracing program's context.
#[inline(always)]
pub fn argument<T>(context: *mut c_void, index: u32) -> T {
    Object(context.cast()).get(index * 8)
}

/// A `task_struct`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Thread(Object);

impl Thread {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(Object(unsafe { generated::bpf_get_current_task_btf() }.cast()))
    }

    #[inline(always)]
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    #[inline(always)]
    pub fn pid(self) -> u32 {
        self.0.get(layout!(task_pid))
    }

    #[inline(always)]
    pub fn tid(self) -> u32 {
        self.0.get(layout!(task_tid))
    }

    #[inline(always)]
    pub fn state(self) -> u64 {
        self.0.get::<u32>(layout!(task_state)).into()
    }

    #[inline(always)]
    pub fn parent_pid(self) -> u32 {
        Self(self.0.get(layout!(task_parent))).pid()
    }

    #[inline(always)]
    pub fn is_exiting(self) -> bool {
        const PF_EXITING: u32 = 4;
        self.0.get::<u32>(layout!(task_flags)) & PF_EXITING != 0
    }

    #[inline(always)]
    pub fn process_has_ended(self) -> bool {
        self.0.get::<Object>(layout!(task_signal)).get::<u32>(layout!(signal_live_threads)) == 0
    }

    /// The bounds of the main executable's code.
    #[inline(always)]
    pub fn code(self) -> core::ops::Range<u64> {
        let mm: Object = self.0.get(layout!(task_mm));
        mm.get(layout!(mm_code[0]))..mm.get(layout!(mm_code[1]))
    }

    /// A helper call, so worth making once.
    #[inline(always)]
    pub fn user(self) -> User {
        // SAFETY: the verifier checks that this is a task, and guards loads from the result.
        User(unsafe { &*(generated::bpf_task_pt_regs(self.0.raw().cast()) as *const pt_regs) })
    }

    #[inline(always)]
    pub fn credentials(self) -> Credentials {
        let cred: Object = self.0.get(layout!(task_cred));
        let namespace: Object = cred.get(layout!(cred_namespace));
        let capabilities = layout!(cred_capabilities);
        let ids = |[a, b, c]: [u32; 3]| [cred.get(a), cred.get(b), cred.get(c)];
        Credentials {
            uids: ids([layout!(cred_uids[0]), layout!(cred_uids[1]), layout!(cred_uids[2])]),
            gids: ids([layout!(cred_gids[0]), layout!(cred_gids[1]), layout!(cred_gids[2])]),
            has_capabilities: cred.get::<u32>(capabilities) | cred.get::<u32>(capabilities + 4)
                != 0,
            namespace_owner: (namespace.get::<u32>(layout!(namespace_level)) == 1)
                .then(|| namespace.get(layout!(namespace_owner))),
            dumpable: self.is_dumpable(),
        }
    }

    #[inline(always)]
    fn is_dumpable(self) -> bool {
        let holder: Object = match layout!(task_exec_state) {
            ABSENT => self.0.get(layout!(task_mm)),
            exec_state => self.0.get(exec_state),
        };
        // A thread that has given up its memory has no such flag, and nothing left to read.
        holder.is_null() || holder.get::<u32>(layout!(dumpable)) & 3 == 1
    }

    /// Fills in what the kernel knows of the thread.
    #[inline(always)]
    pub fn describe(self, task: &mut Task) {
        const UPID_BYTES: u32 = 16;
        let ids: Object = self.0.get(layout!(task_ids));
        let level = ids.get::<u32>(layout!(ids_level)) % 64;
        let mut untyped = Object(core::ptr::null());
        self.0.copy(layout!(task_ids), &mut untyped);
        untyped.copy(layout!(ids_numbers) + level * UPID_BYTES, &mut task.local_tid);
        self.0.copy(layout!(task_name), &mut task.name);
        task.parent_pid = self.parent_pid();
        task.cpu = self.0.get(layout!(task_cpu));
        task.kernel_state = self.state();
        task.started = self.0.get(layout!(task_started));
        task.cpu_ns = self.0.get(layout!(task_cpu_ns));
        task.sleeps = self.0.get(layout!(task_sleeps));
        task.handle = self.0.get(layout!(task_handle));
        let offset = layout!(task_seccomp_mode);
        if offset != ABSENT {
            task.seccomp_mode = self.0.get::<u32>(offset).into();
        }
        let user = self.user();
        task.registers = user.registers();
        task.syscall = user.syscall();
    }
}

/// A thread's registers as it last left user space.
#[derive(Clone, Copy)]
pub struct User(&'static pt_regs);

impl User {
    #[inline(always)]
    pub fn registers(self) -> Registers {
        Registers { ip: self.0.rip, sp: self.0.rsp, bp: self.0.rbp }
    }

    #[inline(always)]
    pub fn syscall(self) -> Syscall {
        let Self(user) = self;
        Syscall { number: user.orig_rax, arguments: [user.rdi, user.rsi, user.rdx, user.r10] }
    }
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { helpers::bpf_ktime_get_ns() }
}

/// Copies up to `bytes` of the current process's memory. It never faults a page in: on failure
/// it zeroes the destination and returns false.
#[inline(always)]
pub fn read_user<T>(into: &mut T, from: u64, bytes: u64) -> bool {
    // The barrier keeps the bound on the very register that the verifier will look at.
    let bytes = opaque(bytes).min(size_of::<T>() as u64) as u32;
    // SAFETY: the helper checks the source, and writes no more than the destination holds.
    unsafe { generated::bpf_probe_read_user((&raw mut *into).cast(), bytes, from as _) == 0 }
}

#[inline(always)]
pub fn read_user_value<T>(into: &mut T, from: u64) -> bool {
    read_user(into, from, size_of::<T>() as u64)
}

#[inline(always)]
pub fn read_user_text<T>(into: &mut T, from: u64) -> bool {
    let bytes = size_of::<T>() as u32;
    // SAFETY: the helper checks the source, and writes no more than the destination holds.
    unsafe { generated::bpf_probe_read_user_str((&raw mut *into).cast(), bytes, from as _) > 0 }
}

/// Zeroes a record with one helper call. A `memset` would become a byte-by-byte subprogram.
#[inline(always)]
pub fn clear<T>(record: *mut T) -> &'static mut T {
    // SAFETY: the verifier checks the destination. A failed read zeroes it, and every record is
    // valid when zeroed.
    unsafe {
        generated::bpf_probe_read_kernel(record.cast(), size_of::<T>() as u32, core::ptr::null());
        &mut *record
    }
}

/// Makes the high bits depend on all the others.
#[inline(always)]
pub fn scramble(value: u64) -> u64 {
    value.wrapping_mul(0xf135_7aea_2e62_a9c5)
}

/// Hides a value from the optimiser.
#[inline(always)]
pub fn opaque(value: u64) -> u64 {
    // SAFETY: a local is valid to read.
    unsafe { (&raw const value).read_volatile() }
}

#[inline(always)]
pub fn add(counter: &mut u64, amount: u64) {
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_xadd::<_, _, { Relaxed }>(counter, amount) };
}

#[inline(always)]
pub fn set_bit(word: &mut u64, bit: u64, on: bool) {
    // SAFETY: a reference is valid and aligned.
    unsafe {
        match on {
            true => atomic_or::<_, _, { Relaxed }>(word, bit),
            false => atomic_and::<_, _, { Relaxed }>(word, !bit),
        }
    };
}

/// Copies a record with one helper call, for the same reason as [`clear`].
#[inline(always)]
pub fn copy_value<T>(into: &mut T, from: &T) {
    Object((&raw const *from).cast()).copy(0, into);
}
