//! Testing what tracing needs by trying it, never by version number.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, ensure};
use itertools::Itertools;
use rocprofsys_common::access::Client;
use rocprofsys_proto::{Check, Checkup};
use rustix::thread::CapabilitySet;

use super::uprobes::Group;
use super::{Probes, Purpose};

pub fn require_privileges() -> Result<()> {
    const NEEDED: CapabilitySet = CapabilitySet::SYS_ADMIN
        .union(CapabilitySet::SYS_PTRACE)
        .union(CapabilitySet::DAC_READ_SEARCH)
        .union(CapabilitySet::SETUID)
        .union(CapabilitySet::SETGID);
    let missing = NEEDED - rustix::thread::capabilities(None)?.effective;
    let names = missing.iter_names().map(|(name, _)| format!("CAP_{name}")).join(", ");
    ensure!(missing.is_empty(), "tracing needs {names}; run rocprofsysd as root");
    const INITIAL_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
    ensure!(
        std::fs::metadata("/proc/self/ns/pid")?.ino() == INITIAL_PID_NAMESPACE,
        "the probes see the host's process ids; run rocprofsysd in the host's PID namespace"
    );
    Ok(())
}

pub fn has_failed(checkup: &Checkup) -> bool {
    checkup.checks.iter().any(|check| check.status == "failed")
}

/// Root can still trace, with a daemon embedded in the client.
pub fn examine_without_daemon(sysfs: &Path, unreachable: &anyhow::Error) -> Checkup {
    let mut checkup = examine(sysfs);
    let text = format!("Only root's `run`, `inspect` and `start --duration` work: {unreachable}");
    checkup.checks.push(Check { name: "daemon".into(), status: "degraded".into(), text });
    super::janitor::wait_until_idle();
    checkup
}

pub fn examine(sysfs: &Path) -> Checkup {
    let mut checks = Vec::new();
    // `cost` is what is lost without the feature, or nothing if all is.
    let mut check = |name: &str, cost: &str, result: Result<()>| {
        let (status, text) = match &result {
            Ok(()) => ("ok", String::new()),
            Err(error) if cost.is_empty() => ("failed", format!("{error:#}")),
            Err(error) => ("degraded", format!("{cost}: {error:#}")),
        };
        checks.push(Check { name: name.into(), status: status.into(), text });
        result.is_ok()
    };
    if check("privileges", "", require_privileges()) && check("kernel types", "", super::prepare())
    {
        match Probes::load(Client::ROOT, Purpose::Totals { threads: 1 }) {
            Err(error) => drop(check("processes", "", Err(error))),
            Ok((probes, _)) => {
                check("processes", "", probes.tasks().map(drop));
                check("uprobes", "No calls can be traced", try_uprobes(&probes));
                check(
                    "scheduler",
                    "No waits, locks or causal profiles",
                    probes.watch_scheduler(true),
                );
                check(
                    "cpu samples",
                    "No causal profiles, and no stacks for running threads",
                    probes.sample(Some(1 << 30)),
                );
                check("migrations", "No count of pages that moved", probes.watch_migrations());
            }
        }
    }
    let kfd = File::open(sysfs.join(crate::agent::KFD_TOPOLOGY)).map(drop);
    check(
        "gpu driver",
        "No GPU agents; load amdgpu if this host has a GPU",
        kfd.map_err(Into::into),
    );
    Checkup { checks }
}

/// The site is this program's ELF header, which is never mapped as code and so never fires.
fn try_uprobes(probes: &Probes) -> Result<()> {
    let group = Group::new([(&File::open("/proc/self/exe")?, 0)], false, 0)?;
    super::janitor::drop_later(probes.anchor(&group, std::process::id())?);
    Ok(())
}
