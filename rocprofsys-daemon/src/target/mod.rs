//! The traced side: processes, their mapped files and what those files say.

pub mod elf;
mod files;
pub mod helper;
mod library;
pub mod names;
mod process;
pub mod python;
mod select;
mod space;
pub mod workload;

pub use library::{Binary, Library};
pub use process::Process;
pub use select::{Census, Selector, process_of_thread, usable_cpus};
pub use space::{Module, Space};
