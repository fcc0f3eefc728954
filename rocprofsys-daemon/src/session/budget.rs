//! Estimating what a session costs its target, and keeping that within a budget.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use anyhow::Result;
use itertools::Itertools;

use super::Context;
use super::threads::Threads;
use crate::probe::now;
use crate::text;

// Nanoseconds for one of each. docs/performance.md has the measurements behind them.
const EMULATED_PROBE_NS: u64 = 500;
pub const SLEEP_NS: u64 = 1_000;
pub const STACK_COPY_NS: u64 = 2_000;
/// A single step leaves a virtual machine, which makes it far dearer there.
static STEPPED_PROBE_NS: LazyLock<u64> = LazyLock::new(|| {
    const HYPERVISOR: u32 = 1 << 31;
    if std::arch::x86_64::__cpuid(1).ecx & HYPERVISOR != 0 { 8_000 } else { 1_500 }
});

const FIRST_STACK_INTERVAL_NS: u64 = 1_000_000;
const LAST_STACK_INTERVAL_NS: u64 = 64_000_000;
/// A shorter burst, such as a job's start-up, is not worth giving anything up for.
const WINDOW_NS: u64 = 900_000_000;

/// Hits since the budget last looked. The recorder and the unwinder add to it.
#[derive(Default)]
pub struct Meter {
    /// Calls and returns, by function.
    pub functions: HashMap<u16, [u64; 2]>,
    pub stacks: u64,
}

#[derive(Default)]
struct Window {
    start: u64,
    cpu_ns: u64,
    by_function: HashMap<u16, u64>,
    stacks_ns: u64,
    total_ns: u64,
}

pub struct Budget {
    percent: f64,
    /// Whether the budget also binds domains that the user named.
    binds_named: bool,
    binds_now: bool,
    stack_interval_ns: u64,
    window: Window,
    /// The threads' counters when they were last accounted.
    counted: (u64, u64),
    total_ns: u64,
}

impl Budget {
    pub fn new(percent: f64, binds_named: bool) -> Self {
        let window = Window { start: now(), ..Window::default() };
        Self {
            percent,
            binds_named,
            binds_now: true,
            stack_interval_ns: FIRST_STACK_INTERVAL_NS,
            window,
            counted: (0, 0),
            total_ns: 0,
        }
    }

    /// A new selection starts with all that it asks for.
    pub fn select(
        &mut self,
        context: &Context,
        is_default: bool,
        shed: &mut HashSet<u16>,
    ) -> Result<()> {
        self.binds_now = is_default || self.binds_named;
        shed.clear();
        self.set_stack_interval(context, FIRST_STACK_INTERVAL_NS)
    }

    pub fn account(&mut self, context: &Context, threads: &Threads, stepped: &HashSet<u16>) {
        let meter = std::mem::take(&mut *context.meter.lock());
        let (cpu_ns, sleeps) =
            std::mem::replace(&mut self.counted, (threads.cpu_ns, threads.sleeps));
        let stacks_ns = meter.stacks * STACK_COPY_NS;
        let mut cost = stacks_ns
            + if threads.watching_scheduler { (threads.sleeps - sleeps) * SLEEP_NS } else { 0 };
        for (function, [calls, returns]) in meter.functions {
            let entry_ns =
                if stepped.contains(&function) { *STEPPED_PROBE_NS } else { EMULATED_PROBE_NS };
            let ns = calls * entry_ns + returns * *STEPPED_PROBE_NS;
            *self.window.by_function.entry(function).or_default() += ns;
            cost += ns;
        }
        self.window.cpu_ns += threads.cpu_ns - cpu_ns;
        self.window.stacks_ns += stacks_ns;
        self.window.total_ns += cost;
        self.total_ns += cost;
        context.facts.lock().estimated_cost_ns = self.total_ns;
    }

    /// Over budget, first copies fewer stacks, then gives up the costliest functions. The waits'
    /// totals always stay. True if `shed` has grown.
    pub fn enforce(&mut self, context: &Context, shed: &mut HashSet<u16>) -> Result<bool> {
        let time = now();
        if time - self.window.start < WINDOW_NS {
            return Ok(false);
        }
        let window =
            std::mem::replace(&mut self.window, Window { start: time, ..Window::default() });
        let base = window.cpu_ns.max(time - window.start);
        let allowed = (base as f64 * self.percent / 100.0) as u64;
        let (mut cost, mut grown) = (window.total_ns, false);
        let percent = self.percent;
        let act = |action: String| {
            let when = text::duration(time - context.origin.started);
            let share = text::share(window.total_ns, base);
            let text = format!(
                "At {when} tracing cost {share:.1}%, over its budget of {percent}%, so {action}."
            );
            context.facts.lock().budget_actions.push(text);
        };
        if !self.binds_now || cost <= allowed {
            return Ok(false);
        }
        if self.stack_interval_ns < LAST_STACK_INTERVAL_NS {
            act(format!(
                "stacks were cut to {} a second",
                1_000_000_000 / (self.stack_interval_ns * 8)
            ));
            cost -= window.stacks_ns * 7 / 8;
            self.set_stack_interval(context, self.stack_interval_ns * 8)?;
        }
        // A function that costs next to nothing stays, however much the waits cost.
        let costliest = window
            .by_function
            .into_iter()
            .filter(|&(_, ns)| ns > allowed / 20)
            .sorted_by_key(|&(_, ns)| Reverse(ns));
        for (function, ns) in costliest {
            if cost > allowed && shed.insert(function) {
                let name = context.catalog.lock().functions()[usize::from(function)].name.clone();
                act(format!("{name} was detached; its count stops there"));
                cost -= ns;
                grown = true;
            }
        }
        Ok(grown)
    }

    fn set_stack_interval(&mut self, context: &Context, interval_ns: u64) -> Result<()> {
        self.stack_interval_ns = interval_ns;
        context.probes.steer(|control| control.stack_interval_ns = interval_ns)
    }
}
