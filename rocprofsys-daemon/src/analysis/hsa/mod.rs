//! What a job asks of the HSA runtime: waits, queues, copies, pool memory and code.

mod waits;

use std::collections::{BTreeMap, BTreeSet};

use rocprofsys_proto::{self as proto, Copies, Finding, Function, Pool, Queue, Range, ThreadFact};
use rustc_hash::FxHashMap;
pub use waits::Waited;
use waits::Waits;

use super::describe;
use super::index::Index;
use crate::catalog::values::{self, AgentObject};
use crate::catalog::{is_hsa, is_hsa_wait};
use crate::recording::Event;
use crate::text::hex;

pub struct Hsa<'a> {
    index: &'a Index<'a>,
    waits: Waits<'a>,
    queues: Vec<Queue>,
    /// The agents on which each process made a queue.
    pub queue_agents: BTreeSet<(u32, u32)>,
    /// By direction and size class.
    copies: BTreeMap<(&'static str, u64), Copies>,
    /// By process and handle.
    pools: BTreeMap<(u32, u64), Pool>,
    /// By process and pointer: the pool and size.
    allocations: FxHashMap<(u32, u64), (u64, u64)>,
    code_objects: u64,
    code_loading_ns: u64,
}

impl<'a> Hsa<'a> {
    pub fn new(index: &'a Index) -> Self {
        Self {
            index,
            waits: Waits::new(index),
            queues: Vec::new(),
            queue_agents: BTreeSet::new(),
            copies: BTreeMap::new(),
            pools: BTreeMap::new(),
            allocations: FxHashMap::default(),
            code_objects: 0,
            code_loading_ns: 0,
        }
    }

    /// By position in the index.
    pub fn waited(&self) -> &[Waited] {
        &self.waits.waited
    }

    /// Gives the process's pool memory outstanding, if the call has changed it.
    pub fn returned(&mut self, call: Event, done: Event, range: &mut Range) -> Option<u64> {
        let function = self.index.function(call.header.code).filter(|own| is_hsa(own.domain_id))?;
        let pid = call.header.pid;
        let ns = done.header.time.saturating_sub(call.header.time);
        let output = done.returned()?.output;
        range.hsa_calls += 1;
        match function.name.as_str() {
            _ if describe::has_failed(function, done.word(1)) => range.failed_calls += 1,
            name if is_hsa_wait(name) => {
                self.waits.returned(function, call, done);
                range.hsa_wait_ns += ns;
            }
            "hsa_queue_create" => self.create_queue(function, call, output),
            "hsa_queue_destroy" => {
                let address = hex(call.argument(0));
                let is_it = |queue: &&mut Queue| queue.pid == pid && queue.queue == address;
                self.queues.iter_mut().rfind(is_it)?.destroyed = true;
            }
            "hsa_memory_copy" => self.copy("unknown", call.argument(2), range),
            "hsa_amd_memory_async_copy" | "hsa_amd_memory_async_copy_on_engine" => {
                self.copy(direction(function, call), call.argument(4), range);
            }
            "hsa_amd_memory_pool_allocate" => {
                range.allocated_bytes += call.argument(1);
                self.allocate(pid, call.argument(0), call.argument(1), output);
                return Some(self.outstanding(pid));
            }
            "hsa_amd_memory_pool_free" | "hsa_memory_free" => {
                let (handle, bytes) = self.allocations.remove(&(pid, call.argument(0)))?;
                self.pools.get_mut(&(pid, handle))?.outstanding_bytes -= bytes;
                return Some(self.outstanding(pid));
            }
            name @ ("hsa_executable_load_agent_code_object" | "hsa_executable_freeze") => {
                self.code_objects += u64::from(name.ends_with("object"));
                self.code_loading_ns += ns;
                range.code_loading_ns += ns;
            }
            _ => {}
        }
        None
    }

    /// A call that its thread was still inside at the end.
    pub fn unfinished(&mut self, call: Event, thread: &ThreadFact, range: &mut Range) {
        let function = self.index.function(call.header.code);
        if let Some(function) = function.filter(|function| is_hsa_wait(&function.name)) {
            self.waits.unfinished(function, call, thread);
            range.hsa_wait_ns += self.index.facts.until.saturating_sub(call.header.time);
        }
    }

    pub fn finish(self) -> (proto::Hsa, Vec<Finding>) {
        let (waits, findings) = self.waits.finish();
        let hsa = proto::Hsa {
            waits,
            queues: self.queues,
            copies: self.copies.into_values().collect(),
            pools: self.pools.into_values().collect(),
            code_objects: self.code_objects,
            code_loading_ns: self.code_loading_ns,
        };
        (hsa, findings)
    }

    fn create_queue(&mut self, function: &Function, call: Event, queue: u64) {
        let pid = call.header.pid;
        let id = agent(function, call, 0).map(|object| object.id);
        let agent = match self.index.origin.agents.iter().find(|known| Some(known.id) == id) {
            Some(known) => format!("agent {} ({})", known.id, known.name),
            None => describe::argument(self.index, function, call, None, 0),
        };
        self.queue_agents.extend(id.map(|id| (pid, id)));
        let packets = call.argument(1) as u32;
        self.queues.push(Queue { pid, queue: hex(queue), agent, packets, destroyed: false });
    }

    fn copy(&mut self, direction: &'static str, bytes: u64, range: &mut Range) {
        let size_class_bytes = bytes.checked_next_power_of_two().unwrap_or(u64::MAX);
        let new = || Copies { direction: direction.into(), size_class_bytes, ..Copies::default() };
        let copies = self.copies.entry((direction, size_class_bytes)).or_insert_with(new);
        copies.count += 1;
        copies.bytes = copies.bytes.saturating_add(bytes);
        range.copied_bytes = range.copied_bytes.saturating_add(bytes);
    }

    fn allocate(&mut self, pid: u32, handle: u64, bytes: u64, pointer: u64) {
        let new = || Pool { pid, pool: hex(handle), ..Pool::default() };
        let pool = self.pools.entry((pid, handle)).or_insert_with(new);
        pool.allocations += 1;
        pool.allocated_bytes += bytes;
        pool.outstanding_bytes += bytes;
        pool.peak_bytes = pool.peak_bytes.max(pool.outstanding_bytes);
        self.allocations.insert((pid, pointer), (handle, bytes));
    }

    fn outstanding(&self, pid: u32) -> u64 {
        self.pools.range((pid, 0)..=(pid, u64::MAX)).map(|(_, pool)| pool.outstanding_bytes).sum()
    }
}

fn agent(function: &Function, call: Event, parameter: usize) -> Option<AgentObject> {
    values::agent(call.argument(parameter), describe::input(function, call, parameter)?)
}

fn direction(copy: &Function, call: Event) -> &'static str {
    match [3, 1].map(|parameter| agent(copy, call, parameter).map(|object| object.is_gpu)) {
        [Some(false), Some(true)] => "host_to_device",
        [Some(true), Some(false)] => "device_to_host",
        [Some(true), Some(true)] => "device_to_device",
        [Some(false), Some(false)] => "host_to_host",
        _ => "unknown",
    }
}
