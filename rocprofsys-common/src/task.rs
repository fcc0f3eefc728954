//! Threads: what each is doing, and where its time has gone.

use crate::event::Registers;
use crate::record;

/// What a thread is doing. Stored in recordings, so only ever appended.
pub mod state {
    pub const RUNNING: u32 = 0;
    pub const RUNNABLE: u32 = 1;
    pub const FUTEX: u32 = 2;
    pub const GPU: u32 = 3;
    pub const IO: u32 = 4;
    pub const SLEEP: u32 = 5;
    /// A futex wait of the form that glibc's mutexes and internal locks make.
    pub const LOCK: u32 = 6;
    pub const COUNT: usize = 7;

    #[inline(always)]
    pub fn is_futex(state: u32) -> bool {
        state == FUTEX || state == LOCK
    }
}

/// Values of [`Notice::kind`].
pub mod notice {
    pub const SPAWN: u64 = 0;
    pub const EXEC: u64 = 1;
    pub const THREAD_EXIT: u64 = 2;
    pub const PROCESS_EXIT: u64 = 3;
    pub const LOADING: u64 = 4;
    pub const LOADED: u64 = 5;
}

record! {
    /// The x86-64 system call that a thread is in. The number is -1 outside one.
    pub struct Syscall {
        pub number: u64,
        pub arguments: [u64; 4],
    }

    /// A traced thread's entry in the session's thread table.
    pub struct Clock {
        pub state: u32,
        /// The thread that made this one, or 0 if it is older than the session.
        pub creator: u32,
        /// When the state began.
        pub since: u64,
        /// Nanoseconds in each finished state.
        pub spent: [u64; state::COUNT],
        pub woken: u64,
        pub address: u64,
        pub place: u64,
        pub waker_place: u64,
        pub waker: u32,
        pub owner: u32,
        pub start_routine: u64,
        /// The start routine last passed to `pthread_create`.
        pub next_routine: u64,
    }

    /// A thread at one moment. With a denial, only the time and ids are filled in.
    pub struct Task {
        pub time: u64,
        pub pid: u32,
        pub tid: u32,
        /// One of [`denial`](crate::access::denial).
        pub denial: u32,
        /// The tid in the thread's own PID namespace.
        pub local_tid: u32,
        pub parent_pid: u32,
        pub cpu: u32,
        /// The kernel's `__state`: 0 unless the thread sleeps or is stopped.
        pub kernel_state: u64,
        pub started: u64,
        pub cpu_ns: u64,
        /// Voluntary context switches. While this stands still, a sleeper has not woken.
        pub sleeps: u64,
        /// The thread pointer, which glibc and musl use as the `pthread_t`.
        pub handle: u64,
        pub name: [u8; 16],
        pub seccomp_mode: u64,
        pub registers: Registers,
        pub syscall: Syscall,
        pub clock: Clock,
    }

    /// A change in the set of threads or in their code.
    pub struct Notice {
        pub kind: u64,
        pub task: Task,
    }
}

/// Where glibc keeps the owner's tid in a `pthread_mutex_t`.
pub const MUTEX_OWNER_OFFSET: u64 = 8;

const FUTEX: u64 = 202;
const FUTEX_PRIVATE: u64 = 128;
const TASK_UNINTERRUPTIBLE: u64 = 2;
/// Bits of [`Task::kernel_state`].
pub const STOPPED_OR_TRACED: u64 = 4 | 8;

impl Clock {
    #[inline(always)]
    pub fn asleep(&self) -> u64 {
        let [_running, _runnable, futex, gpu, io, sleep, lock] = self.spent;
        futex + gpu + io + sleep + lock
    }
}

impl Syscall {
    #[inline(always)]
    fn futex_command(&self) -> Option<u64> {
        (self.number == FUTEX).then_some(self.arguments[1] & 127)
    }

    /// The futex that the call waits on: WAIT, LOCK_PI, WAIT_BITSET, WAIT_REQUEUE_PI or LOCK_PI2.
    #[inline(always)]
    pub fn awaited_futex(&self) -> Option<u64> {
        matches!(self.futex_command()?, 0 | 6 | 9 | 11 | 13).then_some(self.arguments[0])
    }

    /// WAIT for a word that says "locked, with waiters", or a wait with priority inheritance.
    #[inline(always)]
    fn waits_for_lock(&self) -> bool {
        matches!((self.futex_command(), self.arguments[2] as u32), (Some(0), 2) | (Some(6 | 13), _))
    }

    #[inline(always)]
    pub fn is_private_futex(&self) -> bool {
        self.arguments[1] & FUTEX_PRIVATE != 0
    }

    #[inline(always)]
    pub fn has_futex_timeout(&self) -> bool {
        self.arguments[3] != 0
    }

    /// Whether the call wakes the futex that `sleeper` waits on. A shared futex has another
    /// address in each process, but the same offset in its page.
    #[inline(always)]
    pub fn wakes(&self, sleeper: &Self, same_process: bool) -> bool {
        let difference = self.arguments[0] ^ sleeper.arguments[0];
        let same_futex = match self.is_private_futex() {
            true => same_process && difference == 0,
            false => difference.is_multiple_of(4096),
        };
        same_futex && matches!(self.futex_command(), Some(1 | 3 | 4 | 5 | 7 | 10 | 12))
    }

    /// Whether the call ends the thread, and so wakes whoever joins or reaps it.
    #[inline(always)]
    pub fn exits(&self) -> bool {
        matches!(self.number, 60 | 231)
    }

    /// Whether the call reads, writes, connects or closes a descriptor, and so may wake its other
    /// end.
    #[inline(always)]
    pub fn transfers(&self) -> bool {
        matches!(self.number, 0 | 1 | 3 | 19 | 20 | 40 | 42..=48 | 275 | 288 | 299 | 307)
    }

    /// Whether the call waits for a child: `wait4` or `waitid`.
    #[inline(always)]
    pub fn reaps(&self) -> bool {
        matches!(self.number, 61 | 247)
    }

    /// The [`state`] of a thread that is off its CPU in this call.
    #[inline(always)]
    pub fn state(&self, kernel_state: u64) -> u32 {
        let [first, second, ..] = self.arguments;
        match self.number {
            _ if kernel_state == 0 => state::RUNNABLE,
            _ if self.waits_for_lock() => state::LOCK,
            _ if self.awaited_futex().is_some() => state::FUTEX,
            // An ioctl of the KFD or of DRM. Console ioctls share the 'K' but carry no size.
            16 if matches!((second >> 8) as u8, b'K' | b'd') && second >> 16 != 0 => state::GPU,
            _ if kernel_state & STOPPED_OR_TRACED != 0 => state::SLEEP,
            _ if kernel_state & TASK_UNINTERRUPTIBLE != 0 => state::IO,
            // poll and select with no descriptors.
            7 | 271 if second == 0 => state::SLEEP,
            23 | 270 if first == 0 => state::SLEEP,
            // Outside any call, or sleeping, pausing or waiting for a signal or child.
            u64::MAX | 34 | 35 | 61 | 128 | 130 | 219 | 230 | 247 => state::SLEEP,
            _ => state::IO,
        }
    }
}
