//! What the monitor publishes.

use std::collections::BTreeMap;

use rocprofsys_common::task::state;
use rocprofsys_proto::Workload;

use crate::analysis::primitive::Primitive;
use crate::text::container_name;

pub const NO_JOB: &str = "none";
const MAX_JOBS: usize = 256;
const MAX_RANKS: usize = 64;
/// A job that does less work than this, in percent of one core, is doing none.
const IDLE_PERCENT: u64 = 2;

#[derive(Clone, Default)]
pub struct Totals {
    pub jobs: BTreeMap<String, Job>,
    pub cost_ns: u64,
    pub lost: u64,
}

#[derive(Clone, Default)]
pub struct Job {
    pub uid: Option<u64>,
    pub threads: usize,
    /// In the order of `PART_NAMES`.
    pub time_ns: [u64; 6],
    pub polling_ns: u64,
    pub rank_work_ns: BTreeMap<u32, u64>,
    pub stalled_ns: u64,
    pub migrated_pages: u64,
    /// These two need a GPU.
    pub gpu_pages: Option<[u64; 2]>,
    pub far_cpu_ns: Option<u64>,
    pub(super) round: Round,
}

/// A job's activity since the monitor last looked.
#[derive(Clone, Default)]
pub(super) struct Round {
    pub threads: usize,
    pub is_held_up: bool,
    work_ns: u64,
}

impl Totals {
    pub(super) fn id_for(&self, workload: &Workload) -> String {
        let ids = [&workload.job, &workload.pod, container_name(&workload.container)];
        let id = ids.into_iter().find(|id| !id.is_empty()).unwrap_or(NO_JOB);
        let has_room = self.jobs.len() < MAX_JOBS || self.jobs.contains_key(id);
        if has_room { id } else { "other" }.into()
    }

    /// A job with no threads left ends here.
    pub(super) fn end_round(&mut self, elapsed_ns: u64) {
        self.jobs.retain(|id, job| {
            let Round { threads, is_held_up, work_ns } = std::mem::take(&mut job.round);
            let is_stalled =
                is_held_up && work_ns * 100 < elapsed_ns * IDLE_PERCENT && id != NO_JOB;
            job.stalled_ns = if is_stalled { job.stalled_ns + elapsed_ns } else { 0 };
            job.threads = threads;
            threads > 0
        });
    }
}

impl Job {
    /// Adds one thread's time in each state. `polling` is what its last sample found.
    pub(super) fn add_time(
        &mut self,
        spent: [u64; state::COUNT],
        polling: Option<Primitive>,
        rank: Option<u32>,
    ) {
        let [running, runnable, futex, gpu, io, sleep, lock] = spent;
        let spinning = if polling.is_some() { running } else { 0 };
        let on_gpu = if polling == Some(Primitive::HsaSignal) { running } else { 0 };
        let parts = [running - on_gpu, runnable, lock, gpu + on_gpu, io, sleep + futex];
        for (total, ns) in self.time_ns.iter_mut().zip(parts) {
            *total += ns;
        }
        self.polling_ns += spinning - on_gpu;
        let has_room = self.rank_work_ns.len() < MAX_RANKS;
        if let Some(rank) = rank.filter(|rank| has_room || self.rank_work_ns.contains_key(rank)) {
            *self.rank_work_ns.entry(rank).or_default() += running - spinning;
        }
        self.round.work_ns += running - spinning;
        self.round.is_held_up |= spinning > 0;
    }
}
