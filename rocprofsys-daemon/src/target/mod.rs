//! The traced side: processes, their mapped files and what those files say.

mod census;
pub mod elf;
mod files;
pub mod helper;
mod library;
pub mod names;
mod patience;
mod process;
pub mod python;
mod select;
mod space;
pub mod workload;

pub use census::{Census, process_of_thread, usable_cpus};
pub use files::Identity;
pub use library::{Binary, Library};
pub use patience::Silent;
pub use process::Process;
pub use select::Selector;
pub use space::{Module, Space};

/// Keeps the calling thread from preempting a target when it wakes. Its share of a CPU is the same.
pub fn give_way() {
    // SAFETY: the parameters outlive the call. If it is refused, only the courtesy is lost.
    unsafe {
        libc::sched_setscheduler(0, libc::SCHED_BATCH, &libc::sched_param { sched_priority: 0 })
    };
}
