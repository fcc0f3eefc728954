//! The worker that follows processes through fork, exec, dlopen and exit, and keeps them probed.

mod followed;
mod probing;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use followed::Followed;
use itertools::Itertools;
use rocprofsys_common::access::denial;
use rocprofsys_common::filter::domain;
use rocprofsys_common::task::{Notice, Task, notice};
use rocprofsys_proto::target::Kind;
use zerocopy::FromBytes;

use super::attacher::{Anchors, Attacher};
use super::budget::Budget;
use super::pace::Pace;
use super::planner::Planner;
use super::threads::Threads;
use super::{Context, TICK, enrol};
use crate::agent;
use crate::catalog::Selection;
use crate::probe::{Ring, janitor, now};
use crate::target::Selector;

/// Closing a process's anchors takes its children's inherited probes too, so it waits this long.
const GRACE: u64 = 1_000_000_000;
const TOO_MANY_THREADS: &str =
    "Some threads are past limits.threads_per_session; their waits are not counted.";
const ANCHORING_HORIZON: Duration = Duration::from_secs(10);

pub struct Follower {
    notices: Ring,
    selector: Selector,
    selection: Selection,
    processes: BTreeMap<u32, Followed>,
    threads: Threads,
    planner: Planner,
    attacher: Attacher,
    budget: Budget,
    /// The process whose launcher lets it run no new code until that has been probed.
    held: Option<u32>,
    starting: bool,
    /// Whether the last process to leave did so by becoming another user's.
    lost_access: bool,
    last_tick: u64,
    census: Pace,
    anchoring: Pace,
}

impl Follower {
    pub fn new(
        context: &Context,
        notices: Ring,
        selector: Selector,
        selection: Selection,
        progress: Vec<String>,
        budget: Budget,
    ) -> Self {
        Self {
            notices,
            held: match selector.kind {
                Kind::Pid(pid) if context.origin.launched => Some(pid),
                _ => None,
            },
            selector,
            selection,
            processes: BTreeMap::new(),
            threads: Threads::new(
                agent::cpu_nodes(&context.config.host.sysfs),
                context.origin.started,
            ),
            planner: Planner::new(progress),
            attacher: Attacher::default(),
            budget,
            starting: true,
            lost_access: false,
            last_tick: context.origin.started,
            census: enrol::census_pace(),
            anchoring: Pace::new(context.config.limits.attach_time_percent)
                .in_bursts(ANCHORING_HORIZON),
        }
    }

    /// Brings the probes in line with a selection, or with the first one.
    pub fn select(&mut self, context: &Context, selection: Option<Selection>) -> Result<()> {
        let Context { probes, origin, .. } = context;
        self.selection = selection.unwrap_or_else(|| self.selection.clone());
        let filter = self.selection.filter;
        let waits = filter.has_domain(domain::WAIT);
        if self.threads.watching_scheduler && !waits {
            self.list_threads(context)?;
            context.note(
                "The wait domain was turned off, so waits then in progress are not counted.".into(),
            );
        }
        probes.steer(|control| (control.filter, control.wait_events) = (filter, waits.into()))?;
        self.budget.select(context, self.selection.is_default, &mut self.planner.shed)?;
        if waits != self.threads.watching_scheduler {
            self.threads.watching_scheduler =
                context.optional("No waits were measured", probes.watch_scheduler(waits)) && waits;
            probes.steer(|control| control.epoch = now())?;
        }
        if filter.has_domain(domain::MIGRATE) {
            context.optional("Page migrations were not counted", probes.watch_migrations());
        }
        let period = filter.has_domain(domain::SAMPLE).then_some(origin.sample_period_ns);
        context.optional("No CPU samples were taken", probes.sample(period));
        context.record_selection(&self.selection);

        let mut tasks = probes.tasks()?;
        self.adopt(context, &tasks);
        self.replan(context);
        self.observe_live(context, &mut tasks);
        self.starting = false;
        Ok(())
    }

    /// Why there is nothing left to follow, if so.
    pub fn ending(&self) -> Option<&'static str> {
        let reason = if self.lost_access {
            "you may no longer trace the target"
        } else {
            "the target exited"
        };
        (!self.selector.is_open() && self.live().next().is_none()).then_some(reason)
    }

    /// Does what is due, and says how long until more is.
    pub fn step(&mut self, context: &Context) -> Result<Duration> {
        self.read_notices(context);
        if self.planner.is_outdated() {
            self.replan(context);
        }
        let scans = self.scans_due().filter(|&(_, due)| due <= now());
        for (pid, due) in scans.collect_vec() {
            // A retry is only in case something has changed, which the size of the code shows.
            self.scan(context, pid, due == 0);
            self.processes.entry(pid).and_modify(Followed::schedule_retry);
        }
        if now() >= self.last_tick + TICK {
            self.tick(context)?;
        }
        let next = self.scans_due().map(|(_, due)| due).fold(self.last_tick + TICK, u64::min);
        Ok(Duration::from_nanos(next.saturating_sub(now())))
    }

    /// Probes what a launched program has mapped so far, while its launcher holds it still.
    pub fn sync(&mut self, context: &Context, last: bool) {
        self.read_notices(context);
        if let Kind::Pid(pid) = self.selector.kind {
            self.scan(context, pid, true);
        }
        if last && self.held.take().is_some() {
            context.facts.lock().released = now();
        }
    }

    /// Brings the facts up to now, and gives the live threads.
    pub fn refresh(&mut self, context: &Context) -> Result<Vec<Task>> {
        self.survey(context, true);
        let tasks = self.list_threads(context)?;
        self.budget.account(context, &self.threads, &self.planner.stepped);
        Ok(tasks)
    }

    pub fn detach(&mut self) {
        janitor::drop_later((
            std::mem::take(&mut self.processes),
            std::mem::take(&mut self.attacher),
        ));
    }

    fn live(&self) -> impl Iterator<Item = u32> {
        self.processes.iter().filter(|(_, process)| process.exited.is_none()).map(|(&pid, _)| pid)
    }

    /// Each process that awaits a scan, and when that is due.
    fn scans_due(&self) -> impl Iterator<Item = (u32, u64)> {
        self.live().filter_map(|pid| Some((pid, self.processes[&pid].scan_at?)))
    }

    fn tick(&mut self, context: &Context) -> Result<()> {
        let start = now();
        let previous = std::mem::replace(&mut self.last_tick, start);
        if self.selector.is_open() && self.census.is_due() {
            let enrolled = self.census.run(|| enrol::newcomers(&context.probes, &self.selector));
            context.optional("Some processes were not traced", enrolled);
        }
        self.list_threads(context)?;
        self.threads.end_unseen_since(context, previous.saturating_sub(GRACE));
        for pid in self.live().collect_vec() {
            self.scan(context, pid, false);
        }
        self.survey(context, false);
        self.vary_sampling(context);
        let gone = self
            .processes
            .extract_if(.., |_, process| process.exited.is_some_and(|exit| exit + GRACE < start));
        janitor::drop_later(gone.collect_vec());
        self.budget.account(context, &self.threads, &self.planner.stepped);
        if self.budget.enforce(context, &mut self.planner.shed)?
            || self.planner.is_outdated()
            || self.attacher.needs_pruning()
        {
            self.replan(context);
        }
        Ok(())
    }

    /// A job whose steps kept time with the samples would be seen at the same points of each.
    fn vary_sampling(&self, context: &Context) {
        if self.selection.filter.has_domain(domain::SAMPLE) {
            let period = context.origin.sample_period_ns * (970 + now() % 61) / 1000;
            context.optional("No CPU samples were taken", context.probes.sample(Some(period)));
        }
    }

    fn survey(&mut self, context: &Context, forced: bool) {
        let residency =
            self.threads.has_several_nodes() && self.selection.filter.has_domain(domain::NUMA);
        for process in self.processes.values_mut() {
            let is_of_interest = !process.fact.gpus.is_empty() || !self.selector.is_whole_host();
            process.survey(context, residency && is_of_interest, forced);
        }
    }

    fn list_threads(&mut self, context: &Context) -> Result<Vec<Task>> {
        let time = now();
        let is_dismissed = |pid: &u32| !context.probes.slot.has_member(*pid);
        let dismissed = self.live().filter(is_dismissed).collect_vec();
        let mut tasks = context.probes.tasks()?;
        // A notice always comes before the change that a listing shows, unless it was lost.
        self.read_notices(context);
        for pid in dismissed.into_iter().filter(is_dismissed) {
            self.end(context, pid, time);
        }
        self.adopt(context, &tasks);
        self.observe_live(context, &mut tasks);
        context.facts.lock().until = time;
        Ok(tasks)
    }

    fn adopt(&mut self, context: &Context, tasks: &[Task]) {
        for task in tasks.iter().filter(|task| task.denial == denial::NONE) {
            self.planner.uretprobes_allowed &= task.seccomp_mode == 0;
            if task.clock.since == 0 {
                context.note(TOO_MANY_THREADS.into());
            }
            let began = task.started.max(context.origin.started);
            self.processes
                .entry(task.pid)
                .or_insert_with(|| Followed::new(context, task, began, Anchors::default()));
        }
    }

    fn observe_live(&mut self, context: &Context, tasks: &mut [Task]) {
        self.threads.find_start_routines(context, tasks.iter_mut());
        tasks.iter().for_each(|task| self.observe(context, task, false));
    }

    fn observe(&mut self, context: &Context, task: &Task, exited: bool) {
        if task.denial == denial::NONE {
            return self.threads.observe(context, task, exited);
        }
        context.probes.slot.remove_member(task.pid);
        if let Some(process) =
            self.processes.get_mut(&task.pid).filter(|process| process.exited.is_none())
        {
            context.gap(
                task.pid,
                task.time,
                None,
                format!("you may no longer trace it: {}", denial::text(task.denial)),
            );
            process.has_new_code = false;
            self.end(context, task.pid, task.time);
            self.lost_access = true;
        }
    }

    fn read_notices(&mut self, context: &Context) {
        let mut notices: Vec<Notice> = Vec::new();
        self.notices.drain(1 << 16, |bytes| notices.extend(Notice::read_from_bytes(bytes)));
        self.threads.find_start_routines(context, notices.iter_mut().map(|own| &mut own.task));
        for Notice { kind, task } in notices {
            self.observe(
                context,
                &task,
                matches!(kind, notice::THREAD_EXIT | notice::PROCESS_EXIT),
            );
            if task.denial == denial::NONE {
                self.react(context, kind, &task);
            }
        }
    }

    fn react(&mut self, context: &Context, kind: u64, task: &Task) {
        self.planner.uretprobes_allowed &= task.seccomp_mode == 0;
        let forked = kind == notice::SPAWN && task.pid == task.tid;
        if forked || kind == notice::THREAD_EXIT {
            self.doubt_inheritance(
                context,
                if forked { task.parent_pid } else { task.pid },
                task.time,
            );
        }
        if forked {
            let parent = self
                .processes
                .get(&task.parent_pid)
                .filter(|parent| parent.tid == Some(task.clock.creator));
            let anchors =
                parent.map(|parent| parent.anchors.for_child(task.time)).unwrap_or_default();
            if let Some(namesake) =
                self.processes.insert(task.pid, Followed::new(context, task, task.time, anchors))
            {
                janitor::drop_later(namesake);
            }
        }
        let Some(process) = self.processes.get_mut(&task.pid) else { return };
        match kind {
            notice::EXEC => process.exec(context, task),
            notice::LOADING => process.expect_new_code(task.time),
            notice::LOADED => process.scan_until_settled(),
            notice::THREAD_EXIT if process.tid == Some(task.tid) => {
                process.lose_thread(context, task.time)
            }
            notice::PROCESS_EXIT => self.end(context, task.pid, task.time),
            _ => {}
        }
    }

    /// Until a child has anchors of its own, a task that it makes can take its inherited probes
    /// away (see `Anchor`).
    fn doubt_inheritance(&self, context: &Context, pid: u32, time: u64) {
        if let Some(process) =
            self.processes.get(&pid).filter(|process| process.anchors.has_inherited())
            && process.anchors.held_since().is_none_or(|since| time < since)
        {
            let end = process.anchors.held_since().unwrap_or_else(now);
            context.gap(
                pid,
                time,
                Some(end),
                "it made new tasks before its inherited probes were secured".into(),
            );
        }
    }

    fn end(&mut self, context: &Context, pid: u32, time: u64) {
        let Some(process) = self.processes.get_mut(&pid).filter(|process| process.exited.is_none())
        else {
            return;
        };
        process.exited = Some(time);
        self.lost_access = false;
        context.members.note_exit(pid, time);
        let never_probed = process.tid.is_some() && process.anchors.is_empty();
        if !self.attacher.is_empty()
            && !self.selector.is_whole_host()
            && (process.has_new_code || never_probed)
        {
            context.gap(
                pid,
                process.probed_until,
                Some(time),
                "it exited before all its libraries were probed".into(),
            );
        }
    }
}
