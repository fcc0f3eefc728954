//! Weighted stacks, as folded text and as pprof's protobuf.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;

use anyhow::{Result, ensure};
use itertools::Itertools;
use prost::Message;
use rocprofsys_common::event::kind;
use rocprofsys_proto::{Lock, StackShare};

use crate::analysis::index::Index;
use crate::analysis::locks::label;
use crate::analysis::report;
use crate::recording::Recording;
use crate::text::printable;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Profile {
    /// Where threads waited, by time waited
    Waiters,
    /// Where locks were released, by the waiting that this ended
    Holders,
    /// CPU samples, from a session with the sample domain
    Cpu,
}

/// A side's stacks with the lock as their root, and the time that no stack explains, so that the
/// profile adds up to the report.
pub fn under_lock(lock: &Lock, side: &[StackShare]) -> Vec<StackShare> {
    let rest = lock.wait_ns.saturating_sub(side.iter().map(|share| share.wait_ns).sum());
    let unexplained = (rest > 0).then(|| StackShare {
        stack: vec!["[no stack]".into()],
        sources: vec![String::new()],
        wait_ns: rest,
    });
    let root = label(lock);
    let rooted = |mut share: StackShare| {
        share.stack.push(root.clone());
        share.sources.push(String::new());
        share
    };
    side.iter().cloned().chain(unexplained).map(rooted).collect()
}

fn stacks(recording: &Recording, profile: Profile) -> Result<Vec<StackShare>> {
    let side: fn(&Lock) -> &[StackShare] = match profile {
        Profile::Waiters => |lock| &lock.waiters,
        Profile::Holders => |lock| &lock.holders,
        Profile::Cpu => return cpu_stacks(recording),
    };
    Ok(report(recording, false)
        .locks
        .iter()
        .flat_map(|lock| under_lock(lock, side(lock)))
        .collect())
}

fn cpu_stacks(recording: &Recording) -> Result<Vec<StackShare>> {
    let index = Index::new(recording);
    let mut samples = BTreeMap::<u32, u64>::new();
    ensure!(
        index.had_domain("sample"),
        "the session took no CPU samples; start one with --causal or --domain sample"
    );
    recording.stream_events(&mut std::io::sink(), |event, _| {
        if event.header.kind == kind::SAMPLE {
            *samples.entry(event.word(0) as u32).or_default() += index.origin.sample_period_ns;
        }
    })?;
    let share = |(id, wait_ns)| {
        let (stack, sources) =
            index.frames(id).map(|frame| (frame.function.clone(), frame.source.clone())).unzip();
        StackShare { stack, sources, wait_ns }
    };
    Ok(samples.into_iter().map(share).collect())
}

pub fn write_folded(recording: &Recording, profile: Profile, out: &mut impl Write) -> Result<()> {
    let mut lines: BTreeMap<String, u64> = BTreeMap::new();
    for share in stacks(recording, profile)? {
        *lines
            .entry(share.stack.iter().rev().map(|name| printable(name).replace(';', ",")).join(";"))
            .or_default() += share.wait_ns;
    }
    Ok(lines.iter().try_for_each(|(stack, ns)| writeln!(out, "{stack} {ns}"))?)
}

pub fn write_pprof(recording: &Recording, profile: Profile, out: &mut impl Write) -> Result<()> {
    let mut built = Builder::default();
    built.string("");
    let kind = ValueType {
        r#type: built.string(&format!("{profile:?}").to_lowercase()),
        unit: built.string("nanoseconds"),
    };
    for share in stacks(recording, profile)? {
        let location_id = share
            .stack
            .iter()
            .zip(&share.sources)
            .map(|(function, source)| built.location(function, source))
            .collect();
        built.profile.sample.push(Sample { location_id, value: vec![share.wait_ns] });
    }
    let time_nanos = recording.origin().started_unix_ns;
    let duration_nanos = Index::new(recording).duration();
    Ok(out.write_all(
        &Pprof { sample_type: vec![kind], time_nanos, duration_nanos, ..built.profile }
            .encode_to_vec(),
    )?)
}

#[derive(Default)]
struct Builder {
    profile: Pprof,
    strings: HashMap<String, u64>,
    locations: HashMap<(String, String), u64>,
}

impl Builder {
    fn string(&mut self, text: &str) -> u64 {
        *self.strings.entry(text.into()).or_insert_with(|| {
            // pprof prints names to a terminal as they are.
            self.profile.string_table.push(printable(text));
            self.profile.string_table.len() as u64 - 1
        })
    }

    fn location(&mut self, function: &str, source: &str) -> u64 {
        let (file, line) = source.rsplit_once(':').unwrap_or_default();
        let name = self.string(function);
        let filename = self.string(file);
        *self.locations.entry((function.into(), source.into())).or_insert_with(|| {
            let id = self.profile.location.len() as u64 + 1;
            self.profile.function.push(Function { id, name, filename });
            self.profile.location.push(Location {
                id,
                line: vec![Line { function_id: id, line: line.parse().unwrap_or(0) }],
            });
            id
        })
    }
}

// The fields of pprof's profile.proto that we fill in.

#[derive(Message)]
struct Pprof {
    #[prost(message, repeated, tag = "1")]
    sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    sample: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    location: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    function: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    string_table: Vec<String>,
    #[prost(uint64, tag = "9")]
    time_nanos: u64,
    #[prost(uint64, tag = "10")]
    duration_nanos: u64,
}

#[derive(Message)]
struct ValueType {
    #[prost(uint64, tag = "1")]
    r#type: u64,
    #[prost(uint64, tag = "2")]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    location_id: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    value: Vec<u64>,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, repeated, tag = "4")]
    line: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function_id: u64,
    #[prost(uint64, tag = "2")]
    line: u64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    filename: u64,
}
