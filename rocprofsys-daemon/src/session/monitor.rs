//! The always-on monitor: each job's totals, from the threads' clocks in the kernel.
//!
//! It sets no uprobe and records no event for a wait. A few CPU samples a second tell spinning
//! from work, so that a job that polls for a dead GPU or peer does not look busy.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;
use parking_lot::Mutex;
use rocprofsys_common::event::kind;
use rocprofsys_common::filter::{Filter, domain};
use rocprofsys_common::task::{Notice, Task, notice, state};
use rocprofsys_proto::Agent;
use zerocopy::FromBytes;

use super::members::Members;
use super::pace::Pace;
use super::unwinder::read_copies;
use super::{Requester, budget, enrol};
use crate::analysis::primitive::{Primitive, polled};
use crate::probe::{Probes, Purpose, Rings, now};
use crate::recording::Event;
use crate::target::names::Names;
use crate::target::{Process, Selector, workload};

const INTERVAL: Duration = Duration::from_secs(1);
/// Not a round number, so that it does not keep step with a job's own timers.
const SAMPLE_PERIOD_NS: u64 = 203_000_000;
const MAX_JOBS: usize = 256;
const MAX_RANKS: usize = 64;
const MAX_REMEMBERED: usize = 1 << 16;
/// A job that does less work than this, in percent of one core, is doing none.
const IDLE_PERCENT: u64 = 2;
const NO_JOB: &str = "none";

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
}

#[derive(Clone, Default)]
pub struct Totals {
    pub jobs: BTreeMap<String, Job>,
    pub cost_ns: u64,
    pub lost: u64,
}

pub struct Monitor(Mutex<Totals>);

impl Monitor {
    /// It runs until it is dropped.
    pub fn start(requester: Requester, selectors: Vec<Selector>) -> Result<Arc<Self>> {
        let (probes, rings) = Probes::load(
            requester.client,
            Purpose::Totals { threads: 4 * requester.config.limits.threads_per_session },
        )?;
        let mut filter = Filter::new(domain::MIGRATE);
        filter.add_domain(domain::MIGRATE)?;
        probes.steer(|control| (control.filter, control.epoch) = (filter, now()))?;
        probes.watch_scheduler(true)?;
        if let Err(error) = probes.watch_migrations() {
            tracing::warn!("the monitor cannot count page migrations: {error:#}");
        }
        let sysfs = &requester.config.host.sysfs;
        let (agents, cpu_nodes) =
            (crate::agent::of_host(sysfs, |_| false)?.agents, crate::agent::cpu_nodes(sysfs));
        let (members, processes, threads, polls, totals) = Default::default();
        let watcher = Watcher {
            requester,
            selectors,
            probes,
            rings,
            agents,
            cpu_nodes,
            members,
            processes,
            threads,
            polls,
            totals,
            last_round: now(),
            census: enrol::census_pace(),
            sampling: false,
        };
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

struct Placed {
    job: String,
    rank: Option<u32>,
    gpu_nodes: Vec<u32>,
    gpu_pages: [u64; 2],
}

#[derive(Clone, Copy, Default)]
struct Seen {
    spent: [u64; state::COUNT],
    sleeps: u64,
    /// What its last sample found it polling for.
    polling: Option<Primitive>,
}

/// One job's activity in one round.
#[derive(Default)]
struct Round {
    work_ns: u64,
    is_held_up: bool,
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
    /// By file and address.
    polls: HashMap<(u64, u64), Option<Primitive>>,
    totals: Totals,
    last_round: u64,
    census: Pace,
    sampling: bool,
}

impl Watcher {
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
        if is_census {
            self.selectors
                .iter()
                .try_for_each(|selector| enrol::newcomers(&self.probes, selector))?;
        }
        let (tasks, mut exited) = (self.probes.tasks()?, Vec::new());
        self.rings.notices.drain(usize::MAX, |bytes| {
            exited.extend(
                Notice::read_from_bytes(bytes).ok().filter(|notice| notice.kind != notice::SPAWN),
            )
        });
        for task in
            exited.iter().filter(|notice| notice.kind == notice::EXEC).map(|notice| &notice.task)
        {
            self.members.note_exec(task.pid, task.time);
        }
        exited.retain(|notice| notice.kind != notice::EXEC);
        tasks.iter().unique_by(|task| task.pid).for_each(|task| self.place(task, is_census));
        if is_census {
            self.census.charge(start);
        }
        self.read_samples();
        self.read_migrations();

        let (mut rounds, cost_before) = (HashMap::<String, Round>::new(), self.totals.cost_ns);
        let listed =
            tasks.iter().filter(|task| exited.iter().all(|notice| notice.task.tid != task.tid));
        listed
            .chain(exited.iter().map(|notice| &notice.task))
            .for_each(|task| _ = self.account(task, &mut rounds));
        let live = tasks.iter().map(|task| (task.tid, task.pid)).collect::<HashMap<_, _>>();
        self.threads.retain(|tid, _| live.contains_key(tid));
        let threads = live.values().counts();
        self.processes
            .extract_if(|pid, _| !threads.contains_key(pid))
            .for_each(|(pid, _)| self.members.note_exit(pid, 0));
        self.members.forget_exited_before(start);
        let threads = self
            .processes
            .iter()
            .map(|(pid, placed)| (&placed.job, threads[pid]))
            .into_grouping_map()
            .sum();
        self.totals.jobs.retain(|id, job| {
            let round = rounds.remove(id).unwrap_or_default();
            let is_stalled =
                round.is_held_up && round.work_ns * 100 < elapsed * IDLE_PERCENT && id != NO_JOB;
            (job.threads, job.stalled_ns) = (
                threads.get(id).copied().unwrap_or(0),
                if is_stalled { job.stalled_ns + elapsed } else { 0 },
            );
            job.threads > 0
        });
        let losses = self.probes.losses()?;
        self.totals.lost = losses.events.iter().sum::<u64>() + losses.notices + losses.threads;
        // The samples are all that can be given up; the clocks always stay.
        let base = (tasks.len().min(self.cpu_nodes.len()).max(1) as u64) * elapsed;
        let affordable = crate::text::share(self.totals.cost_ns - cost_before, base)
            <= self.requester.config.session.budget_percent;
        let wanted = affordable && self.totals.jobs.keys().any(|id| id != NO_JOB);
        if std::mem::replace(&mut self.sampling, wanted) != wanted {
            self.probes.sample(wanted.then_some(SAMPLE_PERIOD_NS))?;
        }
        Ok(())
    }

    /// Finds a process's job when it is new, and again at a census, since it may have been moved.
    fn place(&mut self, task: &Task, again: bool) {
        let (pid, known) = (task.pid, self.members.process(task.pid));
        let Some(process) = known
            .clone()
            .or_else(|| Process::open(pid, task.tid, self.requester.client).ok().map(Arc::new))
            .filter(|_| again || known.is_none())
        else {
            return;
        };
        if known.is_none() {
            self.members.add(pid, 0);
            self.members.set_process(pid, Some(process.clone()));
        }
        let workload = workload::of(&process);
        let id = [workload.job, workload.pod, workload.container.chars().take(12).collect()]
            .into_iter()
            .find(|id| !id.is_empty())
            .unwrap_or(NO_JOB.into());
        let id = if self.totals.jobs.len() >= MAX_JOBS && !self.totals.jobs.contains_key(&id) {
            "other".into()
        } else {
            id
        };
        let job = self.totals.jobs.entry(id.clone()).or_default();
        // Root's step daemon is in the job too.
        job.uid = job.uid.max(process.status_field("Uid")).filter(|_| id != NO_JOB);
        let gpus = crate::agent::gpu_use(&self.requester.config.host.sysfs, pid, &self.agents);
        let gpu_nodes = gpus
            .iter()
            .filter_map(|gpu| self.agents.iter().find(|agent| agent.id == gpu.agent)?.numa_node)
            .collect();
        let gpu_pages = gpus
            .iter()
            .filter_map(|gpu| gpu.pages_in.zip(gpu.pages_out))
            .map(<[u64; 2]>::from)
            .reduce(|a, b| [a[0] + b[0], a[1] + b[1]]);
        let before = self.processes.insert(
            pid,
            Placed {
                job: id,
                rank: workload.rank,
                gpu_nodes,
                gpu_pages: gpu_pages.unwrap_or_default(),
            },
        );
        if let Some(pages) = gpu_pages {
            let (total, before) = (
                job.gpu_pages.get_or_insert_default(),
                before.map_or([0; 2], |placed| placed.gpu_pages),
            );
            *total = [0, 1].map(|way| total[way] + pages[way].saturating_sub(before[way]));
        }
    }

    fn read_samples(&mut self) {
        let library = &self.requester.library;
        let copies = read_copies(&mut self.rings.stacks).0;
        self.totals.cost_ns += copies.len() as u64 * budget::STACK_COPY_NS;
        if self.polls.len() > MAX_REMEMBERED {
            self.polls.clear();
        }
        let in_jobs = copies.into_iter().filter(|(copy, _)| {
            self.processes.get(&copy.pid).is_some_and(|placed| placed.job != NO_JOB)
        });
        for (pid, copies) in in_jobs.into_group_map_by(|(copy, _)| copy.pid) {
            let Ok(space) = self.members.refresh(pid, library, false) else { continue };
            let (copies, stacks): (Vec<_>, Vec<_>) = copies.into_iter().unzip();
            for (copy, addresses) in
                copies.iter().zip(library.unwind(&space, stacks).unwrap_or_default())
            {
                let mut poll_at = |(binary, address): (Arc<crate::target::Binary>, u64)| {
                    *self.polls.entry((binary.id, address)).or_insert_with(|| {
                        let found =
                            Names::without_lines(library).of_code(&[Some((binary, address))]);
                        polled(
                            &found
                                .iter()
                                .flat_map(|location| &location.frames)
                                .map(|frame| &frame.function)
                                .collect_vec(),
                        )
                    })
                };
                let polls = addresses.iter().filter_map(|&address| poll_at(space.locate(address)?));
                self.threads.entry(copy.tid).and_modify(|seen| {
                    seen.polling = polls.min_by_key(|&kind| kind != Primitive::HsaSignal)
                });
            }
        }
    }

    fn read_migrations(&mut self) {
        self.rings.events.drain(usize::MAX, |bytes| {
            let moved = Event::parse(bytes)
                .map(|(event, _)| event)
                .filter(|event| event.header.kind == kind::MIGRATION);
            let between_nodes = moved.filter(|event| {
                ["syscall", "mbind", "numa_balancing"]
                    .contains(&crate::analysis::describe::migration_reason(event.header.code))
            });
            if let Some((event, job)) = between_nodes.and_then(|event| {
                Some((
                    event,
                    self.totals.jobs.get_mut(&self.processes.get(&event.header.pid)?.job)?,
                ))
            }) {
                job.migrated_pages += event.word(0);
            }
        });
    }

    fn account(&mut self, task: &Task, rounds: &mut HashMap<String, Round>) -> Option<()> {
        let placed = self
            .processes
            .get(&task.pid)
            .or(self.processes.get(&task.parent_pid))
            .filter(|_| task.clock.since != 0)?;
        let (job, mut spent) = (self.totals.jobs.get_mut(&placed.job)?, task.clock.spent);
        *spent.get_mut(task.clock.state as usize)? += task.time.saturating_sub(task.clock.since);
        let seen =
            self.threads.entry(task.tid).or_insert(Seen { sleeps: task.sleeps, ..Seen::default() });
        let [running, runnable, futex, gpu, io, sleep, lock] =
            std::array::from_fn(|state| spent[state].saturating_sub(seen.spent[state]));
        self.totals.cost_ns += task.sleeps.saturating_sub(seen.sleeps) * budget::SLEEP_NS;
        (seen.spent, seen.sleeps) =
            (std::array::from_fn(|state| spent[state].max(seen.spent[state])), task.sleeps);

        let spinning = if seen.polling.is_some() { running } else { 0 };
        let on_gpu = if seen.polling == Some(Primitive::HsaSignal) { spinning } else { 0 };
        job.time_ns
            .iter_mut()
            .zip([running - on_gpu, runnable, lock, gpu + on_gpu, io, sleep + futex])
            .for_each(|(total, ns)| *total += ns);
        job.polling_ns += spinning - on_gpu;
        if let Some(rank) = placed.rank.filter(|rank| {
            job.rank_work_ns.len() < MAX_RANKS || job.rank_work_ns.contains_key(rank)
        }) {
            *job.rank_work_ns.entry(rank).or_default() += running - spinning;
        }
        if !placed.gpu_nodes.is_empty() {
            *job.far_cpu_ns.get_or_insert(0) += self
                .cpu_nodes
                .get(&task.cpu)
                .filter(|node| !placed.gpu_nodes.contains(node))
                .map_or(0, |_| running);
        }
        // The runtime's own event thread always sleeps in the driver, so only a main thread counts.
        let awaits_gpu = task.clock.state == state::GPU && task.tid == task.pid;
        let round = rounds.entry(placed.job.clone()).or_default();
        round.work_ns += running - spinning;
        round.is_held_up |= spinning > 0 || awaits_gpu || task.clock.state == state::LOCK;
        Some(())
    }
}
