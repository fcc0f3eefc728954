//! The maps through which the daemon steers a session's probes and learns what they dropped.

use crate::access::Client;
use crate::event::kind;
use crate::filter::Filter;
use crate::record;

/// One bit each in the word that says which sessions trace a process.
pub const MAX_SESSIONS: u32 = 64;
/// The kernel's `PID_MAX_LIMIT`.
pub const MAX_PIDS: u32 = 1 << 22;
pub const MAX_FUNCTIONS: usize = 4096;

record! {
    pub struct Control {
        /// This session's bit in the map of members.
        pub member_bit: u64,
        pub client: Client,
        /// The average time between two stack copies at a wait. `u64::MAX` means none.
        pub stack_interval_ns: u64,
        /// A producer wakes the daemon only when the event ring holds more than this.
        pub wakeup_bytes: u64,
        /// Whether waits become events. Without them only each thread's totals are kept.
        pub wait_events: u64,
        /// When the scheduler began to be watched. A thread's state from before then is stale.
        pub epoch: u64,
        /// Whether any group of uprobes but the one with cookie 0 has ever been attached.
        pub many_groups: u64,
        pub filter: Filter,
    }

    /// Counts of what could not be delivered. Delivered plus lost is exact.
    pub struct Losses {
        pub events: [u64; kind::COUNT],
        pub notices: u64,
        /// Threads that did not fit the thread table.
        pub threads: u64,
        /// Lost waits that did not fit the table of lock totals either.
        pub lock_totals: u64,
        /// Events withheld because the client was not allowed to trace the thread at the time.
        pub denied: u64,
        pub calls: [u64; MAX_FUNCTIONS],
    }

    #[derive(Hash)]
    pub struct LockKey {
        pub pid: u64,
        pub address: u64,
    }

    /// The waits on one futex whose events were lost.
    #[derive(Default)]
    pub struct LockTotal {
        pub waits: u64,
        pub wait_ns: u64,
    }
}
