//! One process of a session, and how far its probes can be trusted.

use std::sync::Arc;

use rocprofsys_common::task::Task;
use rocprofsys_proto as proto;
use rustix::io::Errno;

use crate::agent;
use crate::probe::{janitor, now};
use crate::session::Context;
use crate::session::attacher::Anchors;
use crate::session::pace::Pace;
use crate::target::{Process, Silent, workload};
use crate::text::from_c_string;

const MILLISECOND: u64 = 1_000_000;
/// The loader maps libraries, and a runtime fills its tables, at a pace that nothing reports.
const LAST_RETRY: u64 = 256 * MILLISECOND;
/// The share of the time that reading a process's pages may take.
const RESIDENCY_PERCENT: f64 = 0.5;

pub struct Followed {
    pub fact: proto::Process,
    pub anchors: Anchors,
    /// The thread that holds the anchors, while it lives.
    pub tid: Option<u32>,
    /// Until this time, all its code is known to have been probed.
    pub probed_until: u64,
    /// It may have code without probes, as after an `exec` or a `dlopen`.
    pub has_new_code: bool,
    pub scan_at: Option<u64>,
    retry_after: Option<u64>,
    pub exited: Option<u64>,
    residency: Pace,
}

impl Followed {
    pub fn new(context: &Context, task: &Task, began: u64, anchors: Anchors) -> Self {
        context.members.add(task.pid, task.parent_pid);
        let fact = proto::Process {
            pid: task.pid,
            parent_pid: task.parent_pid,
            command: from_c_string(&task.name),
            ..Default::default()
        };
        context.facts.lock().processes.insert(task.pid, fact.clone());
        Self {
            fact,
            anchors,
            tid: Some(task.tid),
            probed_until: began,
            has_new_code: false,
            scan_at: Some(0),
            retry_after: None,
            exited: None,
            residency: Pace::new(RESIDENCY_PERCENT),
        }
    }

    pub fn expect_new_code(&mut self, time: u64) {
        if !std::mem::replace(&mut self.has_new_code, true) && self.scan_at != Some(0) {
            self.probed_until = self.probed_until.max(time);
        }
    }

    pub fn exec(&mut self, context: &Context, task: &Task) {
        self.expect_new_code(task.time);
        context.members.note_exec(task.pid, task.time);
        if self.tid != Some(task.tid) {
            self.lose_thread(context, task.time);
        }
        self.tid = Some(task.tid);
        self.scan_until_settled();
        self.update(context, |fact| fact.command = from_c_string(&task.name));
    }

    /// The kernel's filter follows the anchoring thread, so its exit lets the breakpoints go.
    pub fn lose_thread(&mut self, context: &Context, time: u64) {
        context.members.set_process(self.fact.pid, None);
        self.has_new_code |= self.anchors.is_empty();
        janitor::drop_later(std::mem::take(&mut self.anchors));
        // Most often the whole process is exiting, and will have by then.
        self.tid = None;
        self.scan_at = Some(time + 5 * MILLISECOND);
        self.probed_until = time;
    }

    /// Scans now, and again at growing intervals.
    pub fn scan_until_settled(&mut self) {
        self.scan_at = Some(0);
        self.retry_after = Some(MILLISECOND);
    }

    pub fn schedule_retry(&mut self) {
        self.scan_at = self.retry_after.map(|delay| now() + delay);
        self.retry_after =
            self.retry_after.map(|delay| delay * 2).filter(|&delay| delay <= LAST_RETRY);
    }

    pub fn open(&mut self, context: &Context) -> Option<Arc<Process>> {
        let pid = self.fact.pid;
        if let Some(process) = context.members.process(pid) {
            return Some(process);
        }
        self.tid = self.tid.or_else(|| {
            context.probes.tasks().ok()?.iter().find(|task| task.pid == pid).map(|task| task.tid)
        });
        let process = Process::open(pid, self.tid?, context.client).inspect_err(|error| {
            let is_exhausted =
                matches!(error.downcast_ref(), Some(&(Errno::MFILE | Errno::NFILE | Errno::NOMEM)));
            if is_exhausted || error.is::<Silent>() {
                context.note(format!("Some processes have no probes or symbols: {error}."));
            }
        });
        // The probes end a membership at exit, so this shows that the pid has not been reused.
        let process = process.ok().filter(|_| context.probes.slot.has_member(pid))?;
        let command = process.command();
        let workload = workload::of(&process);
        if !command.is_empty() {
            self.update(context, |fact| (fact.command, fact.workload) = (command, Some(workload)));
        }
        context.members.set_process(pid, Some(Arc::new(process)));
        context.members.process(pid)
    }

    /// Notes its use of GPUs and, if `residency` is wanted and due or forced, where its pages are.
    pub fn survey(&mut self, context: &Context, residency: bool, forced: bool) {
        let Some(process) = context.members.process(self.fact.pid) else { return };
        let gpus = agent::gpu_use(&context.config.host.sysfs, process.pid, &context.origin.agents);
        let is_wanted = residency && (forced || self.residency.is_due());
        let resident = is_wanted.then(|| self.residency.run(|| process.residency()));
        // A process that is exiting shows nothing, and what it last had says more.
        self.update(context, |fact| {
            if let Some(resident) = resident.filter(|resident| !resident.is_empty()) {
                fact.resident_bytes = resident;
            }
            if !gpus.is_empty() {
                fact.gpus = gpus;
            }
        });
    }

    fn update(&mut self, context: &Context, change: impl FnOnce(&mut proto::Process)) {
        let before = self.fact.clone();
        change(&mut self.fact);
        if self.fact != before {
            context.facts.lock().processes.insert(self.fact.pid, self.fact.clone());
        }
    }
}
