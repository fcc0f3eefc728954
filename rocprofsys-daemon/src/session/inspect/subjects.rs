//! The processes of one inspection, and the stacks of their threads.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use itertools::Itertools;
use rocprofsys_common::task::Task;

use crate::probe::{Probes, Ring};
use crate::session::Requester;
use crate::session::unwinder::{read_copies, stack_bytes};
use crate::target::elf::StackBytes;
use crate::target::names::InFile;
use crate::target::{Process, Silent, Space};

const SAMPLE_PERIOD: Duration = Duration::from_millis(2);
const SAMPLE_TIME: Duration = Duration::from_millis(40);
/// How long to go on while no sample has come.
const LONGEST_SAMPLE_TIME: Duration = Duration::from_millis(200);
const MAX_STACK_BYTES: u64 = 256 << 10;
const STACKS_AT_ONCE: usize = 128;

/// Code addresses, innermost first.
pub type Addresses = Vec<u64>;
/// By thread.
pub type Samples = HashMap<u32, Vec<Addresses>>;

pub struct Subject {
    pub process: Arc<Process>,
    pub space: Space,
    pub pid_namespace: Option<u64>,
}

pub struct Subjects<'a> {
    pub requester: &'a Requester,
    pub by_pid: BTreeMap<u32, Subject>,
    pub not_measured: Vec<String>,
}

impl<'a> Subjects<'a> {
    pub fn new(requester: &'a Requester) -> Self {
        Self { requester, by_pid: BTreeMap::new(), not_measured: Vec::new() }
    }

    /// Opens the processes that are new. One that has just exited is passed over.
    pub fn open(&mut self, tasks: &[Task]) {
        for &Task { pid, tid, .. } in tasks.iter().unique_by(|task| task.pid) {
            if !self.by_pid.contains_key(&pid)
                && let Err(error) = self.open_one(pid, tid)
                && error.is::<Silent>()
            {
                self.not_measured.push(format!("Process {pid} is left out: {error}."));
            }
        }
    }

    fn open_one(&mut self, pid: u32, tid: u32) -> Result<()> {
        let process = Process::open(pid, tid, self.requester.client)?;
        let space = match Space::read(&process, &self.requester.library, &Space::default()) {
            // Its threads' states are still worth showing.
            Err(error) if error.is::<Silent>() => Space::default(),
            space => space?,
        };
        for (name, reason) in &space.unreadable {
            self.not_measured.push(format!("{name} has no symbols: {reason}."));
        }
        let pid_namespace = process.namespace("pid");
        self.by_pid.insert(pid, Subject { process: Arc::new(process), space, pid_namespace });
        Ok(())
    }

    pub fn locate(&self, pid: u32, address: u64) -> InFile {
        self.by_pid.get(&pid)?.space.locate(address)
    }

    /// A running thread has no registers to read, so those get a brief CPU sample.
    pub fn sample(&mut self, probes: &Probes, ring: &mut Ring, tasks: &[Task]) -> Samples {
        if tasks.iter().all(|task| task.kernel_state != 0) {
            return Samples::new();
        }
        let start = Instant::now();
        if let Err(error) = probes.sample(Some(SAMPLE_PERIOD.as_nanos() as u64)) {
            self.not_measured.push(format!("Running threads were not sampled: {error:#}."));
        }
        self.open(tasks);
        let mut copies = read_copies(ring).0;
        while start.elapsed() < if copies.is_empty() { LONGEST_SAMPLE_TIME } else { SAMPLE_TIME } {
            std::thread::sleep(SAMPLE_PERIOD);
            copies.extend(read_copies(ring).0);
        }
        let _ = probes.sample(None);

        let mut samples = Samples::new();
        for (pid, copies) in copies.into_iter().into_group_map_by(|(copy, _)| copy.pid) {
            let (copies, stacks): (Vec<_>, Vec<_>) = copies.into_iter().unzip();
            let unwound = self.try_stacks(pid, |subject, this| this.unwind(subject, stacks));
            for (copy, addresses) in copies.iter().zip(unwound) {
                samples.entry(copy.tid).or_default().push(addresses);
            }
        }
        samples
    }

    /// Reads each thread's stack in place. It holds still if the thread is off its CPU.
    pub fn read_stacks(&mut self, tasks: &[Task]) -> HashMap<u32, Addresses> {
        let mut by_thread = HashMap::new();
        for (pid, tasks) in tasks.iter().into_group_map_by(|task| task.pid) {
            let unwound = self.try_stacks(pid, |subject, this| this.read_in_place(subject, &tasks));
            by_thread.extend(tasks.iter().map(|task| task.tid).zip(unwound));
        }
        by_thread
    }

    fn read_in_place(&self, subject: &Subject, tasks: &[&Task]) -> Result<Vec<Addresses>> {
        let maps = subject.process.maps()?;
        let extent = |task: &&Task| {
            let sp = task.registers.sp;
            let map = maps.get(maps.partition_point(|map| map.address.1 <= sp));
            // Faulting in a file's page would hold the target's mmap lock while that lasts.
            let anonymous = map.filter(|map| map.address.0 <= sp && map.inode == 0);
            let end = anonymous.map_or(sp, |map| map.address.1);
            (sp, (end - sp).min(MAX_STACK_BYTES) as usize)
        };
        let mut unwound = Vec::new();
        for batch in tasks.chunks(STACKS_AT_ONCE) {
            let read = subject.process.read_all(batch.iter().map(extent).collect())?;
            let stacks =
                batch.iter().zip(read).map(|(task, bytes)| stack_bytes(task.registers, bytes));
            unwound.extend(self.unwind(subject, stacks.collect())?);
        }
        Ok(unwound)
    }

    fn unwind(&self, subject: &Subject, stacks: Vec<StackBytes>) -> Result<Vec<Addresses>> {
        self.requester.library.unwind(&subject.space, stacks)
    }

    /// Notes a failure, unless it is that the process has exited.
    fn try_stacks(
        &mut self,
        pid: u32,
        find: impl FnOnce(&Subject, &Self) -> Result<Vec<Addresses>>,
    ) -> Vec<Addresses> {
        let Some(subject) = self.by_pid.get(&pid) else { return Vec::new() };
        find(subject, self).unwrap_or_else(|error| {
            if subject.process.is_traceable() {
                self.not_measured.push(format!("Process {pid} has no stacks: {error:#}."));
            }
            Vec::new()
        })
    }
}
