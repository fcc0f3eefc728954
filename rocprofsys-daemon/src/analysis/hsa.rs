//! What a job asks of the HSA runtime: waits, queues, copies, pool memory and code.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use rocprofsys_common::task::state;
use rocprofsys_proto::{self as proto, Copies, Finding, Function, Pool, Queue, Range, SignalWait};
use rustc_hash::FxHashMap;

use super::index::Index;
use super::{describe, finding};
use crate::catalog::{is_hsa, is_hsa_wait, values};
use crate::recording::Event;
use crate::text::{self, hex};

/// A wait that goes on this long, across retries, is worth a finding.
const STALLED_NS: u64 = 1_000_000_000;

/// A thread's time in HSA waits.
#[derive(Clone, Copy, Default)]
pub struct Waited {
    pub total_ns: u64,
    pub asleep_ns: u64,
}

#[derive(Default)]
struct Waits {
    tids: BTreeSet<u32>,
    calls: u64,
    timeouts: u64,
    time: Waited,
    longest_ns: u64,
    /// The longest run that had to retry, and the longest still going at the end.
    retried_ns: u64,
    ongoing_ns: Option<u64>,
}

/// Process, signal and call site.
type WaitKey = (u32, u64, u64);

pub struct Hsa<'a> {
    index: &'a Index<'a>,
    waits: BTreeMap<WaitKey, Waits>,
    /// Each thread's run of retries: its last wait, the time so far and when that wait ended.
    retries: FxHashMap<u32, (WaitKey, u64, u64)>,
    /// By position in the index.
    pub waited: Vec<Waited>,
    queues: Vec<Queue>,
    /// The agents on which each process made a queue.
    pub queue_agents: BTreeSet<(u32, u32)>,
    copies: BTreeMap<(&'static str, u64), (u64, u64)>,
    pools: BTreeMap<(u32, u64), Pool>,
    /// By process and pointer: the pool and size.
    allocations: FxHashMap<(u32, u64), (u64, u64)>,
    code_objects: u64,
    code_loading_ns: u64,
}

impl<'a> Hsa<'a> {
    pub fn new(index: &'a Index) -> Self {
        let (waits, retries, queues, queue_agents, copies, pools, allocations) = Default::default();
        let waited = vec![Waited::default(); index.threads.len()];
        Self {
            index,
            waits,
            retries,
            waited,
            queues,
            queue_agents,
            copies,
            pools,
            allocations,
            code_objects: 0,
            code_loading_ns: 0,
        }
    }

    /// Gives the process's pool memory outstanding, if the call has changed it.
    pub fn returned(&mut self, call: Event, done: Event, range: &mut Range) -> Option<u64> {
        let function =
            self.index.function(call.header.code).filter(|function| is_hsa(function.domain_id))?;
        let (pid, ns, output) = (
            call.header.pid,
            done.header.time.saturating_sub(call.header.time),
            done.returned()?.output,
        );
        range.hsa_calls += 1;
        if describe::has_failed(function, done.word(1)) {
            range.failed_calls += 1;
            return None;
        }
        let agent = |parameter| {
            values::agent(call.argument(parameter), describe::input(function, call, parameter)?)
        };
        match function.name.as_str() {
            name if is_hsa_wait(name) => {
                self.wait(
                    function,
                    call,
                    done.header.time,
                    done.returned()?.asleep,
                    has_timed_out(function, call, done.word(1)),
                );
                range.hsa_wait_ns += ns;
            }
            "hsa_queue_create" => {
                let known = agent(0).and_then(|object| {
                    self.index.origin.agents.iter().find(|known| known.id == object.id)
                });
                let name = known.map_or_else(
                    || describe::argument(self.index, function, call, None, 0),
                    |known| format!("agent {} ({})", known.id, known.name),
                );
                self.queue_agents.extend(agent(0).map(|object| (pid, object.id)));
                self.queues.push(Queue {
                    pid,
                    queue: hex(output),
                    agent: name,
                    packets: call.argument(1) as u32,
                    destroyed: false,
                });
            }
            "hsa_queue_destroy" => {
                let address = hex(call.argument(0));
                self.queues
                    .iter_mut()
                    .rfind(|queue| queue.pid == pid && queue.queue == address)?
                    .destroyed = true;
            }
            "hsa_memory_copy" => self.copy("unknown", call.argument(2), range),
            "hsa_amd_memory_async_copy" | "hsa_amd_memory_async_copy_on_engine" => {
                let direction =
                    match agent(3).zip(agent(1)).map(|(from, to)| (from.is_gpu, to.is_gpu)) {
                        Some((false, true)) => "host_to_device",
                        Some((true, false)) => "device_to_host",
                        Some((true, true)) => "device_to_device",
                        Some((false, false)) => "host_to_host",
                        None => "unknown",
                    };
                self.copy(direction, call.argument(4), range);
            }
            "hsa_amd_memory_pool_allocate" => {
                let (handle, bytes) = (call.argument(0), call.argument(1));
                let pool = self.pools.entry((pid, handle)).or_insert_with(|| Pool {
                    pid,
                    pool: hex(handle),
                    ..Pool::default()
                });
                (pool.allocations, pool.allocated_bytes) =
                    (pool.allocations + 1, pool.allocated_bytes + bytes);
                pool.outstanding_bytes += bytes;
                pool.peak_bytes = pool.peak_bytes.max(pool.outstanding_bytes);
                range.allocated_bytes += bytes;
                self.allocations.insert((pid, output), (handle, bytes));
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
    pub fn unfinished(&mut self, call: Event, thread: &proto::ThreadFact, range: &mut Range) {
        if let Some(function) =
            self.index.function(call.header.code).filter(|function| is_hsa_wait(&function.name))
        {
            let (until, is_sleep) = (self.index.facts.until, |state: u32| state > state::RUNNABLE);
            let finished: u64 = (0..)
                .zip(&thread.spent)
                .filter(|&(state, _)| is_sleep(state))
                .map(|(_, ns)| ns)
                .sum();
            let asleep = finished
                + if is_sleep(thread.state) { until.saturating_sub(thread.since) } else { 0 };
            let (waits, run_ns) = self.wait(function, call, until, asleep, false);
            waits.ongoing_ns = waits.ongoing_ns.max(Some(run_ns));
            range.hsa_wait_ns += until.saturating_sub(call.header.time);
        }
    }

    fn wait(
        &mut self,
        function: &Function,
        call: Event,
        end: u64,
        asleep_by_end: u64,
        timed_out: bool,
    ) -> (&mut Waits, u64) {
        let (header, entry) =
            (call.header, call.call().copied().unwrap_or(zerocopy::FromZeros::new_zeroed()));
        let first_of_many =
            describe::input(function, call, 1).and_then(|signals| signals.first().copied());
        let key = (header.pid, first_of_many.unwrap_or(call.argument(0)), entry.caller);
        let total_ns = end.saturating_sub(header.time);
        let asleep_ns = asleep_by_end.saturating_sub(entry.asleep).min(total_ns);
        let earlier = self
            .retries
            .remove(&header.tid)
            .filter(|(last, ..)| (last.0, last.1) == (key.0, key.1));
        let run_ns = total_ns + earlier.map_or(0, |(_, ns, _)| ns);
        self.retries.extend(timed_out.then_some((header.tid, (key, run_ns, end))));
        let (waits, thread) =
            (self.waits.entry(key).or_default(), self.index.thread_at(header.tid, header.time));
        for time in [Some(&mut waits.time), thread.map(|thread| &mut self.waited[thread])]
            .into_iter()
            .flatten()
        {
            (time.total_ns, time.asleep_ns) =
                (time.total_ns + total_ns, time.asleep_ns + asleep_ns);
        }
        waits.tids.insert(header.tid);
        (waits.calls, waits.timeouts, waits.longest_ns) =
            (waits.calls + 1, waits.timeouts + u64::from(timed_out), waits.longest_ns.max(run_ns));
        waits.retried_ns = waits.retried_ns.max(earlier.map_or(0, |_| run_ns));
        (waits, run_ns)
    }

    fn copy(&mut self, direction: &'static str, bytes: u64, range: &mut Range) {
        let (count, total) = self
            .copies
            .entry((direction, bytes.checked_next_power_of_two().unwrap_or(u64::MAX)))
            .or_default();
        (*count, *total) = (*count + 1, total.saturating_add(bytes));
        range.copied_bytes = range.copied_bytes.saturating_add(bytes);
    }

    fn outstanding(&self, pid: u32) -> u64 {
        self.pools.range((pid, 0)..=(pid, u64::MAX)).map(|(_, pool)| pool.outstanding_bytes).sum()
    }

    pub fn finish(mut self) -> (proto::Hsa, Vec<Finding>) {
        let (index, split) = (self.index, self.index.had_domain("wait"));
        // The end can also fall in the moment between two retries.
        for &(key, run_ns, _) in
            self.retries.values().filter(|(_, _, end)| end + STALLED_NS / 100 > index.facts.until)
        {
            self.waits
                .entry(key)
                .and_modify(|waits| waits.ongoing_ns = waits.ongoing_ns.max(Some(run_ns)));
        }
        let describe = |(&(pid, signal, caller), waits): (&WaitKey, &Waits)| SignalWait {
            pid,
            signal: hex(signal),
            call_site: index.code_name(pid, caller),
            tids: waits.tids.iter().copied().collect(),
            calls: waits.calls,
            timeouts: waits.timeouts,
            total_ns: waits.time.total_ns,
            asleep_ns: split.then_some(waits.time.asleep_ns),
            spinning_ns: split.then_some(waits.time.total_ns - waits.time.asleep_ns),
            longest_ns: waits.longest_ns,
            in_progress: waits.ongoing_ns.is_some(),
        };
        let described = self
            .waits
            .iter()
            .map(|entry| (describe(entry), entry.1))
            .sorted_by_key(|(wait, _)| !wait.total_ns)
            .collect_vec();
        let findings = described
            .iter()
            .filter_map(|(wait, runs)| stall(wait, runs, index.duration()))
            .take(5)
            .collect();
        let waits = described.into_iter().map(|(wait, _)| wait).collect();
        let copies =
            self.copies.into_iter().map(|((direction, size_class_bytes), (count, bytes))| Copies {
                direction: direction.into(),
                size_class_bytes,
                count,
                bytes,
            });
        let Self { queues, code_objects, code_loading_ns, .. } = self;
        (
            proto::Hsa {
                waits,
                queues,
                copies: copies.collect(),
                pools: self.pools.into_values().collect(),
                code_objects,
                code_loading_ns,
            },
            findings,
        )
    }
}

/// A wait returns the signal's value whether or not its condition holds.
fn has_timed_out(function: &Function, call: Event, result: u64) -> bool {
    let (value, wanted) = (result as i64, call.argument(2) as i64);
    match (function.name.starts_with("hsa_signal_wait_"), call.argument(1) as u32) {
        (true, 0) => value != wanted,
        (true, 1) => value == wanted,
        (true, 2) => value >= wanted,
        (true, _) => value < wanted,
        (false, _) => function.result == "int" && result as u32 == u32::MAX,
    }
}

/// Waiting for the GPU is what a healthy job does. One long run of waits for a signal is not.
fn stall(wait: &SignalWait, runs: &Waits, session_ns: u64) -> Option<Finding> {
    let long_enough = (session_ns / 2).clamp(STALLED_NS / 10, STALLED_NS);
    let (verb, run_ns) = match runs.ongoing_ns.filter(|&ns| ns >= long_enough) {
        Some(ns) => ("is still waiting, after", ns),
        None => ("waited", Some(runs.retried_ns).filter(|&ns| ns >= STALLED_NS)?),
    };
    let manner = match wait.spinning_ns {
        Some(spinning) if spinning * 2 > wait.total_ns => " It spins, so it looks busy.",
        Some(_) => " It sleeps meanwhile.",
        None => "",
    };
    let retries = if wait.timeouts > 0 {
        format!(", with {}", text::count(wait.timeouts, "timeout"))
    } else {
        String::new()
    };
    let (tids, time, SignalWait { signal, call_site, .. }) =
        (text::some_of(&wait.tids, 4), text::duration(run_ns), wait);
    let text = format!(
        "Thread {tids} {verb} {time}, for HSA signal {signal} in {call_site}{retries}.{manner}"
    );
    Some(finding("hsa_wait", text, wait.tids.clone()))
}
