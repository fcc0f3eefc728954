//! The host's processes at one moment.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use itertools::Itertools;

use super::helper;
use super::process::{Directory, status_numbers, status_value};
use super::workload::from_cgroups;

/// The parent of all kernel threads.
const KTHREADD: u32 = 2;

/// A pass over `/proc`. Kernel threads, and the daemon with its helpers, have no entry.
pub struct Census(BTreeMap<u32, Option<Entry>>);

pub struct Entry {
    pub pid: u32,
    /// The effective user, or root for a process that is not dumpable.
    pub owner: u32,
    pub is_slurmstepd: bool,
    parent: u32,
    serial: u64,
}

impl Entry {
    /// From `status`, since `stat` waits for a process that is stuck in an `exec`.
    fn read(pid: u32) -> Option<Self> {
        let directory = Directory::open(pid).ok()?;
        let status = directory.text("status");
        let parent = status_numbers(&status, "PPid").next()? as u32;
        let is_helper =
            || parent == std::process::id() && directory.text("cmdline").starts_with(helper::NAME);
        if [pid, parent].contains(&KTHREADD) || pid == std::process::id() || is_helper() {
            return None;
        }
        let (owner, serial) = directory.owner_and_serial()?;
        let is_slurmstepd = status_value(&status, "Name") == "slurmstepd";
        Some(Self { pid, owner, is_slurmstepd, parent, serial })
    }
}

impl Census {
    pub fn take() -> Self {
        // Most of a large host's processes are kernel threads, and this spares reading them.
        let kernel_threads = file(KTHREADD, "task/2/children");
        let pids = kernel_threads.split_whitespace().flat_map(str::parse);
        let mut census = Self(pids.map(|pid| (pid, None)).collect());
        census.add_newcomers();
        census
    }

    /// True if there were any.
    pub fn add_newcomers(&mut self) -> bool {
        let before = self.0.len();
        let names = fs::read_dir("/proc").into_iter().flatten().flatten();
        for pid in names.filter_map(|name| name.file_name().to_str()?.parse().ok()) {
            self.0.entry(pid).or_insert_with(|| Entry::read(pid));
        }
        self.0.len() > before
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.0.values().flatten()
    }

    pub fn with_descendants(&self, roots: impl IntoIterator<Item = u32>) -> BTreeSet<u32> {
        let children = self.entries().map(|entry| (entry.parent, entry.pid)).into_group_map();
        let mut pending = Vec::from_iter(roots);
        let mut found = BTreeSet::new();
        while let Some(pid) = pending.pop() {
            if found.insert(pid) {
                pending.extend(children.get(&pid).into_iter().flatten());
            }
        }
        found
    }

    /// Whether a pid still names the process that the census found.
    pub fn is_still_there(&self, pid: u32) -> bool {
        let now = Directory::open(pid).ok().and_then(|directory| directory.owner_and_serial());
        now.zip(self.0.get(&pid).and_then(Option::as_ref))
            .is_some_and(|((_, serial), entry)| serial == entry.serial)
    }

    /// The SLUID of a job, from the title that root's `slurmstepd` gives itself.
    pub fn sluid_of(&self, job: &str) -> Option<String> {
        let title = format!("slurmstepd: [{job}.");
        let mut steps = self.entries().filter(|entry| entry.is_slurmstepd && entry.owner == 0);
        let step = steps.find(|entry| file(entry.pid, "cmdline").starts_with(&title))?;
        Some(from_cgroups(&file(step.pid, "cgroup")).job)
    }
}

/// A file of any process, or nothing.
pub fn file(pid: u32, name: &'static str) -> String {
    Directory::open(pid).map(|directory| directory.text(name)).unwrap_or_default()
}

/// A live thread's process and real user.
pub fn process_of_thread(tid: u32) -> Option<(u32, u32)> {
    let status = file(tid, "status");
    let field = |name| status_numbers(&status, name).next().map(|number| number as u32);
    field("Tgid").zip(field("Uid")).filter(|_| !status_value(&status, "State").starts_with('Z'))
}

/// How many CPUs these threads may run on, between them.
pub fn usable_cpus(tids: impl Iterator<Item = u32>) -> u32 {
    let sets = tids.filter_map(|tid| {
        rustix::thread::sched_getaffinity(rustix::process::Pid::from_raw(tid as i32)).ok()
    });
    let sets = sets.dedup().collect_vec();
    (0..rustix::thread::CpuSet::MAX_CPU)
        .filter(|&cpu| sets.iter().any(|set| set.is_set(cpu)))
        .count() as u32
}
