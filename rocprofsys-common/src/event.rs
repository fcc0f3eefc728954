//! Events: a [`Header`], then 64-bit words whose meaning depends on the kind.

use crate::record;

/// Stored in recordings, so only ever appended.
pub mod kind {
    /// A call with no return to wait for. The one word is its first argument.
    pub const PLAIN_CALL: u8 = 0;
    /// The words are a [`Call`](super::Call), then any [`Inputs`](super::Inputs).
    pub const CALL: u8 = 1;
    /// The words are a [`Return`](super::Return), then any more output.
    pub const RETURN: u8 = 2;
    /// The words are a [`Wait`](super::Wait); the code is its [`state`](crate::task::state).
    pub const WAIT: u8 = 3;
    /// The words are pages moved and pages that failed; the code is the kernel's reason.
    pub const MIGRATION: u8 = 4;
    /// The one word is the id of the stack that a CPU sample found.
    pub const SAMPLE: u8 = 5;
    pub const COUNT: usize = 6;
}

pub mod flag {
    /// Shifted left by the index of the capture whose memory was not paged in.
    pub const UNREADABLE: u8 = 1;
    /// Arguments passed on the stack, or the return address, could not be read.
    pub const NO_STACK: u8 = 4;
    /// The function's exits are probed, so a return should follow.
    pub const RETURNS: u8 = 8;
}

pub const MAX_ARGUMENTS: usize = 10;
pub const INPUT_WORDS: usize = 16;
pub const OUTPUT_WORDS: usize = 512;
pub const STACK_BYTES: usize = 16 << 10;

record! {
    pub struct Header {
        /// `CLOCK_MONOTONIC`, in nanoseconds.
        pub time: u64,
        pub pid: u32,
        pub tid: u32,
        /// For calls and returns, the function's index in the session's catalogue.
        pub code: u16,
        pub kind: u8,
        pub flags: u8,
        /// How many words follow.
        pub words: u32,
    }

    pub struct Call {
        /// The stack pointer at the entry, which identifies the call until it returns.
        pub frame: u64,
        pub caller: u64,
        /// The thread's time asleep so far, if the scheduler is watched.
        pub asleep: u64,
        pub arguments: [u64; MAX_ARGUMENTS],
    }

    /// Memory that up to two arguments point at. A string may fill both halves.
    pub struct Inputs(pub [[u64; INPUT_WORDS]; 2]);

    pub struct Return {
        pub frame: u64,
        pub result: u64,
        pub asleep: u64,
        /// The first word of the output argument.
        pub output: u64,
    }

    /// One spell off the CPU, which ended at the header's time.
    pub struct Wait {
        pub duration: u64,
        /// The part of the duration after the wake-up, spent waiting for a CPU.
        pub runnable: u64,
        /// The futex, or 0.
        pub address: u64,
        /// Where the thread slept and where its waker was: the keys of [`StackCopy`]s.
        pub place: u64,
        pub waker_place: u64,
        /// 0 for a timer, a device or a thread outside the session.
        pub waker: u32,
        /// What a glibc mutex at the address had in its owner field, unchecked.
        pub owner: u32,
    }

    /// The top of a thread's user stack. Only `length` bytes follow that mean anything.
    pub struct StackCopy {
        pub time: u64,
        pub pid: u32,
        pub tid: u32,
        /// 0 for a CPU sample.
        pub place: u64,
        pub address: u64,
        pub registers: Registers,
        pub length: u64,
    }

    /// What an unwinder starts from.
    pub struct Registers {
        pub ip: u64,
        pub sp: u64,
        pub bp: u64,
    }
}

/// Marks the place of a waker, as opposed to that of a waiter.
pub const WAKER_PLACE: u64 = 1 << 63;
