//! Making a target's processes members of a session.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use rocprofsys_common::access::denial;
use rocprofsys_common::task::Task;

use super::pace::Pace;
use crate::probe::Probes;
use crate::refusal::refuse;
use crate::target::{Census, Selector};

/// A census reads all of `/proc`, so on a busy host it is taken less often.
pub fn census_pace() -> Pace {
    Pace::new(0.2).at_least_every(Duration::from_secs(15))
}

pub struct Enrolled {
    pub tasks: Vec<Task>,
    /// How many of the processes the client may not trace.
    pub denied: usize,
}

/// Enrols the target and its descendants. Membership alone reveals nothing: the probes check the
/// client's rights at every event, and here they say whom it has none to.
pub fn target(probes: &Probes, selector: &Selector) -> Result<Enrolled> {
    let mut tried = BTreeSet::new();
    let mut roots = Vec::new();
    let mut census = Census::take();
    // A child that was forked during one pass is found by the next. After that the probes
    // follow forks themselves.
    for _ in 0..3 {
        roots = selector.roots(&census);
        let mut new = census.with_descendants(roots.iter().copied());
        new.retain(|&pid| tried.insert(pid) && !probes.slot.has_member(pid));
        add(probes, &census, &new)?;
        if new.is_empty() || !census.add_newcomers() {
            break;
        }
    }
    let (tasks, denied): (Vec<_>, Vec<_>) =
        probes.tasks()?.into_iter().partition(|task| task.denial == denial::NONE);
    if let Some(task) = denied.iter().find(|task| !selector.is_open() && roots.contains(&task.pid))
    {
        refuse!(
            Denied,
            "you may not trace {selector}: {}. Ask its owner or root to",
            denial::text(task.denial)
        );
    }
    let denied: BTreeSet<_> = denied.iter().map(|task| task.pid).collect();
    denied.iter().for_each(|&pid| probes.slot.remove_member(pid));
    let tasks: Vec<_> = tasks.into_iter().filter(|task| !denied.contains(&task.pid)).collect();
    if tasks.is_empty() {
        return Err(selector.nothing_found());
    }
    Ok(Enrolled { tasks, denied: denied.len() })
}

/// Enrols processes that have joined the target other than by a fork from it.
pub fn newcomers(probes: &Probes, selector: &Selector) -> Result<()> {
    let census = Census::take();
    let new = selector.roots(&census).into_iter().filter(|&pid| !probes.slot.has_member(pid));
    add(probes, &census, &new.collect())
}

fn add(probes: &Probes, census: &Census, pids: &BTreeSet<u32>) -> Result<()> {
    for &pid in pids {
        probes.slot.add_member(pid)?;
        if !census.is_still_there(pid) {
            probes.slot.remove_member(pid);
        }
    }
    Ok(())
}
