//! Offsets into the running kernel's structures. Rust BPF has no CO-RE, so the daemon reads them
//! from BTF and hands them to the probes as constants.

use crate::record;

/// Stands for a field that this kernel does not have.
pub const ABSENT: u32 = u32::MAX;

record! {
    pub struct Layout {
        pub task_state: u32,
        pub task_flags: u32,
        pub task_tid: u32,
        pub task_pid: u32,
        pub task_parent: u32,
        pub task_name: u32,
        pub task_cpu: u32,
        pub task_started: u32,
        pub task_cpu_ns: u32,
        pub task_sleeps: u32,
        pub task_handle: u32,
        pub task_seccomp_mode: u32,
        pub task_ids: u32,
        pub task_signal: u32,
        pub task_cred: u32,
        pub task_mm: u32,
        /// Where dumpability lives in newer kernels. Older ones keep it in the mm's flags.
        pub task_exec_state: u32,
        pub dumpable: u32,
        pub mm_code: [u32; 2],
        pub signal_live_threads: u32,
        pub ids_level: u32,
        pub ids_numbers: u32,
        pub cred_uids: [u32; 3],
        pub cred_gids: [u32; 3],
        pub cred_capabilities: u32,
        pub cred_namespace: u32,
        pub namespace_level: u32,
        pub namespace_owner: u32,
        /// The index of `reason` among the arguments of `mm_migrate_pages`.
        pub migrate_reason: u32,
    }
}
