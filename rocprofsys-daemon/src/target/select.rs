//! From a target, as a client names it, to process ids.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use rocprofsys_common::access::Client;
use rocprofsys_proto::target::Kind;

use super::census::{Census, Entry, file};
use super::process::status_numbers;
use super::workload::{cgroup_paths, from_cgroups, is_sluid};
use crate::refusal::{Refusal, refuse};

/// The processes that a target names, without their descendants.
pub struct Selector {
    pub kind: Kind,
    client: Client,
    /// Only processes below this cgroup are this daemon's to trace.
    cgroup_root: String,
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
        let is_named = |entry: &&Entry| match &self.kind {
            Kind::Pid(pid) => entry.pid == *pid,
            _ if !self.client.may_read(entry.owner) => false,
            Kind::Uid(uid) => entry.owner == *uid,
            Kind::All(_) => true,
            Kind::Cgroup(path) => is_below(entry.pid, path),
            Kind::Job(job) => !entry.is_slurmstepd && is_in_job(entry.pid, job, sluid.as_deref()),
        };
        let named = census.entries().filter(is_named).map(|entry| entry.pid);
        named.filter(|&pid| is_below(pid, &self.cgroup_root)).collect()
    }

    pub fn nothing_found(&self) -> anyhow::Error {
        let text = match self.kind {
            Kind::Pid(pid) if !is_below(pid, &self.cgroup_root) => format!(
                "process {pid} is outside {}, the only cgroup that this daemon traces \
                 (host.cgroup_root)",
                self.cgroup_root
            ),
            Kind::Pid(pid) => format!(
                "process {pid} has exited, is a kernel thread or is the daemon's own; check the \
                 id with `ps`"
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

fn is_below(pid: u32, root: &str) -> bool {
    root == "/" || cgroup_paths(&file(pid, "cgroup")).any(|path| Path::new(path).starts_with(root))
}

/// Where cgroups are named by SLUID and no step daemon gives the job's, the environment decides.
fn is_in_job(pid: u32, wanted: &str, sluid: Option<&str>) -> bool {
    let job = from_cgroups(&file(pid, "cgroup")).job;
    let claims_it = || {
        let claim = format!("SLURM_JOB_ID={wanted}");
        file(pid, "environ").split('\0').any(|variable| variable == claim)
    };
    job == wanted || is_sluid(&job) && sluid.map_or_else(claims_it, |sluid| sluid == job)
}

/// Our number for the process that a client calls `pid`.
fn find_process(pid: u32, client_pid: Option<u32>) -> Result<u32> {
    let namespace = |pid: u32| fs::metadata(format!("/proc/{pid}/ns/pid")).ok().map(|ns| ns.ino());
    let ours = namespace(std::process::id());
    let found = match client_pid.map(namespace).filter(|&theirs| theirs != ours) {
        None => Some(pid),
        Some(theirs) => Census::take().entries().map(|entry| entry.pid).find(|&candidate| {
            status_numbers(&file(candidate, "status"), "NSpid").last() == Some(pid.into())
                && namespace(candidate) == theirs
        }),
    };
    let leader = found.and_then(|found| status_numbers(&file(found, "status"), "Tgid").next());
    match leader.map(|leader| leader as u32) {
        Some(leader) if found == Some(leader) => Ok(leader),
        Some(leader) => refuse!(Invalid, "{pid} is a thread; give the id of its process, {leader}"),
        None => refuse!(
            NotFound,
            "no process has the id {pid}; it may have exited. Check the id with `ps`"
        ),
    }
}
