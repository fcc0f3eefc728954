//! What the waits on one futex add up to.

use std::ops::AddAssign;

use itertools::Itertools;
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Default)]
pub struct Sum {
    pub waits: u64,
    pub ns: u64,
}

impl AddAssign for Sum {
    fn add_assign(&mut self, other: Self) {
        self.waits += other.waits;
        self.ns += other.ns;
    }
}

/// Where a stack is to be found.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub enum Source {
    Place(u64),
    /// The closing snapshot of this thread.
    Snapshot(u32),
}

/// The waiters or the holders.
#[derive(Default)]
pub struct Side {
    pub sources: FxHashMap<Source, Sum>,
    /// By position in the index.
    pub threads: FxHashMap<usize, Sum>,
}

impl Side {
    pub fn add(&mut self, source: Source, thread: Option<usize>, sum: Sum) {
        if source != Source::Place(0) {
            *self.sources.entry(source).or_default() += sum;
        }
        if let Some(thread) = thread {
            *self.threads.entry(thread).or_default() += sum;
        }
    }
}

#[derive(Default)]
pub struct Futex {
    pub address: u64,
    pub total: Sum,
    pub lock_shaped_ns: u64,
    pub in_progress: u64,
    pub durations: Durations,
    pub waiters: Side,
    pub holders: Side,
    /// Waits that timed out, by what the owner field held.
    pub owners: FxHashMap<u32, Sum>,
    /// For the GIL, each thread's waits that timed out since it was last woken.
    pub unanswered: Option<FxHashMap<u32, u64>>,
}

impl Futex {
    /// Whether two or more of those who do most of the waiting also end others' waits.
    pub fn is_taken_in_turns(&self) -> bool {
        let waiters = self.waiters.threads.iter();
        let both = waiters.filter(|(thread, _)| self.holders.threads.contains_key(thread));
        let waited = both.map(|(_, sum)| sum.ns).collect_vec();
        waited.len() >= 2 && waited.iter().sum::<u64>() * 10 >= self.total.ns * 8
    }
}

/// A sparse histogram, since a job may have 100,000 locks with a few waits each.
#[derive(Default)]
pub struct Durations {
    buckets: FxHashMap<u32, u64>,
    pub longest: Option<u64>,
}

/// Keeps a float's exponent and five bits more, so a percentile is right to about 2%.
const BUCKET_SHIFT: u32 = 18;

impl Durations {
    pub fn add(&mut self, ns: u64) {
        *self.buckets.entry((ns as f32).to_bits() >> BUCKET_SHIFT).or_default() += 1;
        self.longest = self.longest.max(Some(ns));
    }

    pub fn merge(mut self, other: &Self) -> Self {
        for (&bucket, waits) in &other.buckets {
            *self.buckets.entry(bucket).or_default() += waits;
        }
        Self { longest: self.longest.max(other.longest), ..self }
    }

    pub fn percentile(&self, percent: u64) -> Option<u64> {
        let rank = (self.buckets.values().sum::<u64>() * percent).div_ceil(100);
        let mut seen = 0;
        let (bucket, _) = self.buckets.iter().sorted().find(|(_, waits)| {
            seen += **waits;
            seen >= rank
        })?;
        let middle = f32::from_bits(bucket << BUCKET_SHIFT | 1 << (BUCKET_SHIFT - 1));
        self.longest.min(Some(middle as u64))
    }
}
