//! From a target, as a client names it, to process ids.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use itertools::Itertools;
use rocprofsys_common::access::Client;
use rocprofsys_proto::target::Kind;

use super::process::status_numbers;
use super::workload::{cgroup_paths, from_cgroups, is_sluid};
use crate::refusal::{Refusal, refuse};

const KERNEL_THREAD: u32 = 0x0020_0000;

/// The processes that a target names, without their descendants.
pub struct Selector {
    pub kind: Kind,
    client: Client,
    /// Only processes below this cgroup are this daemon's to trace.
    cgroup_root: String,
}

/// One pass over `/proc`.
pub struct Census(Vec<Entry>);

struct Entry {
    pid: u32,
    parent: u32,
    started: u64,
    /// The effective user, or root for a process that is not dumpable.
    owner: u32,
    is_slurmstepd: bool,
}

impl Census {
    pub fn take() -> Self {
        let processes = procfs::process::all_processes().into_iter().flatten().flatten();
        let entry = |process: procfs::process::Process| {
            let stat = process.stat().ok().filter(|stat| stat.flags & KERNEL_THREAD == 0)?;
            let owner = process.open_relative("stat").ok()?.metadata().ok()?.uid();
            Some(Entry {
                pid: stat.pid as u32,
                parent: stat.ppid as u32,
                started: stat.starttime,
                owner,
                is_slurmstepd: stat.comm == "slurmstepd",
            })
        };
        // The daemon and its helpers are no one's target.
        let own = std::process::id();
        let is_own = |entry: &Entry| {
            entry.pid == own
                || entry.parent == own
                    && file(entry.pid, "cmdline").starts_with("rocprofsys-helper")
        };
        Self(
            processes
                .filter_map(entry)
                .filter(|entry| !is_own(entry))
                .sorted_by_key(|entry| entry.pid)
                .collect(),
        )
    }

    pub fn with_descendants(&self, roots: impl IntoIterator<Item = u32>) -> BTreeSet<u32> {
        let children: HashMap<_, _> =
            self.0.iter().map(|entry| (entry.parent, entry.pid)).into_group_map();
        let (mut pending, mut found) = (Vec::from_iter(roots), BTreeSet::new());
        while let Some(pid) = pending.pop() {
            if found.insert(pid) {
                pending.extend(children.get(&pid).into_iter().flatten());
            }
        }
        found
    }

    /// Whether a pid still names the process that the census found.
    pub fn is_still_there(&self, pid: u32) -> bool {
        let stat = procfs::process::Process::new(pid as i32).and_then(|process| process.stat());
        let counted =
            self.0.binary_search_by_key(&pid, |entry| entry.pid).map(|index| self.0[index].started);
        stat.is_ok_and(|stat| Ok(stat.starttime) == counted)
    }

    /// The SLUID of a job, from the title that root's `slurmstepd` gives itself.
    fn sluid_of(&self, job: &str) -> Option<String> {
        let title = format!("slurmstepd: [{job}.");
        let mut steps = self.0.iter().filter(|entry| entry.is_slurmstepd && entry.owner == 0);
        let step = steps.find(|entry| file(entry.pid, "cmdline").starts_with(&title))?;
        Some(from_cgroups(&file(step.pid, "cgroup")).job)
    }
}

impl Selector {
    /// `client_pid` is that of a local client, in whose namespace a target pid is numbered.
    pub fn new(
        kind: Kind,
        client: Client,
        client_pid: Option<u32>,
        cgroup_root: &str,
    ) -> Result<Self> {
        let kind = match kind {
            Kind::Pid(pid) => Kind::Pid(find_process(pid, client_pid)?),
            Kind::Uid(uid) if !client.may_read(uid) => {
                refuse!(Denied, "only root may trace another user's processes")
            }
            Kind::Job(job) if job.is_empty() => refuse!(Invalid, "the job id is empty"),
            Kind::Cgroup(path) => {
                let mounts = ["/sys/fs/cgroup/unified", "/sys/fs/cgroup"];
                let path =
                    mounts.iter().find_map(|mount| path.strip_prefix(mount)).unwrap_or(&path);
                Kind::Cgroup(format!("/{}", path.trim_matches('/')))
            }
            other => other,
        };
        Ok(Self { kind, client, cgroup_root: cgroup_root.into() })
    }

    /// Whether processes can join the target other than by being forked from it.
    pub fn is_open(&self) -> bool {
        !matches!(self.kind, Kind::Pid(_))
    }

    pub fn is_whole_host(&self) -> bool {
        matches!(self.kind, Kind::All(_))
    }

    pub fn roots(&self, census: &Census) -> Vec<u32> {
        let sluid = if let Kind::Job(job) = &self.kind { census.sluid_of(job) } else { None };
        let matches = |entry: &&Entry| {
            let cgroups = || file(entry.pid, "cgroup");
            let is_below = |root: &str| {
                root == "/"
                    || cgroup_paths(&cgroups())
                        .any(|path| std::path::Path::new(path).starts_with(root))
            };
            let named = match &self.kind {
                Kind::Pid(pid) => entry.pid == *pid,
                _ if !self.client.may_read(entry.owner) => false,
                Kind::Uid(uid) => entry.owner == *uid,
                Kind::All(_) => true,
                Kind::Cgroup(path) => is_below(path),
                Kind::Job(wanted) => {
                    let job = from_cgroups(&cgroups()).job;
                    let claims_it = || {
                        file(entry.pid, "environ")
                            .split('\0')
                            .contains(format!("SLURM_JOB_ID={wanted}").as_str())
                    };
                    !entry.is_slurmstepd
                        && (job == *wanted
                            || is_sluid(&job)
                                && sluid.as_ref().map_or_else(claims_it, |id| *id == job))
                }
            };
            named && is_below(&self.cgroup_root)
        };
        census.0.iter().filter(matches).map(|entry| entry.pid).collect()
    }

    pub fn nothing_found(&self) -> anyhow::Error {
        let text = match self.kind {
            Kind::Pid(pid) => format!(
                "process {pid} has exited, is a kernel thread or is the daemon's own; check the id with `ps`"
            ),
            _ => format!("{self} has no process on this host that you may trace"),
        };
        Refusal::NotFound(text).into()
    }
}

impl std::fmt::Display for Selector {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.kind {
            Kind::Pid(pid) => write!(f, "pid {pid}"),
            Kind::Cgroup(path) => write!(f, "cgroup {path}"),
            Kind::Job(job) => write!(f, "job {job}"),
            Kind::Uid(uid) => write!(f, "uid {uid}"),
            Kind::All(_) => write!(f, "the whole host"),
        }
    }
}

fn file(pid: u32, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default()).into()
}

/// A live thread's process and real user.
pub fn process_of_thread(tid: u32) -> Option<(u32, u32)> {
    let status = file(tid, "status");
    let field = |name| status_numbers(&status, name).next().map(|number| number as u32);
    field("Tgid").zip(field("Uid")).filter(|_| !status.contains("\nState:\tZ"))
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

fn find_process(pid: u32, client_pid: Option<u32>) -> Result<u32> {
    let namespace = |pid: u32| {
        fs::metadata(format!("/proc/{pid}/ns/pid")).map(|namespace| namespace.ino()).ok()
    };
    let theirs =
        client_pid.map(namespace).filter(|&theirs| theirs != namespace(std::process::id()));
    let is_it = |&candidate: &u32| {
        theirs == Some(namespace(candidate))
            && status_numbers(&file(candidate, "status"), "NSpid").last() == Some(pid.into())
    };
    let found = if theirs.is_some() {
        Census::take().0.iter().map(|entry| entry.pid).find(is_it)
    } else {
        Some(pid)
    };
    match found.and_then(|found| {
        Some((found, status_numbers(&file(found, "status"), "Tgid").next()? as u32))
    }) {
        Some((found, leader)) if found == leader => Ok(found),
        Some((_, leader)) => {
            refuse!(Invalid, "{pid} is a thread; give the id of its process, {leader}")
        }
        None => refuse!(
            NotFound,
            "no process has the id {pid}; it may have exited. Check the id with `ps`"
        ),
    }
}
