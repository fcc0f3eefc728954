//! One session's BPF programs and maps. No other module knows aya.

mod dispatcher;
pub mod doctor;
pub mod janitor;
mod layout;
mod lease;
mod object;
mod ring;
mod tracefs;
pub mod uprobes;
pub mod uretprobes;

use std::io::Read;
use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{Array, HashMap, MapData};
use aya::programs::perf_event::{
    PerfEventConfig, PerfEventLink, PerfEventScope, SamplePolicy, SoftwareEvent,
};
use aya::programs::tp_btf::BtfTracePointLink;
use aya::programs::{Iter, PerfEvent, UProbe};
use aya_log::EbpfLogger;
use dispatcher::HOOKS;
pub use dispatcher::Slot;
use object::{Kernel, Plain, Sizes, program, skipped_runs, take_map, tracepoint};
use parking_lot::Mutex;
pub use ring::{Doorbell, Ring};
use rocprofsys_common::access::Client;
use rocprofsys_common::control::{Control, LockKey, LockTotal, Losses};
use rocprofsys_common::filter::Filter;
use rocprofsys_common::site::{MAX_GROUPS, SITES_PER_GROUP, Site};
use rocprofsys_common::task::Task;
use uprobes::{Anchor, Group};
use zerocopy::FromBytes;

/// `CLOCK_MONOTONIC`, the probes' clock.
pub fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Checks the privileges, and reads the kernel's BTF ahead of the first session.
pub fn prepare() -> Result<()> {
    doctor::require_privileges()?;
    Kernel::get().map(drop)
}

/// What the probes are for, which decides the sizes of their maps.
#[derive(Clone, Copy)]
pub enum Purpose {
    Session {
        ring_bytes: u32,
        threads: u32,
        samples: bool,
    },
    /// Each thread's totals, with few events and samples.
    Totals {
        threads: u32,
    },
    /// Listing threads, and a brief CPU sample.
    Snapshot,
}

impl Purpose {
    fn sizes(self) -> Result<Sizes> {
        const MIB: u32 = 1 << 20;
        let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)? as u32;
        Ok(match self {
            Self::Session { ring_bytes, threads, samples } => Sizes {
                events: ring_bytes,
                notices: 4 * MIB,
                // Samples pile up while the first symbols are read, for seconds on a crowded host.
                stacks: if samples { ring_bytes.clamp(16 * MIB, 512 * MIB) * 4 } else { 8 * MIB },
                threads,
                sites: MAX_GROUPS * SITES_PER_GROUP,
                // An LRU map sets entries aside for each CPU.
                in_flight: threads + 256 * cpus,
                lock_totals: 16384,
            },
            Self::Totals { threads } => Sizes {
                events: MIB / 4,
                notices: 2 * MIB,
                stacks: 4 * MIB,
                threads,
                ..Sizes::SMALLEST
            },
            // Room for a dozen samples from each CPU.
            Self::Snapshot => {
                Sizes { stacks: cpus.next_power_of_two() * MIB / 4, ..Sizes::SMALLEST }
            }
        })
    }
}

pub struct Rings {
    pub events: Ring,
    pub notices: Ring,
    pub stacks: Ring,
}

struct Programs {
    ebpf: Ebpf,
    links: Vec<BtfTracePointLink>,
    watches_migrations: bool,
    samplers: Vec<PerfEventLink>,
    log: Box<dyn FnMut() + Send>,
}

pub struct Probes {
    programs: Mutex<Programs>,
    control: Mutex<(Control, Array<MapData, Plain<Control>>)>,
    sites: Mutex<Array<MapData, Plain<Site>>>,
    losses: Array<MapData, Plain<Losses>>,
    lock_totals: HashMap<MapData, Plain<LockKey>, Plain<LockTotal>>,
    /// Last, so that the programs are detached before it is given up.
    pub slot: Slot,
}

impl Probes {
    pub fn load(client: Client, purpose: Purpose) -> Result<(Self, Rings)> {
        prepare()?;
        let slot = Slot::take(client)?;
        let kernel = Kernel::get()?;
        let sizes = purpose.sizes()?;
        let mut ebpf = kernel.load(slot.pins(), &sizes)?;
        program::<Iter>(&mut ebpf, "list_tasks")?
            .load("task", &kernel.btf)
            .context("the kernel refused the task iterator")?;

        let filter = Filter::new(0);
        let control = Control {
            member_bit: slot.bit(),
            client,
            stack_interval_ns: u64::MAX,
            wakeup_bytes: u64::from(sizes.events / 8),
            wait_events: 0,
            epoch: 0,
            many_groups: 0,
            filter,
        };
        let [events, notices, stacks] =
            ["EVENTS", "NOTICES", "STACKS"].map(|name| take_map(&mut ebpf, name).map(Ring));
        let mut logger = EbpfLogger::init(&mut ebpf)?;
        let probes = Self {
            control: Mutex::new((control, take_map(&mut ebpf, "CONTROL")?)),
            sites: Mutex::new(take_map(&mut ebpf, "SITES")?),
            losses: take_map(&mut ebpf, "LOSSES")?,
            lock_totals: take_map(&mut ebpf, "LOCK_TOTALS")?,
            programs: Mutex::new(Programs {
                ebpf,
                links: Vec::new(),
                watches_migrations: false,
                samplers: Vec::new(),
                log: Box::new(move || logger.flush()),
            }),
            slot,
        };
        probes.steer(|_| {})?;
        if !matches!(purpose, Purpose::Snapshot) {
            probes.slot.expect_forks();
            for event in ["exit", "exec", "fork"] {
                probes
                    .programs
                    .lock()
                    .attach(&format!("on_{event}"), &format!("sched_process_{event}"))?;
            }
        }
        Ok((probes, Rings { events: events?, notices: notices?, stacks: stacks? }))
    }

    /// Changes the filter or a rate. It takes effect at once.
    pub fn steer(&self, change: impl FnOnce(&mut Control)) -> Result<()> {
        let (control, map) = &mut *self.control.lock();
        change(control);
        Ok(map.set(0, Plain(*control), 0)?)
    }

    pub fn watch_scheduler(&self, on: bool) -> Result<()> {
        let ebpf = &mut self.programs.lock().ebpf;
        let mut load = |(name, suffix)| {
            anyhow::Ok(tracepoint(ebpf, &format!("on_{suffix}"), name)?.fd()?.try_clone()?)
        };
        self.slot.listen(if on { Some([load(HOOKS[0])?, load(HOOKS[1])?]) } else { None })
    }

    /// Migrations are rare, so once attached this is left to the filter.
    pub fn watch_migrations(&self) -> Result<()> {
        let mut programs = self.programs.lock();
        if !programs.watches_migrations {
            programs.attach("on_migrate", "mm_migrate_pages")?;
            programs.watches_migrations = true;
        }
        Ok(())
    }

    /// Copies the stack of any member that is running, this often on each CPU, or stops.
    pub fn sample(&self, period_ns: Option<u64>) -> Result<()> {
        let Programs { ebpf, samplers, .. } = &mut *self.programs.lock();
        samplers.clear();
        let Some(period_ns) = period_ns else { return Ok(()) };
        let program: &mut PerfEvent = program(ebpf, "on_sample")?;
        if program.fd().is_err() {
            program.load().context("the kernel refused the CPU sampler")?;
        }
        for cpu in aya::util::online_cpus().map_err(|(_, error)| error)? {
            let clock = PerfEventConfig::Software(SoftwareEvent::CpuClock);
            let scope = PerfEventScope::AllProcessesOneCpu { cpu };
            let link = program.attach(clock, scope, SamplePolicy::Period(period_ns), false)?;
            samplers.push(program.take_link(link)?);
        }
        Ok(())
    }

    pub fn set_site(&self, index: u32, site: Site) -> Result<()> {
        Ok(self.sites.lock().set(index, Plain(site), 0)?)
    }

    pub fn anchor(&self, group: &Arc<Group>, tid: u32) -> Result<Anchor> {
        if group.cookie != 0 {
            self.steer(|control| control.many_groups = 1)?;
        }
        let mut programs = self.programs.lock();
        let program: &mut UProbe = program(&mut programs.ebpf, "on_site")?;
        if program.fd().is_err() {
            program.load().context("the kernel refused the uprobe program")?;
        }
        group.anchor(tid, program.fd()?.as_fd())
    }

    /// Every live thread of every member. Those new to the session enter its thread table.
    pub fn tasks(&self) -> Result<Vec<Task>> {
        let mut file = {
            let mut programs = self.programs.lock();
            (programs.log)();
            let iterator: &mut Iter = program(&mut programs.ebpf, "list_tasks")?;
            let link = iterator.attach()?;
            iterator.take_link(link)?.into_file()?
        };
        let mut bytes = Vec::with_capacity(64 << 10);
        file.read_to_end(&mut bytes).context("cannot list the threads")?;
        let mut tasks =
            Vec::from_iter(bytes.chunks_exact(size_of::<Task>()).flat_map(Task::read_from_bytes));
        // Thread ids wrap, and a process's first thread here is the one that will hold its probes.
        tasks.sort_by_cached_key(|task| task.started);
        Ok(tasks)
    }

    pub fn losses(&self) -> Result<Box<Losses>> {
        Ok(Box::new(self.losses.get(&0, 0)?.0))
    }

    pub fn lock_totals(&self) -> impl Iterator<Item = (LockKey, LockTotal)> {
        self.lock_totals.iter().flatten().map(|(lock, total)| (lock.0, total.0))
    }

    /// How often the kernel skipped one of the programs because another was running on its CPU.
    pub fn skipped_runs(&self) -> u64 {
        skipped_runs(&self.programs.lock().ebpf) + self.slot.skipped_runs()
    }

    /// Makes every probe record nothing more. Detaching them takes longer, and can follow.
    pub fn silence(&self) -> Result<()> {
        self.steer(|control| control.member_bit = 0)?;
        self.sample(None)?;
        self.slot.listen(None)
    }
}

impl Programs {
    fn attach(&mut self, name: &str, event: &str) -> Result<()> {
        let program = tracepoint(&mut self.ebpf, name, event)?;
        let link = program.attach().with_context(|| format!("cannot attach to {event}"))?;
        self.links.push(program.take_link(link)?);
        Ok(())
    }
}
