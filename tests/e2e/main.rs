//! End-to-end tests: the real binaries, real probes and real libraries. They need root.

mod agents;
mod calls;
mod causal;
mod cluster;
mod exports;
mod faults;
mod finding_code;
mod hangs;
mod harmless;
mod hsa;
mod isolation;
mod losses;
mod real_programs;
mod sessions;
mod waits;
