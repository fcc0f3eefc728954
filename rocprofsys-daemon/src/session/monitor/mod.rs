//! The always-on monitor: each job's totals, from the threads' clocks in the kernel.
//!
//! It sets no uprobe and records no event for a wait. A few CPU samples a second tell spinning
//! from work, so that a job that polls for a dead GPU or peer does not look busy.

mod polling;
mod totals;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;
use parking_lot::Mutex;
use polling::Pollers;
use rocprofsys_common::event::kind;
use rocprofsys_common::filter::{Filter, domain};
use rocprofsys_common::task::{Notice, Task, notice, state};
use rocprofsys_proto::Agent;
use totals::NO_JOB;
pub use totals::{Job, Totals};
use zerocopy::FromBytes;

use super::members::Members;
use super::pace::Pace;
use super::unwinder::read_copies;
use super::{Requester, budget, enrol};
use crate::agent;
use crate::analysis::describe::migration_reason;
use crate::analysis::primitive::Primitive;
use crate::probe::{Probes, Purpose, Rings, now};
use crate::recording::Event;
use crate::target::{Process, Selector, workload};
use crate::text::share;

const INTERVAL: Duration = Duration::from_secs(1);
/// Not a round number, so that it does not keep step with a job's own timers.
const SAMPLE_PERIOD_NS: u64 = 203_000_000;

pub struct Monitor(Mutex<Totals>);

impl Monitor {
    /// It runs until it is dropped.
    pub fn start(requester: Requester, selectors: Vec<Selector>) -> Result<Arc<Self>> {
        let watcher = Watcher::new(requester, selectors)?;
        let monitor = Arc::new(Self(Mutex::default()));
        let published = Arc::downgrade(&monitor);
        std::thread::Builder::new()
            .name("monitor".into())
            .spawn(move || watcher.run(&published))?;
        Ok(monitor)
    }

    pub fn totals(&self) -> Totals {
        self.0.lock().clone()
    }
}

/// Where a process belongs.
struct Placed {
    job: String,
    rank: Option<u32>,
    gpu_nodes: Vec<u32>,
    /// In and out, when it was last placed.
    gpu_pages: [u64; 2],
}

/// A thread's counters when it was last seen.
#[derive(Default)]
struct Seen {
    spent: [u64; state::COUNT],
    sleeps: u64,
    polling: Option<Primitive>,
}

struct Watcher {
    requester: Requester,
    selectors: Vec<Selector>,
    probes: Probes,
    rings: Rings,
    agents: Vec<Agent>,
    cpu_nodes: HashMap<u32, u32>,
    members: Members,
    processes: HashMap<u32, Placed>,
    threads: HashMap<u32, Seen>,
    pollers: Pollers,
    totals: Totals,
    last_round: u64,
    census: Pace,
    sampling: bool,
}

impl Watcher {
    fn new(requester: Requester, selectors: Vec<Selector>) -> Result<Self> {
        let threads = 4 * requester.config.limits.threads_per_session;
        let (probes, rings) = Probes::load(requester.client, Purpose::Totals { threads })?;
        let mut filter = Filter::new(domain::MIGRATE);
        filter.add_domain(domain::MIGRATE)?;
        probes.steer(|control| (control.filter, control.epoch) = (filter, now()))?;
        probes.watch_scheduler(true)?;
        if let Err(error) = probes.watch_migrations() {
            tracing::warn!("the monitor cannot count page migrations: {error:#}");
        }
        let sysfs = &requester.config.host.sysfs;
        Ok(Self {
            agents: agent::of_host(sysfs, |_| false)?.agents,
            cpu_nodes: agent::cpu_nodes(sysfs),
            requester,
            selectors,
            probes,
            rings,
            members: Members::default(),
            processes: HashMap::new(),
            threads: HashMap::new(),
            pollers: Pollers::default(),
            totals: Totals::default(),
            last_round: now(),
            census: enrol::census_pace(),
            sampling: false,
        })
    }

    fn run(mut self, published: &Weak<Monitor>) {
        loop {
            if let Err(error) = self.round() {
                tracing::error!("the monitor missed a round: {error:#}");
            }
            let Some(monitor) = published.upgrade() else { return };
            *monitor.0.lock() = self.totals.clone();
            drop(monitor);
            std::thread::sleep(INTERVAL);
        }
    }

    fn round(&mut self) -> Result<()> {
        let start = now();
        let elapsed = start - std::mem::replace(&mut self.last_round, start);
        let is_census = self.census.is_due();
        for selector in self.selectors.iter().filter(|_| is_census) {
            enrol::newcomers(&self.probes, selector)?;
        }
        let tasks = self.probes.tasks()?;
        let exited = self.read_notices();
        for task in tasks.iter().unique_by(|task| task.pid) {
            // A process may have been moved to another cgroup since it was new.
            if is_census || self.members.process(task.pid).is_none() {
                self.place(task);
            }
        }
        if is_census {
            self.census.charge(start);
        }
        self.read_samples();
        self.read_migrations();

        let cost_before = self.totals.cost_ns;
        for task in
            tasks.iter().filter(|task| !exited.contains_key(&task.tid)).chain(exited.values())
        {
            self.account(task);
        }
        self.keep_only(&tasks);
        self.totals.end_round(elapsed);
        let losses = self.probes.losses()?;
        self.totals.lost = losses.events.iter().sum::<u64>() + losses.notices + losses.threads;
        let cpus = tasks.len().min(self.cpu_nodes.len()).max(1) as u64;
        self.sample_if_affordable(share(self.totals.cost_ns - cost_before, cpus * elapsed))
    }

    /// The samples are all that can be given up; the clocks always stay.
    fn sample_if_affordable(&mut self, cost_percent: f64) -> Result<()> {
        let wanted = cost_percent <= self.requester.config.session.budget_percent
            && self.totals.jobs.keys().any(|id| id != NO_JOB);
        if std::mem::replace(&mut self.sampling, wanted) != wanted {
            self.probes.sample(wanted.then_some(SAMPLE_PERIOD_NS))?;
        }
        Ok(())
    }

    /// Gives the threads that have exited, by tid.
    fn read_notices(&mut self) -> HashMap<u32, Task> {
        let mut exited = HashMap::new();
        self.rings.notices.drain(usize::MAX, |bytes| {
            let Ok(Notice { kind, task }) = Notice::read_from_bytes(bytes) else { return };
            match kind {
                notice::EXEC => self.members.note_exec(task.pid, task.time),
                notice::THREAD_EXIT | notice::PROCESS_EXIT => drop(exited.insert(task.tid, task)),
                _ => {}
            }
        });
        exited
    }

    fn open(&self, task: &Task) -> Option<Arc<Process>> {
        self.members.process(task.pid).or_else(|| {
            let process = Arc::new(Process::open(task.pid, task.tid, self.requester.client).ok()?);
            self.members.add(task.pid, 0);
            self.members.set_process(task.pid, Some(process.clone()));
            Some(process)
        })
    }

    /// Finds a process's job and GPUs.
    fn place(&mut self, task: &Task) {
        let Some(process) = self.open(task) else { return };
        let workload = workload::of(&process);
        let id = self.totals.id_for(&workload);
        let job = self.totals.jobs.entry(id.clone()).or_default();
        // Root's step daemon is in the job too.
        job.uid = job.uid.max(process.status_field("Uid")).filter(|_| id != NO_JOB);

        let gpus = agent::gpu_use(&self.requester.config.host.sysfs, task.pid, &self.agents);
        let used = self.agents.iter().filter(|agent| gpus.iter().any(|gpu| gpu.agent == agent.id));
        let moved = gpus.iter().filter_map(|gpu| Some([gpu.pages_in?, gpu.pages_out?]));
        let moved = moved.reduce(|a, b| [a[0] + b[0], a[1] + b[1]]);
        let placed = Placed {
            job: id,
            rank: workload.rank,
            gpu_nodes: used.filter_map(|agent| agent.numa_node).collect(),
            gpu_pages: moved.unwrap_or_default(),
        };
        let before = self.processes.insert(task.pid, placed).map_or([0; 2], |old| old.gpu_pages);
        if let Some(moved) = moved {
            let total = job.gpu_pages.get_or_insert_default();
            *total = [0, 1].map(|way| total[way] + moved[way].saturating_sub(before[way]));
        }
    }

    fn read_samples(&mut self) {
        let library = &self.requester.library;
        let (mut copies, _) = read_copies(&mut self.rings.stacks);
        self.totals.cost_ns += copies.len() as u64 * budget::STACK_COPY_NS;
        copies
            .retain(|(copy, _)| self.processes.get(&copy.pid).is_some_and(|own| own.job != NO_JOB));
        for (pid, copies) in copies.into_iter().into_group_map_by(|(copy, _)| copy.pid) {
            let Ok(space) = self.members.refresh(pid, library, false) else { continue };
            let (copies, stacks): (Vec<_>, Vec<_>) = copies.into_iter().unzip();
            for (copy, stack) in
                copies.iter().zip(library.unwind(&space, stacks).unwrap_or_default())
            {
                if let Some(seen) = self.threads.get_mut(&copy.tid) {
                    seen.polling = self.pollers.of_stack(library, &space, &stack);
                }
            }
        }
    }

    fn read_migrations(&mut self) {
        const BETWEEN_NODES: [&str; 3] = ["syscall", "mbind", "numa_balancing"];
        self.rings.events.drain(usize::MAX, |bytes| {
            if let Some((event, _)) = Event::parse(bytes)
                && event.header.kind == kind::MIGRATION
                && BETWEEN_NODES.contains(&migration_reason(event.header.code))
                && let Some(placed) = self.processes.get(&event.header.pid)
                && let Some(job) = self.totals.jobs.get_mut(&placed.job)
            {
                job.migrated_pages += event.word(0);
            }
        });
    }

    /// Adds a thread's time since it was last seen to its job.
    fn account(&mut self, task: &Task) -> Option<()> {
        let placed = self.processes.get(&task.pid).or(self.processes.get(&task.parent_pid))?;
        let job = self.totals.jobs.get_mut(&placed.job)?;
        let clock = Some(&task.clock).filter(|clock| clock.since != 0)?;
        let mut spent = clock.spent;
        *spent.get_mut(clock.state as usize)? += task.time.saturating_sub(clock.since);

        let new = || Seen { sleeps: task.sleeps, ..Seen::default() };
        let seen = self.threads.entry(task.tid).or_insert_with(new);
        let lately = std::array::from_fn(|state| spent[state].saturating_sub(seen.spent[state]));
        self.totals.cost_ns += task.sleeps.saturating_sub(seen.sleeps) * budget::SLEEP_NS;
        seen.spent = std::array::from_fn(|state| seen.spent[state] + lately[state]);
        seen.sleeps = task.sleeps;

        job.add_time(lately, seen.polling, placed.rank);
        if !placed.gpu_nodes.is_empty() {
            let is_far =
                self.cpu_nodes.get(&task.cpu).is_some_and(|node| !placed.gpu_nodes.contains(node));
            *job.far_cpu_ns.get_or_insert(0) +=
                if is_far { lately[state::RUNNING as usize] } else { 0 };
        }
        // The runtime's own event thread always sleeps in the driver, so only a main thread counts.
        let awaits_gpu = clock.state == state::GPU && task.tid == task.pid;
        job.round.is_held_up |= awaits_gpu || clock.state == state::LOCK;
        Some(())
    }

    /// Forgets the threads and processes that have gone, and counts the rest for their jobs.
    fn keep_only(&mut self, live: &[Task]) {
        let tids: HashSet<_> = live.iter().map(|task| task.tid).collect();
        self.threads.retain(|tid, _| tids.contains(tid));
        let threads = live.iter().counts_by(|task| task.pid);
        for (pid, _) in self.processes.extract_if(|pid, _| !threads.contains_key(pid)) {
            self.members.note_exit(pid, 0);
        }
        self.members.forget_exited_before(self.last_round);
        for (pid, placed) in &self.processes {
            if let Some(job) = self.totals.jobs.get_mut(&placed.job) {
                job.round.threads += threads[pid];
            }
        }
    }
}
