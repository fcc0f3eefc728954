//! The operations on the ledger that a history comes to. They serve every candidate and speedup.

use std::ops::Range;

use super::history::Awaited;

/// What the script needs to know besides the steps.
pub struct Cast<'a> {
    /// For each thread, a number shared by those with the same start routine.
    pub routines: Vec<u64>,
    pub processes: Vec<u32>,
    pub is_process: Vec<bool>,
    pub sample_period_ns: u64,
    pub activity: &'a dyn Fn(u32) -> Activity,
}

/// What a sampled thread was doing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    Work,
    /// Work too.
    HoldingSpinLock,
    AwaitingSpinLock,
    /// Spinning until other threads arrive.
    Polling,
    AwaitingGpu,
}

impl Activity {
    pub fn is_work(self) -> bool {
        matches!(self, Self::Work | Self::HoldingSpinLock)
    }
}

#[derive(Clone, Copy)]
pub struct Sample {
    /// Its place among all samples, by time.
    pub order: usize,
    pub thread: usize,
    pub stack: u32,
    pub activity: Activity,
    /// The innermost marker range, or 0.
    pub range: usize,
}

pub enum Operation {
    Run {
        thread: usize,
        running_ns: f64,
        class: usize,
        samples: Range<usize>,
    },
    /// It waited for a CPU, and got that of a thread that it meets at a barrier, if any.
    Queue {
        thread: usize,
        behind: Option<usize>,
        ns: f64,
    },
    Inherit {
        child: usize,
        parent: usize,
    },
    Block {
        thread: usize,
        time: u64,
    },
    Wake {
        thread: usize,
        waker: Option<usize>,
        time: u64,
    },
    /// It finds a lock taken that is free much of the time.
    BumpInto {
        thread: usize,
        holder: usize,
    },
    GetPast {
        thread: usize,
        holder: usize,
        ns: f64,
        /// Since the history began.
        elapsed_ns: f64,
    },
    Poll {
        thread: usize,
        peers: Box<[usize]>,
        ns: f64,
    },
    /// `certain` is false where only one reading of the recording has this limit.
    HoldBack {
        thread: usize,
        by: usize,
        lead_ns: f64,
        certain: bool,
    },
    /// Time that passes faster if what is awaited is the candidate.
    Await {
        thread: usize,
        awaited: Awaited,
        ns: f64,
    },
    Visit {
        thread: usize,
        name: usize,
        time: u64,
    },
    Enter {
        thread: usize,
        name: usize,
        time: u64,
    },
    Leave {
        thread: usize,
        name: usize,
        time: u64,
    },
}

#[derive(Default)]
pub struct Script {
    pub operations: Vec<Operation>,
    /// Grouped by stretch.
    pub samples: Vec<Sample>,
    pub classes: usize,
    /// For each thread, whether it ever waits. One that does not takes all the CPU it can get.
    pub waits: Vec<bool>,
    pub running_ns: Vec<f64>,
    pub processes: Vec<u32>,
    pub routines: Vec<u64>,
    /// Each time that a thread was awake, as the orders of the samples taken meanwhile.
    pub spells: Vec<(usize, Range<usize>)>,
    pub elapsed_ns: u64,
}

impl Script {
    /// The running time that one sample stands for.
    pub fn sample_ns(&self) -> f64 {
        self.running_ns.iter().sum::<f64>() / self.samples.len().max(1) as f64
    }
}
