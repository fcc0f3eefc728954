//! The worker that moves events from the ring to the recording, and counts those that miss it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use prost::Message;
use rocprofsys_common::control::{LockKey, LockTotal, Losses};
use rocprofsys_common::event::{flag, kind};
use rocprofsys_common::task::state;
use rocprofsys_proto::{Facts, Missed, MissedWaits};
use rustc_hash::{FxHashMap, FxHashSet};
use zerocopy::FromZeros;

use super::namer::Wanted;
use super::{Context, TICK};
use crate::probe::{Ring, now};
use crate::recording::{Block, Event, Writer, events_in};
use crate::text;

const BLOCK_BYTES: usize = 1 << 20;
/// How far past a cap the totals may take a recording, and how seldom they are written then.
const ROOM_FOR_TOTALS: u64 = 256 << 20;
const LONGEST_INTERVAL: u64 = 60_000_000_000;
const BATCH_EVENTS: usize = 4096;
const MAX_REMEMBERED_ADDRESSES: usize = 1 << 20;

pub struct Recorder {
    ring: Ring,
    writer: Writer,
    /// The bytes of all this user's recordings.
    user_bytes: Arc<AtomicU64>,
    block: Block,
    /// Once a cap or a full disk has stopped the events: how long to wait between totals.
    stopped: Option<u64>,
    last_write: u64,
    missed: Missed,
    missed_waits: FxHashMap<LockKey, LockTotal>,
    /// The kernel's counts when they were last read.
    losses: Box<Losses>,
    lock_totals: HashMap<LockKey, LockTotal>,
    /// By process and address.
    asked_about: FxHashSet<(u32, u64)>,
    addresses_kept: usize,
    /// The last of them, which the next event most often repeats.
    last_asked: (u32, u64),
    /// Calls and returns by function, since they were last metered.
    hits: FxHashMap<u16, [u64; 2]>,
}

impl Recorder {
    pub fn new(ring: Ring, writer: Writer, user_bytes: Arc<AtomicU64>) -> Self {
        Self {
            ring,
            writer,
            user_bytes,
            block: Block::default(),
            stopped: None,
            last_write: now(),
            missed: Missed::default(),
            missed_waits: FxHashMap::default(),
            losses: Box::new(Losses::new_zeroed()),
            lock_totals: HashMap::new(),
            asked_about: FxHashSet::default(),
            addresses_kept: 0,
            last_asked: (0, 0),
            hits: FxHashMap::default(),
        }
    }

    pub fn step(&mut self, context: &Context) -> Result<()> {
        self.drain(context);
        if now() >= self.last_write + self.stopped.unwrap_or(TICK) {
            self.stopped = self.stopped.map(|interval| (interval * 2).min(LONGEST_INTERVAL));
            // A failure is noted, and the facts wait for the next try.
            let _ = self.flush(context);
        }
        let limits = &context.config.limits;
        for (used, cap) in [
            (self.writer.bytes_written(), limits.recording),
            (self.user_bytes.load(Ordering::Relaxed), limits.recordings_per_user),
        ] {
            anyhow::ensure!(
                used < cap.0.saturating_add(ROOM_FOR_TOTALS),
                "even its totals outgrew the cap of {cap}"
            );
        }
        Ok(())
    }

    /// Takes in every event from before now.
    pub fn drain(&mut self, context: &Context) {
        let samples = std::mem::take(&mut *context.samples.lock());
        self.take(context, samples);
        let start = now();
        loop {
            let mut batch = Vec::with_capacity(BATCH_EVENTS * 4);
            let mut latest = 0;
            let emptied = self.ring.drain(BATCH_EVENTS, |bytes| {
                if let Some((event, _)) = Event::parse(bytes) {
                    event.append_to(&mut batch);
                    latest = event.header.time;
                }
            });
            self.take(context, batch);
            if emptied || latest > start {
                break;
            }
        }
        let mut meter = context.meter.lock();
        for (function, [calls, returns]) in self.hits.drain() {
            let total = meter.functions.entry(function).or_default();
            *total = [total[0] + calls, total[1] + returns];
        }
    }

    fn take(&mut self, context: &Context, batch: Vec<u64>) {
        for event in events_in(&batch) {
            self.study(context, event);
            match self.stopped {
                None => self.block.push(event),
                Some(_) => self.miss(event),
            }
        }
        if self.block.size() >= BLOCK_BYTES {
            self.write_block(context);
        }
        context.watchers.offer(batch);
    }

    /// Meters the event, and has the addresses in it named while the target still lives.
    fn study(&mut self, context: &Context, event: Event) {
        let header = event.header;
        if header.kind <= kind::RETURN {
            self.hits.entry(header.code).or_default()[usize::from(header.kind == kind::RETURN)] +=
                1;
        }
        let mut want = |address, wanted| {
            let key = (header.pid, address);
            if std::mem::replace(&mut self.last_asked, key) != key && self.asked_about.insert(key) {
                context.want(header.pid, header.time, address, wanted);
            }
        };
        if let Some(wait) = event.wait() {
            want(wait.address, Wanted::Variable);
        } else if event.is_call() {
            if context.lock_functions.contains(&header.code) {
                want(event.argument(0), Wanted::Variable);
            } else if let Some(call) = event.call() {
                want(call.caller, Wanted::Caller);
                if header.flags & flag::UNREADABLE != 0 {
                    context.want_text(event);
                }
            }
        }
    }

    fn miss(&mut self, event: Event) {
        let header = event.header;
        *self.missed.events.entry(header.kind.into()).or_default() += 1;
        if event.is_call() {
            *self.missed.calls.entry(header.code.into()).or_default() += 1;
        } else if let Some(wait) = event.wait().filter(|_| state::is_futex(header.code.into())) {
            let total = self
                .missed_waits
                .entry(LockKey { pid: header.pid.into(), address: wait.address })
                .or_default();
            total.waits += 1;
            total.wait_ns += wait.duration;
        }
    }

    fn write_block(&mut self, context: &Context) {
        let block = std::mem::take(&mut self.block);
        let limits = &context.config.limits;
        let obstacle = if block.size() == 0 {
            return;
        } else if self.writer.bytes_written() >= limits.recording.0 {
            format!("the recording reached its cap of {} (limits.recording)", limits.recording)
        } else if self.user_bytes.load(Ordering::Relaxed) >= limits.recordings_per_user.0 {
            format!(
                "your recordings reached their cap of {} (limits.recordings_per_user)",
                limits.recordings_per_user
            )
        } else if let Err(error) = self.write(|writer| writer.write_events(&block)) {
            format!("the recording could not be written: {error}")
        } else {
            return;
        };
        let when = text::duration(now() - context.origin.started);
        context.note(format!(
            "Events stopped at {when}, because {obstacle}. Counts and wait totals went on."
        ));
        self.stopped = Some(TICK);
        block.for_each_event(|event| self.miss(event));
    }

    fn write(
        &mut self,
        write: impl FnOnce(&mut Writer) -> std::io::Result<()>,
    ) -> std::io::Result<()> {
        let before = self.writer.bytes_written();
        write(&mut self.writer)?;
        self.user_bytes.fetch_add(self.writer.bytes_written() - before, Ordering::Relaxed);
        Ok(())
    }

    /// Writes all that is known. Facts that cannot be written stay in the context.
    pub fn flush(&mut self, context: &Context) -> Result<()> {
        let since = std::mem::replace(&mut self.last_write, now());
        self.forget_addresses(context);
        self.write_block(context);
        self.read_losses(context)?;
        let mut missed = std::mem::take(&mut self.missed);
        missed.waits.extend(self.missed_waits.drain().map(
            |(LockKey { pid, address }, LockTotal { waits, wait_ns })| MissedWaits {
                pid: pid as u32,
                address,
                waits,
                wait_ns,
            },
        ));
        let mut facts = std::mem::take(&mut *context.facts.lock());
        if missed != Missed::default() {
            facts.missed.push(Missed { since, until: self.last_write, ..missed });
        }
        if let Err(error) = self.write(|writer| writer.write_facts(&facts)) {
            let mut pending = context.facts.lock();
            facts.merge(pending.encode_to_vec().as_slice())?;
            *pending = facts;
            return Err(error.into());
        }
        Ok(())
    }

    /// Those of processes that have gone, once there are enough to be worth a pass.
    fn forget_addresses(&mut self, context: &Context) {
        self.last_asked = (0, 0);
        if self.asked_about.len() > MAX_REMEMBERED_ADDRESSES {
            self.asked_about.clear();
        } else if self.asked_about.len() > 2 * self.addresses_kept {
            self.asked_about.retain(|&(pid, _)| context.probes.slot.has_member(pid));
            self.addresses_kept = self.asked_about.len();
        }
    }

    pub fn finish(&mut self, context: &Context) -> Facts {
        if let Err(error) = self.flush(context).and_then(|()| Ok(self.writer.finish()?)) {
            context.note(format!(
                "The end of this recording is only in the daemon's memory: {error:#}."
            ));
        }
        std::mem::take(&mut *context.facts.lock())
    }

    fn read_losses(&mut self, context: &Context) -> Result<()> {
        let losses = context.probes.losses()?;
        let grown = |new: &[u64], old: &[u64]| {
            Vec::from_iter(
                (0..)
                    .zip(new.iter().zip(old))
                    .filter(|(_, (new, old))| new > old)
                    .map(|(index, (new, old))| (index, new - old)),
            )
        };
        for (kind, lost) in grown(&losses.events, &self.losses.events) {
            *self.missed.events.entry(kind).or_default() += lost;
            super::LOST_EVENTS.fetch_add(lost, Ordering::Relaxed);
        }
        for (function, lost) in grown(&losses.calls, &self.losses.calls) {
            *self.missed.calls.entry(function).or_default() += lost;
            self.hits.entry(function as u16).or_default()[0] += lost;
        }
        if losses.events[usize::from(kind::WAIT)] > 0 {
            self.read_lock_totals(context);
        }
        for ((count, what), (old, _)) in
            other_losses(&losses).into_iter().zip(other_losses(&self.losses))
        {
            if count > old {
                context.facts.lock().notes.insert(what.into(), format!("{count} {what}."));
            }
        }
        context.watchers.set_lost(losses.events.iter().sum());
        self.losses = losses;
        Ok(())
    }

    fn read_lock_totals(&mut self, context: &Context) {
        for (lock, total) in context.probes.lock_totals() {
            let old = self.lock_totals.insert(lock, total).unwrap_or_default();
            if total != old {
                let missed = self.missed_waits.entry(lock).or_default();
                missed.waits += total.waits - old.waits;
                missed.wait_ns += total.wait_ns - old.wait_ns;
                context.want(lock.pid as u32, now(), lock.address, Wanted::Variable);
            }
        }
    }
}

/// The counts that are not of events, each with the rest of its sentence.
fn other_losses(losses: &Losses) -> [(u64, &'static str); 4] {
    let unfollowed = "starts, exits or library loads came too fast to follow; their threads' times \
        may be short";
    [
        (losses.notices, unfollowed),
        (
            losses.threads,
            "threads were past limits.threads_per_session; their waits are not counted",
        ),
        (losses.lock_totals, "lost waits are missing even from their locks' totals"),
        (
            losses.denied,
            "events were withheld, because you could not trace their thread at the time",
        ),
    ]
}
