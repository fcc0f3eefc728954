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
pub use library::{Binary, Library};
pub use patience::Silent;
pub use process::Process;
pub use select::Selector;
pub use space::{Module, Space};
