//! How often each function was called, for how long and with what result.

use std::collections::BTreeMap;

use itertools::Itertools;
use rocprofsys_common::event::kind;
use rocprofsys_common::filter::domain;
use rocprofsys_proto::{self as proto, CallTotal, Delivery, Events, Finding};
use rustc_hash::FxHashMap;

use super::index::Index;
use super::pairing::Open;
use super::{describe, finding};
use crate::catalog::{is_hsa, values};
use crate::recording::Event;
use crate::text::count;

const LOGGED_PER_FUNCTION: u64 = 20;
const MAX_DISTINCT_RESULTS: usize = 64;

#[derive(Clone, Default)]
struct Tally {
    calls: u64,
    returns: u64,
    total_ns: u64,
    max_ns: u64,
    results: BTreeMap<u32, u64>,
    failures: u64,
    /// The thread and result.
    first_failure: Option<(u32, u64)>,
}

pub struct Calls<'a> {
    index: &'a Index<'a>,
    tallies: Vec<Tally>,
    recorded: [u64; kind::COUNT],
    /// By process.
    pub collective_ns: BTreeMap<u32, u64>,
    /// By thread, time and depth, so that a return finds its call.
    log: FxHashMap<(u32, u64, u32), proto::Event>,
}

impl<'a> Calls<'a> {
    pub fn new(index: &'a Index) -> Self {
        Self {
            index,
            tallies: index.by_function(|_| Tally::default()),
            recorded: [0; kind::COUNT],
            collective_ns: BTreeMap::new(),
            log: FxHashMap::default(),
        }
    }

    pub fn count(&mut self, event: Event) {
        if let Some(recorded) = self.recorded.get_mut(usize::from(event.header.kind)) {
            *recorded += 1;
        }
    }

    pub fn call(&mut self, call: Event, depth: u32) {
        let Some(tally) = self.tallies.get_mut(usize::from(call.header.code)) else { return };
        tally.calls += 1;
        if tally.calls <= LOGGED_PER_FUNCTION {
            self.log.insert(
                (call.header.tid, call.header.time, depth),
                describe::call(self.index, call, None, depth),
            );
        }
    }

    pub fn returned(&mut self, open: &Open, done: Event) {
        let call = open.event();
        let result = done.word(1);
        let Some(function) = self.index.function(call.header.code) else { return };
        let tally = &mut self.tallies[usize::from(call.header.code)];
        let ns = done.header.time.saturating_sub(call.header.time);
        tally.returns += 1;
        tally.total_ns += ns;
        tally.max_ns = tally.max_ns.max(ns);
        if ["status", "errno", "int"].contains(&function.result.as_str())
            && (tally.results.len() < MAX_DISTINCT_RESULTS
                || tally.results.contains_key(&(result as u32)))
        {
            *tally.results.entry(result as u32).or_default() += 1;
        }
        if let (0, "mpi" | "rccl", Some((entry, exit))) =
            (open.depth, function.domain.as_str(), call.call().zip(done.returned()))
        {
            *self.collective_ns.entry(call.header.pid).or_default() +=
                ns.saturating_sub(exit.asleep.saturating_sub(entry.asleep));
        }
        if describe::has_failed(function, result) {
            tally.failures += 1;
            tally.first_failure.get_or_insert((call.header.tid, result));
        }
        if let Some(logged) = self.log.get_mut(&(call.header.tid, call.header.time, open.depth)) {
            *logged = describe::call(self.index, call, Some(done), open.depth);
        }
    }

    pub fn totals(&self) -> Vec<CallTotal> {
        let total = |(code, tally): (u16, &Tally)| {
            let function = self.index.function(code)?;
            let missed = self.index.facts.missed.iter();
            let lost: u64 = missed.filter_map(|missed| missed.calls.get(&code.into())).sum();
            let named = |(&result, &times): (&u32, &u64)| {
                (values::scalar(&function.result, result.into()), times)
            };
            let if_returned = |value| (tally.returns > 0).then_some(value);
            (tally.calls + lost > 0).then(|| CallTotal {
                domain: function.domain.clone(),
                function: function.name.clone(),
                count: tally.calls + lost,
                returned: (!function.result.is_empty()).then_some(tally.returns),
                total_ns: if_returned(tally.total_ns),
                max_ns: if_returned(tally.max_ns),
                results: tally.results.iter().map(named).collect(),
            })
        };
        (0..).zip(&self.tallies).filter_map(total).collect()
    }

    pub fn events(&self) -> Events {
        let delivery = |kind: u8| Delivery {
            recorded: self.recorded[usize::from(kind)],
            lost: self.index.lost(kind),
        };
        let plain = delivery(kind::PLAIN_CALL);
        let full = delivery(kind::CALL);
        let recorded = plain.recorded + full.recorded;
        let lost = plain.lost + full.lost;
        let others = [
            ("returns", kind::RETURN),
            ("waits", kind::WAIT),
            ("migrations", kind::MIGRATION),
            ("samples", kind::SAMPLE),
        ];
        Events {
            made: recorded + lost,
            recorded,
            lost,
            others: others.map(|(name, kind)| (name.into(), delivery(kind))).into(),
        }
    }

    /// Runtimes ask for attributes that may not exist, and try-locks fail by design.
    pub fn findings(&self) -> Vec<Finding> {
        let describe = |(code, tally): (u16, &Tally)| {
            let function = self.index.function(code)?;
            let (tid, result) = tally.first_failure?;
            let matters = is_hsa(function.domain_id) && !function.name.contains("_info")
                || function.domain_id == domain::NUMA
                || function.name == "pthread_create";
            let name = &function.name;
            let result = values::scalar(&function.result, result);
            let text = format!(
                "`{name}` failed in {} of {}, first with {result}.",
                tally.failures,
                count(tally.returns, "call")
            );
            matters.then(|| finding("failed_call", text, vec![tid]))
        };
        (0..).zip(&self.tallies).filter_map(describe).collect()
    }

    pub fn into_log(self) -> Vec<proto::Event> {
        self.log.into_values().sorted_by_key(|event| (event.time_ns, event.depth)).collect()
    }
}
