//! Which kind of lock a thread waits on. The futex call does not say; the user stack does.

use Primitive::*;

use crate::catalog::is_hsa_wait;
use crate::target::elf::{HOLDING_FRAME, SPIN_FRAME};

/// CPython keeps the GIL's condition variables and mutexes in this variable.
pub const GIL_VARIABLE: &str = "_PyRuntime";
/// Inlined frames included, a primitive is never further than this from the system call.
const SEARCH_DEPTH: usize = 14;

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Primitive {
    Mutex,
    Rwlock,
    /// Laid out differently from glibc's.
    RustRwlock,
    Gil,
    Spin,
    Futex,
    Condition,
    Barrier,
    Semaphore,
    Join,
    HsaSignal,
    /// A loop that polls for others, as MPI and OpenMP runtimes do.
    Poll,
}

/// Parts of function names. The first that matches a frame decides.
const SIGNS: [(&str, Primitive); 32] = [
    ("pthread_mutex_", Mutex),
    ("lll_lock_w", Mutex),
    ("lll_mutex_", Mutex),
    ("pthread_rwlock_", Rwlock),
    ("pthread_cond_", Condition),
    ("pthread_barrier_", Barrier),
    ("pthread_join", Join),
    ("pthread_clockjoin", Join),
    ("pthread_timedjoin", Join),
    ("sem_wait", Semaphore),
    ("sem_timedwait", Semaphore),
    ("sem_clockwait", Semaphore),
    ("sem_post", Semaphore),
    ("futex::Mutex", Mutex),
    ("RawMutex", Mutex),
    ("futex::RwLock", RustRwlock),
    ("RawRwLock", RustRwlock),
    ("::Condvar", Condition),
    ("GOMP_critical", Mutex),
    ("GOMP_atomic", Mutex),
    ("gomp_mutex_", Mutex),
    ("omp_set_lock", Mutex),
    ("omp_unset_lock", Mutex),
    ("omp_set_nest_lock", Mutex),
    ("omp_unset_nest_lock", Mutex),
    ("__kmp_acquire_", Mutex),
    ("GOMP_barrier", Barrier),
    ("gomp_barrier_", Barrier),
    ("gomp_team_barrier_", Barrier),
    ("absl::Mutex", Mutex),
    ("absl::CondVar", Condition),
    ("__atomic_futex_unsigned", Condition),
];
/// Frames between a primitive and the code that uses it.
const WRAPPERS: [&str; 9] = [
    "std::",
    "<std::",
    "core::",
    "<core::",
    "__gthread",
    "__glibcxx",
    "parking_lot",
    "lock_api::",
    "PyThread_",
];
const POLLERS: [&str; 7] = [
    SPIN_FRAME,
    "opal_progress",
    "MPID_Progress",
    "MPIDI_progress",
    "ucp_worker_progress",
    "__kmp_wait",
    "sched_yield",
];

fn sign(function: &str) -> Option<Primitive> {
    SIGNS.iter().find(|(part, _)| function.contains(part)).map(|&(_, kind)| kind)
}

impl Primitive {
    /// `lock_shaped` is for the futex call of a glibc mutex; `variable` holds the futex.
    pub fn of(stack: &[impl AsRef<str>], lock_shaped: bool, variable: &str) -> Self {
        match stack.iter().take(SEARCH_DEPTH).find_map(|function| sign(function.as_ref())) {
            _ if variable == GIL_VARIABLE => Gil,
            // A condition wait ends by taking its mutex back.
            Some(Condition) | None if lock_shaped => Mutex,
            Some(kind) => kind,
            None => Futex,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Mutex => "mutex",
            Rwlock | RustRwlock => "rwlock",
            Gil => "gil",
            Spin => "spin",
            Futex => "futex",
            Condition => "condition",
            Barrier => "barrier",
            Semaphore => "semaphore",
            Join => "join",
            HsaSignal => "hsa_signal",
            Poll => "poll",
        }
    }

    /// Whether waiting on it means that another thread is in the way, rather than having no work.
    pub fn is_lock(self) -> bool {
        self <= Spin
    }

    pub fn names_a_lock(name: &str) -> bool {
        [Mutex, Rwlock, Gil, Spin].iter().any(|kind| kind.name() == name)
    }

    /// The address of the object that holds a futex. Some hold two.
    pub fn object(self, futex: u64) -> u64 {
        match self {
            Rwlock => (futex & !7).wrapping_sub(8),
            RustRwlock | Condition | Barrier | Gil => futex & !7,
            _ => futex,
        }
    }

    /// A name for the object, given the variable that holds its futex at `offset`.
    pub fn variable(self, symbol: &str, offset: u64, futex: u64) -> String {
        const CONDITION_BYTES: u64 = 48;
        match offset.saturating_sub(futex.wrapping_sub(self.object(futex))) {
            _ if self == Gil => "GIL".into(),
            offset if offset == 0 || self == Condition && offset < CONDITION_BYTES => symbol.into(),
            offset => format!("{symbol}+{offset:#x}"),
        }
    }
}

/// What a stack waits for without a futex, if anything.
pub fn polled(stack: &[impl AsRef<str>]) -> Option<Primitive> {
    let functions = || stack.iter().map(AsRef::as_ref);
    if functions().flat_map(|function| function.rsplit(':').next()).any(is_hsa_wait) {
        Some(HsaSignal)
    } else if functions().any(|function| function.ends_with("pthread_spin_lock")) {
        Some(Spin)
    } else {
        let polls = |function: &str| POLLERS.iter().any(|poller| function.contains(poller));
        functions().any(polls).then_some(Poll)
    }
}

/// Whether the lock is a pthread one, which has an owner field.
pub fn is_pthread_lock(stack: &[impl AsRef<str>]) -> bool {
    let names = ["pthread_mutex_", "pthread_rwlock_", "pthread_cond_"];
    let mut near = stack
        .iter()
        .take(SEARCH_DEPTH)
        .map(AsRef::as_ref)
        .take_while(|function| !function.ends_with("_private"));
    near.any(|function| names.iter().any(|name| function.contains(name)))
}

/// The index of the frame that a programmer would call the waiter or holder: the first one
/// outside the primitive and its wrappers.
pub fn own_frame(stack: &[impl AsRef<str>]) -> usize {
    let is_waiting = |function: &str| sign(function).is_some() || polled(&[function]).is_some();
    let near = &stack[..stack.len().min(SEARCH_DEPTH)];
    let first = near.iter().position(|function| is_waiting(function.as_ref())).unwrap_or(0);
    let is_library = |function: &str| {
        is_waiting(function)
            || ["syscall", HOLDING_FRAME].contains(&function)
            || function.starts_with("libc.so")
            || WRAPPERS.iter().any(|w| function.starts_with(w))
    };
    (first..stack.len()).find(|&index| !is_library(stack[index].as_ref())).unwrap_or(first)
}

/// That frame for a sentence, such as "`flush` (io.c:88)".
pub fn describe_place(stack: &[String], sources: &[String]) -> Option<String> {
    let index = own_frame(stack);
    Some(describe_frame(stack.get(index)?, sources.get(index)?))
}

/// Neither a stripped file's name and an offset, nor lines of template arguments.
pub fn is_readable(function: &str) -> bool {
    !function.contains("+0x") && function.len() <= 80
}

pub fn describe_frame(function: &str, source: &str) -> String {
    match source.rsplit('/').next().unwrap_or_default() {
        "" => format!("`{function}`"),
        line => format!("`{function}` ({line})"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_primitive_decides() {
        let relock = ["libc.so.6+0x86000", "pthread_cond_wait", "take"];
        assert_eq!(Primitive::of(&relock, false, "queue"), Condition);
        assert_eq!(Primitive::of(&relock, true, "queue"), Mutex);
        assert_eq!(Primitive::of(&relock, false, GIL_VARIABLE), Gil);
        assert_eq!(Primitive::of(&["pthread_barrier_wait"], true, ""), Barrier);
        assert_eq!(Primitive::of(&["syscall", "my_wait"], false, ""), Futex);
    }

    #[test]
    fn wrappers_are_not_the_holder() {
        let stack = [
            "futex_wake",
            "pthread_mutex_unlock",
            "__gthread_mutex_unlock",
            "std::mutex::unlock",
            "flush",
            "main",
        ];
        assert_eq!(stack[own_frame(&stack)], "flush");
    }
}
