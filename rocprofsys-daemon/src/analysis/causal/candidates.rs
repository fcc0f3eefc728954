//! What could be made faster: functions, lines, marker ranges, locks and devices.

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::history::Awaited;
use super::replay::Faster;
use super::script::{Activity, Operation, Sample, Script};
use crate::analysis::index::Index;
use crate::analysis::locks::title;
use crate::analysis::primitive::Primitive;
use crate::text::hex;

/// With fewer samples than this, a figure would be mostly noise.
const MIN_SAMPLES: usize = 10;
const MOST: [(Kind, usize); 3] = [(Kind::Function, 32), (Kind::Line, 8), (Kind::Range, 8)];
const MOST_AWAITED: usize = 6;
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
    pub faster: Faster,
}

/// The heaviest of each kind, and `also` whatever its weight.
pub fn choose(
    index: &Index,
    script: &Script,
    range_names: &[String],
    also: &str,
) -> Vec<Candidate> {
    let is_work = |sample: &&Sample| sample.activity == Activity::Work;
    let mut members: FxHashMap<(Kind, &str), (FxHashSet<_>, usize)> = FxHashMap::default();
    for ((stack, range), samples) in
        script.samples.iter().filter(is_work).counts_by(|sample| (sample.stack, sample.range))
    {
        let functions = index
            .frames(stack)
            .map(|frame| frame.function.as_str())
            .filter(|name| !RUNTIME_ROOTS.iter().any(|root| name.starts_with(root)));
        let line = index
            .frames(stack)
            .next()
            .map(|frame| (Kind::Line, frame.source.rsplit('/').next().unwrap_or_default()));
        let keys = functions
            .unique()
            .map(|name| (Kind::Function, name))
            .chain(line)
            .chain([(Kind::Range, range_names[range].as_str())]);
        for key in keys.filter(|(_, name)| !name.is_empty()) {
            let (contexts, total) = members.entry(key).or_default();
            contexts.insert((stack, range));
            *total += samples;
        }
    }
    let mut chosen = Vec::new();
    for (kind, most) in MOST {
        let heaviest = members
            .iter()
            .filter(|(key, _)| key.0 == kind)
            .sorted_by_key(|(key, (_, total))| (key.1 != also, !*total, key.1));
        for (&(_, name), (contexts, _)) in
            heaviest.filter(|(_, (_, total))| *total >= MIN_SAMPLES).take(most)
        {
            let samples = script
                .samples
                .iter()
                .map(|sample| is_work(&sample) && contexts.contains(&(sample.stack, sample.range)))
                .collect();
            chosen.push(Candidate {
                kind,
                name: name.into(),
                faster: Faster { samples, awaited: None },
            });
        }
    }
    chosen.extend(awaited(index, script));
    chosen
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
                let variable = index
                    .name(pid, address)
                    .map(|name| Primitive::Mutex.variable(&name.symbol, name.offset, address));
                (
                    Kind::Lock,
                    title(primitive.name(), &variable.unwrap_or_default(), &hex(address))
                        .replace('`', ""),
                )
            }
            Awaited::Gpu => (Kind::Device, "GPU waits".into()),
            _ => (Kind::Device, "I/O waits".into()),
        };
        let samples = script
            .samples
            .iter()
            .map(|sample| awaited == Awaited::Gpu && sample.activity == Activity::AwaitingGpu)
            .collect();
        Candidate { kind, name, faster: Faster { samples, awaited: Some(awaited) } }
    })
}

/// Functions that samples leave and come back to again and again.
pub fn repeating(index: &Index, script: &Script) -> Vec<String> {
    let (mut last, mut entries) =
        (FxHashMap::<usize, Vec<&str>>::default(), FxHashMap::<&str, usize>::default());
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
        .sorted_by_key(|&(name, times)| (!times, name));
    frequent.take(8).map(|(name, _)| name.into()).collect()
}
