//! Where each thread's time went.

use std::collections::BTreeMap;

use rocprofsys_common::task::state;
use rocprofsys_proto::{Process, Thread, ThreadFact, TimeSplit};

use super::hsa::Waited;
use super::index::Index;
use super::locks::Explained;
use crate::text::hex;

pub fn describe(index: &Index, explained: &[Explained], waited: &[Waited]) -> Vec<Thread> {
    let describe = |(position, thread): (usize, &&ThreadFact)| Thread {
        tid: thread.tid,
        pid: thread.pid,
        name: thread.name.clone(),
        handle: hex(thread.handle),
        parent_tid: Some(thread.creator).filter(|&creator| creator != 0),
        start_routine: match index.name(thread.pid, thread.start_routine) {
            Some(name) => Some(name.symbol.clone()),
            None if thread.tid == thread.pid => Some("main".into()),
            None => (thread.start_routine != 0).then(|| hex(thread.start_routine)),
        },
        start_ns: index.since_start(thread.began),
        end_ns: (thread.ended != 0).then(|| index.since_start(thread.ended)),
        cpu_ns: thread.cpu_ns,
        time: split(index, thread, explained[position], waited[position]),
    };
    index.threads.iter().enumerate().map(describe).collect()
}

/// The kernel's totals are exact. The events only say which futex time was on locks, and which
/// running or sleeping time was really an HSA wait.
fn split(
    index: &Index,
    thread: &ThreadFact,
    explained: Explained,
    hsa: Waited,
) -> Option<TimeSplit> {
    let mut spent: [u64; state::COUNT] = thread.spent.as_slice().try_into().ok()?;
    if thread.since != 0 {
        *spent.get_mut(thread.state as usize)? += index.end_of(thread).saturating_sub(thread.since);
    }
    let [
        mut running_ns,
        mut runnable_ns,
        futex_ns,
        mut gpu_ns,
        mut io_ns,
        sleep_ns,
        lock_shaped_ns,
    ] = spent;
    let lock_ns = (explained.on_locks_ns + lock_shaped_ns.saturating_sub(explained.lock_shaped_ns))
        .min(futex_ns + lock_shaped_ns);
    let mut sleep_ns = sleep_ns + futex_ns + lock_shaped_ns - lock_ns;
    let asleep_elsewhere = hsa.asleep_ns.saturating_sub(gpu_ns);
    gpu_ns += take(hsa.total_ns - hsa.asleep_ns, [&mut running_ns, &mut runnable_ns]);
    gpu_ns += take(asleep_elsewhere, [&mut sleep_ns, &mut io_ns]);
    Some(TimeSplit { running_ns, runnable_ns, lock_ns, gpu_ns, io_ns, sleep_ns })
}

/// Takes up to `wanted` from the sources in turn, and gives how much that was.
fn take(wanted: u64, sources: [&mut u64; 2]) -> u64 {
    sources.into_iter().fold(0, |taken, source| {
        let more = (wanted - taken).min(*source);
        *source -= more;
        taken + more
    })
}

/// The parts in the order in which they are shown.
pub const PART_NAMES: [&str; 6] = ["running", "runnable", "locks", "gpu", "io", "sleep"];

pub fn parts(time: &TimeSplit) -> [u64; 6] {
    [time.running_ns, time.runnable_ns, time.lock_ns, time.gpu_ns, time.io_ns, time.sleep_ns]
}

pub fn processes(
    index: &Index,
    threads: &[Thread],
    collective_ns: &BTreeMap<u32, u64>,
) -> Vec<Process> {
    let mut sums: BTreeMap<u32, [u64; 6]> = BTreeMap::new();
    for (pid, time) in threads.iter().filter_map(|thread| Some((thread.pid, thread.time.as_ref()?)))
    {
        sums.entry(pid).or_default().iter_mut().zip(parts(time)).for_each(|(sum, ns)| *sum += ns);
    }
    let time = |&[running_ns, runnable_ns, lock_ns, gpu_ns, io_ns, sleep_ns]: &[u64; 6]| {
        TimeSplit { running_ns, runnable_ns, lock_ns, gpu_ns, io_ns, sleep_ns }
    };
    index
        .facts
        .processes
        .values()
        .map(|process| Process {
            time: sums.get(&process.pid).map(time),
            collective_ns: *collective_ns.get(&process.pid).unwrap_or(&0),
            ..process.clone()
        })
        .collect()
}
