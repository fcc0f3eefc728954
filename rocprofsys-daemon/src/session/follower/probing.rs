//! The follower's other half: putting the planned probes into each process, and owning up to the
//! gaps while they were not there.

use std::sync::Arc;

use anyhow::Result;
use itertools::Itertools;

use super::Follower;
use crate::probe::now;
use crate::session::Context;
use crate::target::{Silent, Space};

const TOO_MANY_NEWCOMERS: &str = "Processes started faster than limits.attach_time_percent lets \
    probes be set, so some may have had them late or never.";

impl Follower {
    /// Plans every process afresh, after the selection or a limit has changed.
    pub(super) fn replan(&mut self, context: &Context) {
        self.planner.restart(self.selection.filter);
        let start = now();
        let mut spaces = Vec::new();
        for pid in self.live().collect_vec() {
            spaces.extend(self.plan(context, pid, false).map(|(space, _)| (pid, space)));
        }
        let pruned = self.attacher.prune(&context.probes, &self.planner.needs);
        context.optional("Some probes stayed longer than they were needed", pruned);
        self.reconcile(context);
        context.facts.lock().detached = self.attacher.last_detach;
        for process in self.processes.values_mut() {
            self.attacher.release(&mut process.anchors);
        }
        for (pid, space) in spaces {
            self.processes.entry(pid).and_modify(|process| process.probed_until = start);
            self.anchor(context, pid, &space, start);
        }
    }

    pub(super) fn scan(&mut self, context: &Context, pid: u32, reread: bool) {
        let start = now();
        let Some((space, changed)) = self.plan(context, pid, reread) else { return };
        if changed {
            self.reconcile(context);
        }
        self.anchor(context, pid, &space, start);
    }

    fn reconcile(&mut self, context: &Context) {
        let outcome = self.attacher.reconcile(&context.probes, &self.planner.needs);
        context.optional("Some functions have no probes", outcome);
    }

    /// The process's space if it is to have uprobes, and whether the needs may have changed.
    fn plan(&mut self, context: &Context, pid: u32, reread: bool) -> Option<(Arc<Space>, bool)> {
        let process = self.processes.get_mut(&pid)?.open(context)?;
        let space = context.members.refresh(pid, &context.library, reread).inspect_err(|error| {
            let is_unchanged = || process.runs_the_same_program() && process.code_size().is_some();
            if error.is::<Silent>() || is_unchanged() {
                context.note(format!("Process {pid} may lack probes and symbols: {error:#}."));
            }
        });
        let space = space.ok()?;
        let uses_gpu = || space.has(|file| file.exports.iter().any(|name| name == "hsa_init"));
        let is_spared = self.selector.is_whole_host() && self.selection.is_default && !uses_gpu();
        if !self.selection.needs_uprobes() || is_spared {
            return None;
        }
        let changed = self.planner.plan(context, &process, &space);
        Some((space, changed))
    }

    fn anchor(&mut self, context: &Context, pid: u32, space: &Space, scanned: u64) {
        let Some(process) = self.processes.get_mut(&pid) else { return };
        // A thread id is all that the kernel takes, and planning may have outlasted the thread.
        let lives = context.members.process(pid).is_some_and(|opened| opened.is_traceable());
        let Some(tid) = process.tid.filter(|_| lives) else { return };
        let lacking = self.attacher.lacking(&self.planner, &process.anchors, space);
        let is_in_time = self.starting || self.held == Some(pid);
        if !lacking.is_empty() && !is_in_time && !self.anchoring.is_due() {
            // A later tick tries again. By then its parent's anchors may have gone.
            process.anchors.distrust_inherited();
            process.has_new_code = true;
            return context.note(TOO_MANY_NEWCOMERS.into());
        }
        let mut anchor =
            || self.attacher.anchor(&context.probes, &mut process.anchors, tid, &lacking);
        let (late, outcome) = if is_in_time { anchor() } else { self.anchoring.run(anchor) };
        let start = process.probed_until;
        let files = late.join(", ");
        if let Err(error) = unless_exited(outcome) {
            context.gap(pid, start, None, format!("{files} could not be probed: {error:#}"));
        } else if !late.is_empty() && !is_in_time {
            context.gap(pid, start, Some(now()), format!("the probes in {files} came late"));
        }
        process.probed_until = scanned;
        process.has_new_code = false;
    }
}

fn unless_exited(outcome: Result<()>) -> Result<()> {
    outcome.or_else(|error| match error.downcast_ref().and_then(std::io::Error::raw_os_error) {
        Some(libc::ESRCH) => Ok(()),
        _ => Err(error),
    })
}
