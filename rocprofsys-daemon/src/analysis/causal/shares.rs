//! How much of the running time is the candidate's.

use std::ops::{AddAssign, Range, Sub};

use super::script::{Operation, Script};

/// A stretch's own samples count as much as its class's estimate once it has this many.
const PRIOR_SAMPLES: f64 = 16.0;

/// How many of some samples, or of some nanoseconds, are in the candidate.
#[derive(Clone, Copy, Default)]
pub struct Hits {
    pub inside: f64,
    pub all: f64,
}

impl Hits {
    pub fn one(inside: bool) -> Self {
        Self { inside: inside.into(), all: 1.0 }
    }

    pub fn of(samples: impl Iterator<Item = bool>) -> Self {
        let mut hits = Self::default();
        samples.for_each(|inside| hits += Self::one(inside));
        hits
    }

    pub fn share(self) -> f64 {
        self.inside / self.all.max(1.0)
    }
}

impl AddAssign for Hits {
    fn add_assign(&mut self, other: Self) {
        self.inside += other.inside;
        self.all += other.all;
    }
}

impl Sub for Hits {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { inside: self.inside - other.inside, all: self.all - other.all }
    }
}

pub struct Shares<'a> {
    /// For each of the script's samples.
    in_candidate: &'a [bool],
    by_class: Vec<Hits>,
}

impl<'a> Shares<'a> {
    pub fn new(script: &Script, in_candidate: &'a [bool]) -> Self {
        let mut shares = Self { in_candidate, by_class: vec![Hits::default(); script.classes] };
        for operation in &script.operations {
            if let Operation::Run { class, ref samples, .. } = *operation {
                let hits = shares.hits(samples);
                shares.by_class[class] += hits;
            }
        }
        shares
    }

    pub fn of_stretch(&self, class: usize, samples: &Range<usize>) -> f64 {
        let Hits { inside, all } = self.hits(samples);
        (inside + PRIOR_SAMPLES * self.by_class[class].share()) / (all + PRIOR_SAMPLES)
    }

    fn hits(&self, samples: &Range<usize>) -> Hits {
        Hits::of(self.in_candidate[samples.clone()].iter().copied())
    }
}
