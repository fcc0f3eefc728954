//! Waits for HSA signals: how long they took, whether they spun, and which have stalled.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use rocprofsys_common::task::state;
use rocprofsys_proto::{Finding, Function, SignalWait, ThreadFact};
use rustc_hash::FxHashMap;

use crate::analysis::index::Index;
use crate::analysis::{describe, finding};
use crate::recording::Event;
use crate::text::{self, hex};

/// A wait that goes on this long, across retries, is worth a finding.
const STALLED_NS: u64 = 1_000_000_000;
/// The longest that a loop takes between two waits for one signal.
const BETWEEN_RETRIES_NS: u64 = 10_000_000;
const MOST_FINDINGS: usize = 5;

/// A thread's time in HSA waits.
#[derive(Clone, Copy, Default)]
pub struct Waited {
    pub total_ns: u64,
    pub asleep_ns: u64,
}

impl Waited {
    fn add(&mut self, other: Self) {
        self.total_ns += other.total_ns;
        self.asleep_ns += other.asleep_ns;
    }
}

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
struct Site {
    pid: u32,
    signal: u64,
    caller: u64,
}

#[derive(Default)]
struct Tally {
    tids: BTreeSet<u32>,
    calls: u64,
    timeouts: u64,
    time: Waited,
    longest_ns: u64,
    /// The longest run that had to retry, and the longest still going at the end.
    retried_ns: u64,
    ongoing_ns: Option<u64>,
}

/// A thread's waits for one signal, of which the last has timed out.
struct Run {
    site: Site,
    ns: u64,
    until: u64,
}

#[derive(PartialEq)]
enum Outcome {
    Signalled,
    TimedOut,
    Ongoing,
}

pub struct Waits<'a> {
    index: &'a Index<'a>,
    tallies: BTreeMap<Site, Tally>,
    /// By thread.
    runs: FxHashMap<u32, Run>,
    /// By position in the index.
    pub waited: Vec<Waited>,
}

impl<'a> Waits<'a> {
    pub fn new(index: &'a Index) -> Self {
        let waited = vec![Waited::default(); index.threads.len()];
        Self { index, tallies: BTreeMap::new(), runs: FxHashMap::default(), waited }
    }

    pub fn returned(&mut self, function: &Function, call: Event, done: Event) {
        let timed_out = has_timed_out(function, call, done.word(1));
        let outcome = if timed_out { Outcome::TimedOut } else { Outcome::Signalled };
        let asleep = done.returned().map_or(0, |exit| exit.asleep);
        self.add(function, call, done.header.time, asleep, outcome);
    }

    pub fn unfinished(&mut self, function: &Function, call: Event, thread: &ThreadFact) {
        let until = self.index.facts.until;
        let mut asleep: u64 = thread.spent.iter().skip(state::RUNNABLE as usize + 1).sum();
        if thread.state > state::RUNNABLE {
            asleep += until.saturating_sub(thread.since);
        }
        self.add(function, call, until, asleep, Outcome::Ongoing);
    }

    /// `asleep` is the thread's time asleep by the `end`, since the session began.
    fn add(&mut self, function: &Function, call: Event, end: u64, asleep: u64, outcome: Outcome) {
        let (header, Some(entry)) = (call.header, call.call()) else { return };
        let first_of_many = describe::input(function, call, 1).and_then(<[u64]>::first);
        let signal = first_of_many.copied().unwrap_or(call.argument(0));
        let site = Site { pid: header.pid, signal, caller: entry.caller };
        let total_ns = end.saturating_sub(header.time);
        let time =
            Waited { total_ns, asleep_ns: asleep.saturating_sub(entry.asleep).min(total_ns) };
        if let Some(thread) = self.index.thread_at(header.tid, header.time) {
            self.waited[thread].add(time);
        }

        let earlier = self.runs.remove(&header.tid).filter(|run| run.site.signal == signal);
        let run_ns = total_ns + earlier.as_ref().map_or(0, |run| run.ns);
        let tally = self.tallies.entry(site).or_default();
        tally.tids.insert(header.tid);
        tally.calls += 1;
        tally.time.add(time);
        tally.longest_ns = tally.longest_ns.max(run_ns);
        if earlier.is_some() {
            tally.retried_ns = tally.retried_ns.max(run_ns);
        }
        if outcome == Outcome::TimedOut {
            tally.timeouts += 1;
            self.runs.insert(header.tid, Run { site, ns: run_ns, until: end });
        } else if outcome == Outcome::Ongoing {
            tally.ongoing_ns = tally.ongoing_ns.max(Some(run_ns));
        }
    }

    /// The longest first.
    pub fn finish(mut self) -> (Vec<SignalWait>, Vec<Finding>) {
        let index = self.index;
        for run in
            self.runs.values().filter(|run| run.until + BETWEEN_RETRIES_NS > index.facts.until)
        {
            let tally = self.tallies.entry(run.site).or_default();
            tally.ongoing_ns = tally.ongoing_ns.max(Some(run.ns));
        }
        let tallies = self.tallies.iter().sorted_by_key(|(_, tally)| Reverse(tally.time.total_ns));
        let (waits, tallies): (Vec<_>, Vec<_>) =
            tallies.map(|(site, tally)| (row(index, site, tally), tally)).unzip();
        let stalls = waits
            .iter()
            .zip(tallies)
            .filter_map(|(own, tally)| stall(own, tally, index.duration()));
        let findings = stalls.take(MOST_FINDINGS).collect();
        (waits, findings)
    }
}

fn row(index: &Index, site: &Site, tally: &Tally) -> SignalWait {
    let Waited { total_ns, asleep_ns } = tally.time;
    let saw_sleeps = index.had_domain("wait");
    SignalWait {
        pid: site.pid,
        signal: hex(site.signal),
        call_site: index.code_name(site.pid, site.caller),
        tids: tally.tids.iter().copied().collect(),
        calls: tally.calls,
        timeouts: tally.timeouts,
        total_ns,
        asleep_ns: saw_sleeps.then_some(asleep_ns),
        spinning_ns: saw_sleeps.then_some(total_ns - asleep_ns),
        longest_ns: tally.longest_ns,
        in_progress: tally.ongoing_ns.is_some(),
    }
}

/// A wait returns the signal's value whether or not its condition holds.
fn has_timed_out(function: &Function, call: Event, result: u64) -> bool {
    let value = result as i64;
    let wanted = call.argument(2) as i64;
    match (function.name.starts_with("hsa_signal_wait_"), call.argument(1) as u32) {
        (true, 0) => value != wanted,
        (true, 1) => value == wanted,
        (true, 2) => value >= wanted,
        (true, _) => value < wanted,
        (false, _) => function.result == "int" && result as u32 == u32::MAX,
    }
}

/// Waiting for the GPU is what a healthy job does. One long run of waits for a signal is not.
fn stall(wait: &SignalWait, tally: &Tally, session_ns: u64) -> Option<Finding> {
    let long_enough = (session_ns / 2).clamp(STALLED_NS / 10, STALLED_NS);
    let (verb, run_ns) = match tally.ongoing_ns.filter(|&ns| ns >= long_enough) {
        Some(ns) => ("is still waiting, after", ns),
        None => ("waited", Some(tally.retried_ns).filter(|&ns| ns >= STALLED_NS)?),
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
    let tids = text::some_of(&wait.tids, 4);
    let time = text::duration(run_ns);
    let SignalWait { signal, call_site, .. } = wait;
    let text = format!(
        "Thread {tids} {verb} {time}, for HSA signal {signal} in {call_site}{retries}.{manner}"
    );
    Some(finding("hsa_wait", text, wait.tids.clone()))
}
