//! A snapshot of what each thread waits for, taken without stopping, signalling or tracing it.
//!
//! The threads are listed before and after their memory is read. One that slept through both
//! listings is steady, and only steady threads count towards a deadlock.

mod owners;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use itertools::Itertools;
use rocprofsys_common::access::denial;
use rocprofsys_common::task::{Task, state};
use rocprofsys_proto::{self as proto, Inspection, Location, ThreadState, WaitsOn};

use super::unwinder::{read_copies, stack_bytes};
use super::{Context, Requester, enrol};
use crate::analysis::hang;
use crate::analysis::primitive::{self, Primitive};
use crate::probe::{Probes, Purpose, Ring};
use crate::target::elf::StackBytes;
use crate::target::names::Names;
use crate::target::python::Interpreter;
use crate::target::{Process, Selector, Space, workload};
use crate::text::{from_c_string, hex};

const SAMPLE_PERIOD_NS: u64 = 2_000_000;
const SAMPLE_TIME: Duration = Duration::from_millis(40);
const MAX_STACK_BYTES: u64 = 256 << 10;
const STACKS_AT_ONCE: usize = 128;
/// A lock that merely looks abandoned must stay so for this long.
const SECOND_LOOK: Duration = Duration::from_millis(150);
/// How many times to add the processes that own the locks found so far.
const MAX_WIDENINGS: usize = 4;

/// One process, open for the time of an inspection.
struct Subject {
    process: Arc<Process>,
    space: Space,
    namespace: Option<u64>,
}

struct Inspector<'a> {
    requester: &'a Requester,
    probes: &'a Probes,
    subjects: BTreeMap<u32, Subject>,
    not_measured: Vec<String>,
}

pub fn target(requester: &Requester, selector: &Selector) -> Result<Inspection> {
    let (probes, mut rings) = Probes::load(requester.client, Purpose::Snapshot)?;
    let enrolled = enrol::target(&probes, selector)?;
    let mut inspector = Inspector::new(requester, &probes);
    if enrolled.denied > 0 {
        inspector.not_measured.push(format!(
            "{} of the target's processes are not yours to inspect.",
            enrolled.denied
        ));
    }
    let mut tasks = enrolled.tasks;
    let samples = inspector.sample(&tasks, &mut rings.stacks);
    let mut threads = inspector.describe(&tasks, &samples);
    for _ in 0..MAX_WIDENINGS {
        let outsiders = owners::outside_processes(&threads, &tasks);
        if outsiders
            .iter()
            .filter(|&&pid| !probes.slot.has_member(pid) && probes.slot.add_member(pid).is_ok())
            .count()
            == 0
        {
            break;
        }
        tasks = inspector.list()?;
        threads = inspector.describe(&tasks, &samples);
    }
    inspector.add_python(&tasks, &mut threads);
    let mut inspection = inspector.conclude(&tasks, threads)?;
    inspection.findings.extend(crate::analysis::ranks::groups([&inspection].into_iter()).1);
    Ok(inspection)
}

/// The same for a session's sleeping threads, to go in its recording.
pub fn sleepers(context: &Context) -> Result<Inspection> {
    let requester = Requester {
        client: context.client,
        config: context.config.clone(),
        library: context.library.clone(),
    };
    let mut inspector = Inspector::new(&requester, &context.probes);
    let tasks = inspector.list()?;
    let threads = inspector.describe(&tasks, &HashMap::new());
    inspector.conclude(&tasks, threads)
}

/// Code addresses, innermost first.
type Addresses = Vec<u64>;

impl<'a> Inspector<'a> {
    fn new(requester: &'a Requester, probes: &'a Probes) -> Self {
        Self { requester, probes, subjects: BTreeMap::new(), not_measured: Vec::new() }
    }

    fn list(&self) -> Result<Vec<Task>> {
        Ok(self.probes.tasks()?.into_iter().filter(|task| task.denial == denial::NONE).collect())
    }

    fn open(&mut self, tasks: &[Task]) {
        for task in tasks
            .iter()
            .unique_by(|task| task.pid)
            .filter(|task| !self.subjects.contains_key(&task.pid))
            .collect_vec()
        {
            let Ok(process) = Process::open(task.pid, task.tid, self.requester.client) else {
                continue;
            };
            let Ok(space) = Space::read(&process, &self.requester.library, &Space::default())
            else {
                continue;
            };
            self.not_measured.extend(
                space
                    .unreadable
                    .iter()
                    .map(|(name, reason)| format!("{name} has no symbols: {reason}.")),
            );
            self.subjects.insert(
                task.pid,
                Subject { namespace: process.pid_namespace(), process: Arc::new(process), space },
            );
        }
    }

    /// A running thread has no registers to read, so those get a brief CPU sample.
    fn sample(&mut self, tasks: &[Task], ring: &mut Ring) -> HashMap<u32, Vec<Addresses>> {
        let running = tasks.iter().any(|task| task.kernel_state == 0);
        let (start, sampling) =
            (Instant::now(), self.probes.sample(running.then_some(SAMPLE_PERIOD_NS)));
        self.not_measured.extend(
            sampling.err().map(|error| format!("Running threads were not sampled: {error:#}.")),
        );
        self.open(tasks);
        let mut copies = Vec::new();
        while running
            && (copies.is_empty() || start.elapsed() < SAMPLE_TIME)
            && start.elapsed() < 5 * SAMPLE_TIME
        {
            std::thread::sleep(Duration::from_nanos(SAMPLE_PERIOD_NS));
            copies.extend(read_copies(ring).0);
        }
        let _ = self.probes.sample(None);
        self.unwind(copies.into_iter().map(|(copy, bytes)| (copy.pid, (copy.tid, bytes))))
            .into_group_map()
    }

    /// Takes stacks by process and thread.
    fn unwind(
        &mut self,
        stacks: impl Iterator<Item = (u32, (u32, StackBytes))>,
    ) -> std::vec::IntoIter<(u32, Addresses)> {
        let mut unwound = Vec::new();
        for (pid, stacks) in stacks.into_group_map() {
            let (tids, stacks): (Vec<_>, Vec<_>) = stacks.into_iter().unzip();
            match self
                .subjects
                .get(&pid)
                .map(|subject| self.requester.library.unwind(&subject.space, stacks))
            {
                Some(Ok(addresses)) => unwound.extend(tids.into_iter().zip(addresses)),
                Some(Err(error)) => {
                    self.not_measured.push(format!("Process {pid} has no stacks: {error:#}."))
                }
                None => {}
            }
        }
        unwound.into_iter()
    }

    /// Reads each thread's stack in place. It holds still if the thread is off its CPU.
    fn read_stacks(&mut self, tasks: &[Task]) -> HashMap<u32, Addresses> {
        let maps: HashMap<_, _> = self
            .subjects
            .iter()
            .map(|(&pid, subject)| (pid, subject.process.maps().unwrap_or_default()))
            .collect();
        let mut unwound = HashMap::new();
        for batch in tasks.chunks(STACKS_AT_ONCE) {
            let read = |task: &Task| {
                let (maps, sp) = (maps.get(&task.pid)?, task.registers.sp);
                let end = maps
                    .get(maps.partition_point(|map| map.address.1 <= sp))
                    .filter(|map| map.address.0 <= sp)?
                    .address
                    .1;
                let bytes = self.subjects[&task.pid]
                    .process
                    .read(sp, (end - sp).min(MAX_STACK_BYTES) as usize);
                Some((task.pid, (task.tid, stack_bytes(task.registers, bytes))))
            };
            let stacks = batch.iter().filter_map(read).collect_vec();
            unwound.extend(self.unwind(stacks.into_iter()));
        }
        unwound
    }

    fn describe(
        &mut self,
        tasks: &[Task],
        samples: &HashMap<u32, Vec<Addresses>>,
    ) -> Vec<ThreadState> {
        self.open(tasks);
        let in_place = self.read_stacks(tasks);
        let stacks_of =
            |task: &Task| match samples.get(&task.tid).filter(|_| task.kernel_state == 0) {
                Some(sampled) => sampled.iter().collect_vec(),
                None => in_place.get(&task.tid).into_iter().collect(),
            };
        let locate = |&(pid, address): &(u32, u64)| self.subjects.get(&pid)?.space.locate(address);
        let mut names = Names::new(&self.requester.library);
        let code = tasks
            .iter()
            .flat_map(|task| {
                stacks_of(task).into_iter().flatten().map(|&address| (task.pid, address))
            })
            .unique()
            .collect_vec();
        let locations: HashMap<_, _> = code
            .iter()
            .copied()
            .zip(names.of_code(&code.iter().map(locate).collect_vec()))
            .collect();
        let futexes = tasks
            .iter()
            .map(|task| (task.pid, task.syscall.awaited_futex().unwrap_or(0)))
            .collect_vec();
        let variables = names.of_data(&futexes.iter().map(locate).collect_vec());

        let owners = owners::Owners::new(tasks, &self.subjects, self.requester.client);
        let describe = |(task, variable): (&Task, Option<(String, u64)>)| {
            let frames = |addresses: &Addresses| {
                addresses.iter().map(|&address| &locations[&(task.pid, address)]).collect_vec()
            };
            let mut thread =
                describe_thread(task, stacks_of(task).into_iter().map(frames).collect());
            if let Some(futex) = task.syscall.awaited_futex().filter(|_| thread.state == "blocked")
            {
                let is_lock = task.syscall.state(task.kernel_state) == state::LOCK;
                let kind = Primitive::of(
                    &thread.stack,
                    is_lock,
                    variable.as_ref().map_or("", |(symbol, _)| symbol),
                );
                let (owner_tid, owner_gone) = owners.of(task, kind, &thread.stack);
                thread.waits_on = Some(WaitsOn {
                    kind: kind.name().into(),
                    address: hex(kind.object(futex)),
                    name: variable
                        .map(|(symbol, offset)| kind.variable(&symbol, offset, futex))
                        .unwrap_or_default(),
                    owner_tid,
                    owner_gone: owner_gone.into(),
                    timed: task.syscall.has_futex_timeout(),
                    // glibc joins through a shared futex, which only the thread's exit wakes.
                    shared: !task.syscall.is_private_futex() && kind != Primitive::Join,
                });
            }
            thread
        };
        let threads = tasks.iter().zip(variables).map(describe).collect();
        self.not_measured.extend(names.failures);
        threads
    }

    fn add_python(&mut self, tasks: &[Task], threads: &mut [ThreadState]) {
        let interpreters =
            self.subjects.iter().filter(|(_, subject)| subject.space.has(|file| file.is_python));
        for (&pid, subject) in interpreters {
            let found =
                Interpreter::open(subject.process.clone(), &self.requester.config.limits, false)
                    .and_then(|mut python| python.threads());
            let found = found.map_err(|error| {
                self.not_measured.push(format!("Process {pid} has no Python frames: {error:#}."))
            });
            for python in found.unwrap_or_default() {
                if let Some(index) =
                    tasks.iter().position(|task| (task.pid, task.handle) == (pid, python.handle))
                {
                    let thread = &mut threads[index];
                    (thread.python_stack, thread.python_sources) =
                        python.frames.into_iter().unzip();
                    thread.name = Some(python.name)
                        .filter(|name| !name.is_empty())
                        .unwrap_or(std::mem::take(&mut thread.name));
                }
            }
        }
    }

    fn conclude(mut self, tasks: &[Task], mut threads: Vec<ThreadState>) -> Result<Inspection> {
        self.mark_steady(tasks, &mut threads)?;
        if hang::findings(&threads).iter().any(hang::needs_second_look) {
            std::thread::sleep(SECOND_LOOK);
            self.mark_steady(tasks, &mut threads)?;
        }
        // A process that is no longer the client's may have changed hands while it was read.
        self.subjects.retain(|_, subject| subject.process.is_traceable());
        threads.retain(|thread| self.subjects.contains_key(&thread.pid));
        let describe = |(&pid, Subject { process, .. }): (&u32, &Subject)| proto::Process {
            pid,
            parent_pid: process.status_field("PPid").unwrap_or(0) as u32,
            command: process.command(),
            workload: Some(workload::of(process)),
            ..Default::default()
        };
        Ok(Inspection {
            host: self.requester.config.host.name(),
            findings: hang::findings(&threads),
            groups: hang::groups(&threads),
            processes: self.subjects.iter().map(describe).collect(),
            not_measured: self.not_measured.into_iter().unique().collect(),
            threads,
        })
    }

    fn mark_steady(&self, before: &[Task], threads: &mut [ThreadState]) -> Result<()> {
        let after: HashMap<_, _> = self.list()?.into_iter().map(|task| (task.tid, task)).collect();
        for (task, thread) in before.iter().zip(threads) {
            let slept = after
                .get(&task.tid)
                .is_some_and(|later| later.kernel_state != 0 && later.sleeps == task.sleeps);
            thread.steady = task.kernel_state != 0 && slept;
        }
        Ok(())
    }
}

/// Shows the stack that most of the samples agree on.
fn describe_thread(task: &Task, stacks: Vec<Vec<&Location>>) -> ThreadState {
    const STOPPED_OR_TRACED: u64 = 4 | 8;
    let flatten = |stack: Vec<&Location>| {
        stack
            .into_iter()
            .flat_map(|l| &l.frames)
            .map(|f| (f.function.clone(), f.source.clone()))
            .unzip()
    };
    let stacks: Vec<(Vec<_>, Vec<_>)> = stacks.into_iter().map(flatten).collect();
    let polls = stacks.iter().map(|(stack, _)| primitive::polled(stack)).collect_vec();
    let polled = polls
        .iter()
        .flatten()
        .counts()
        .into_iter()
        .find(|&(_, count)| count * 10 >= polls.len() * 8)
        .map(|(&kind, _)| kind);
    let fitting = stacks
        .iter()
        .zip(&polls)
        .filter(|(_, poll)| polled.is_none() || **poll == polled)
        .map(|(stack, _)| stack)
        .collect_vec();
    let counts = fitting.iter().counts_by(|(stack, _)| stack);
    let (stack, sources) = fitting
        .iter()
        .max_by_key(|(stack, _)| counts[stack])
        .map(|&found| found.clone())
        .unwrap_or_default();
    let state = match task.syscall.state(task.kernel_state) {
        _ if task.kernel_state & STOPPED_OR_TRACED != 0 => "stopped",
        state::RUNNABLE if polled.is_some() => "spinning",
        state::RUNNABLE => "running",
        state::FUTEX | state::LOCK => "blocked",
        state::GPU => "gpu",
        state::IO => "io",
        _ => "sleeping",
    };
    let waits_on = polled.map(|kind| WaitsOn { kind: kind.name().into(), ..WaitsOn::default() });
    ThreadState {
        tid: task.tid,
        pid: task.pid,
        name: from_c_string(&task.name),
        state: state.into(),
        stack,
        sources,
        waits_on,
        ..ThreadState::default()
    }
}
