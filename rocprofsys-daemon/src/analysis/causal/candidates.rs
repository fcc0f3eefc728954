//! What could be made faster: functions, lines, marker ranges, locks and devices.

use std::cmp::Reverse;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::history::Awaited;
use super::replay::Faster;
use super::script::{Activity, Operation, Sample, Script};
use crate::analysis::index::Index;
use crate::analysis::locks::title;
use crate::analysis::primitive::{Primitive, is_readable};
use crate::text::hex;

/// With fewer samples than this, a figure would be mostly noise.
const MIN_SAMPLES: usize = 10;
const MOST: [(Kind, usize); 3] = [(Kind::Function, 32), (Kind::Line, 8), (Kind::Range, 8)];
const MOST_AWAITED: usize = 6;
const NEARLY_ALL: f64 = 0.95;
/// Every stack ends in these, and nobody can make them faster.
const RUNTIME_ROOTS: [&str; 7] =
    ["_start", "__libc_start", "start_thread", "clone", "__clone", "[unknown]", "libc.so.6+"];

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Kind {
    Function,
    Line,
    Range,
    Lock,
    Device,
}

pub struct Candidate {
    pub kind: Kind,
    pub name: String,
    pub leads_to: String,
    pub faster: Faster,
}

/// The heaviest of each kind, and `also` whatever its weight.
pub fn choose(
    index: &Index,
    script: &Script,
    range_names: &[String],
    also: &str,
) -> Vec<Candidate> {
    let work = script.samples.iter().filter(|sample| sample.activity.is_work());
    let mut parts: Parts = FxHashMap::default();
    for ((stack, range), samples) in work.counts_by(|sample| (sample.stack, sample.range)) {
        for key in parts_at(index, stack, &range_names[range]) {
            let part = parts.entry(key).or_default();
            part.contexts.insert((stack, range));
            part.samples += samples;
        }
        for (caller, callee) in calls_in(index, stack) {
            let part = parts.entry((Kind::Function, caller)).or_default();
            *part.callees.entry(callee).or_default() += samples;
        }
    }
    parts.retain(|_, part| part.samples >= MIN_SAMPLES);
    let mut chosen = Vec::new();
    for (kind, most) in MOST {
        let of_kind = parts.iter().filter(|((own, _), _)| *own == kind);
        let described = of_kind.map(|(&(_, name), part)| (name, part, part.leads_to(&parts)));
        // In a deep stack, callers that do nothing else would crowd out all that does the work.
        let heaviest = described.sorted_by_key(|&(name, part, leads_to)| {
            (name != also, leads_to.is_some(), Reverse(part.samples), name)
        });
        for (name, part, leads_to) in heaviest.take(most) {
            let samples = script.samples.iter().map(|sample| part.has(sample)).collect();
            let faster = Faster { samples, awaited: None };
            let leads_to = leads_to.unwrap_or_default().into();
            chosen.push(Candidate { kind, name: name.into(), leads_to, faster });
        }
    }
    chosen.extend(awaited(index, script));
    chosen
}

type Parts<'a> = FxHashMap<(Kind, &'a str), Part<'a>>;

/// A function, line or range.
#[derive(Default)]
struct Part<'a> {
    /// The stacks and ranges of its samples.
    contexts: FxHashSet<(u32, usize)>,
    samples: usize,
    callees: FxHashMap<&'a str, usize>,
}

impl<'a> Part<'a> {
    fn leads_to(&self, parts: &Parts) -> Option<&'a str> {
        let (&callee, &shared) = self.callees.iter().max_by_key(|&(_, samples)| samples)?;
        let larger = parts.get(&(Kind::Function, callee))?.samples.max(self.samples);
        (shared as f64 >= larger as f64 * NEARLY_ALL).then_some(callee)
    }

    fn has(&self, sample: &Sample) -> bool {
        sample.activity.is_work() && self.contexts.contains(&(sample.stack, sample.range))
    }
}

/// What a sample with this stack, in this range, counts for.
fn parts_at<'a>(
    index: &Index<'a>,
    stack: u32,
    range: &'a str,
) -> impl Iterator<Item = (Kind, &'a str)> + use<'a> {
    let is_own = |name: &&str| !RUNTIME_ROOTS.iter().any(|root| name.starts_with(root));
    let functions = index.functions_in(stack).into_iter().filter(is_own).unique();
    let line = index.frames(stack).next().and_then(|frame| frame.source.rsplit('/').next());
    let others = [(Kind::Line, line.unwrap_or_default()), (Kind::Range, range)];
    functions.map(|name| (Kind::Function, name)).chain(others).filter(|(_, name)| !name.is_empty())
}

/// Each function of a stack, with what it calls. One with a readable name is paired with the
/// next such, so that it never gives way to an address.
fn calls_in<'a>(index: &Index<'a>, stack: u32) -> Vec<(&'a str, &'a str)> {
    let functions = index.functions_in(stack).into_iter().unique().collect_vec();
    let readable = functions.iter().copied().filter(|name| is_readable(name)).tuple_windows();
    let all = functions.iter().copied().tuple_windows();
    let others = all.filter(|(_, caller): &(_, &str)| !is_readable(caller));
    readable.chain(others).map(|(callee, caller)| (caller, callee)).collect()
}

fn awaited(index: &Index, script: &Script) -> impl Iterator<Item = Candidate> {
    let period = index.origin.sample_period_ns as f64;
    let waits = script.operations.iter().filter_map(|operation| match *operation {
        Operation::Await { awaited, ns, .. } if awaited != Awaited::Other => Some((awaited, ns)),
        _ => None,
    });
    let spins = script
        .samples
        .iter()
        .filter(|sample| sample.activity == Activity::AwaitingGpu)
        .map(|_| (Awaited::Gpu, period));
    let totals = waits
        .chain(spins)
        .into_grouping_map()
        .sum()
        .into_iter()
        .filter(|(_, ns)| *ns >= MIN_SAMPLES as f64 * period);
    totals.sorted_by(|a, b| b.1.total_cmp(&a.1)).take(MOST_AWAITED).map(|(awaited, _)| {
        let (kind, name) = match awaited {
            Awaited::Lock(pid, address) => {
                let primitive = index.primitive(pid, address, 0, true);
                let variable = index.variable(pid, address, Primitive::Mutex).unwrap_or_default();
                (Kind::Lock, title(primitive.name(), &variable, &hex(address)).replace('`', ""))
            }
            Awaited::Gpu => (Kind::Device, "GPU waits".into()),
            _ => (Kind::Device, "I/O waits".into()),
        };
        let samples = script
            .samples
            .iter()
            .map(|sample| awaited == Awaited::Gpu && sample.activity == Activity::AwaitingGpu)
            .collect();
        let faster = Faster { samples, awaited: Some(awaited) };
        Candidate { kind, name, leads_to: String::new(), faster }
    })
}

/// Functions that samples leave and come back to again and again.
pub fn repeating(index: &Index, script: &Script) -> Vec<String> {
    let mut last = FxHashMap::<usize, Vec<&str>>::default();
    let mut entries = FxHashMap::<&str, usize>::default();
    for sample in &script.samples {
        let now = index.functions_in(sample.stack);
        let before = last.insert(sample.thread, now.clone()).unwrap_or_default();
        now.into_iter()
            .filter(|name| !before.contains(name) && !name.contains(['+', '[']))
            .for_each(|name| *entries.entry(name).or_default() += 1);
    }
    let frequent = entries
        .into_iter()
        .filter(|(_, times)| *times >= MIN_SAMPLES)
        .sorted_by_key(|&(name, times)| (Reverse(times), name));
    frequent.take(8).map(|(name, _)| name.into()).collect()
}
