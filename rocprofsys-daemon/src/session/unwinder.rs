//! The worker that turns copied stacks into lists of code locations.

use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;
use rocprofsys_common::event::{Header, Registers, StackCopy, kind};
use rocprofsys_proto::{PlaceSeen, Stack};
use rustc_hash::FxHashMap;
use zerocopy::FromBytes;

use super::Context;
use crate::probe::{Ring, now};
use crate::recording::Event;
use crate::target::Space;
use crate::target::elf::StackBytes;

const BATCH: usize = 256;
/// Past this the tables start afresh, which costs only repeats in the recording.
const MAX_REMEMBERED: usize = 1 << 20;

pub struct Unwinder {
    ring: Ring,
    /// By file and address.
    locations: FxHashMap<(u64, u64), u32>,
    stacks: FxHashMap<Vec<u32>, u32>,
    next_id: u32,
}

pub fn stack_bytes(Registers { ip, sp, bp }: Registers, bytes: Vec<u8>) -> StackBytes {
    StackBytes { ip, sp, bp, bytes }
}

/// The next stacks in a ring, and whether that has emptied it.
pub fn read_copies(ring: &mut Ring) -> (Vec<(StackCopy, StackBytes)>, bool) {
    let mut copies = Vec::new();
    let emptied = ring.drain(BATCH, |record| {
        if let Ok((copy, bytes)) = StackCopy::read_from_prefix(record) {
            copies.push((
                copy,
                stack_bytes(copy.registers, bytes[..bytes.len().min(copy.length as usize)].into()),
            ));
        }
    });
    (copies, emptied)
}

impl Unwinder {
    pub fn new(ring: Ring) -> Self {
        Self { ring, locations: FxHashMap::default(), stacks: FxHashMap::default(), next_id: 0 }
    }

    pub fn step(&mut self, context: &Context) {
        let start = now();
        loop {
            let (copies, emptied) = read_copies(&mut self.ring);
            let caught_up = emptied || copies.last().is_some_and(|(copy, _)| copy.time > start);
            context.meter.lock().stacks += copies.len() as u64;
            for pid in copies.iter().map(|(copy, _)| copy.pid).unique() {
                // A process that has gone keeps the space that it last had.
                let _ = context.members.refresh(pid, &context.library, false);
            }
            let with_spaces = copies
                .into_iter()
                .map(|copy| (context.members.space_at(copy.0.pid, copy.0.time), copy));
            for batch in with_spaces.into_group_map_by(|(space, _)| space.id).into_values() {
                let space = batch[0].0.clone();
                self.unwind(context, &space, batch.into_iter().map(|(_, copy)| copy).unzip());
            }
            if caught_up {
                return;
            }
        }
    }

    fn unwind(
        &mut self,
        context: &Context,
        space: &Arc<Space>,
        (copies, stacks): (Vec<StackCopy>, Vec<StackBytes>),
    ) {
        let stacks = context.library.unwind(space, stacks).unwrap_or_else(|error| {
            context.note(format!("Some stacks have only their innermost frame: {error:#}."));
            copies.iter().map(|copy| vec![copy.registers.ip]).collect()
        });
        let mut samples = Vec::new();
        let mut places = HashMap::<_, u32>::new();
        for (&StackCopy { time, pid, tid, place, address, .. }, addresses) in
            copies.iter().zip(stacks)
        {
            let stack = self.intern(context, space, &addresses);
            if place == 0 {
                let header =
                    Header { time, pid, tid, code: 0, kind: kind::SAMPLE, flags: 0, words: 1 };
                Event { header: &header, words: &[stack.into()] }.append_to(&mut samples);
            } else {
                *places.entry((place, pid, tid, address, stack)).or_default() += 1;
            }
        }
        context.samples.lock().extend(samples);
        let seen = places.into_iter().map(|((place, pid, tid, address, stack), count)| PlaceSeen {
            place,
            pid,
            tid,
            address,
            stack,
            count,
        });
        context.facts.lock().places.extend(seen);
    }

    fn intern(&mut self, context: &Context, space: &Space, addresses: &[u64]) -> u32 {
        if self.locations.len() + self.stacks.len() > MAX_REMEMBERED {
            self.locations.clear();
            self.stacks.clear();
        }
        let mut new_id = || {
            self.next_id += 1;
            self.next_id
        };
        let mut location = |&address: &u64| {
            let key = space.module_at(address).map_or((0, 0), |module| {
                (module.binary.id, address.wrapping_sub(module.mapped.bias))
            });
            *self.locations.entry(key).or_insert_with(|| {
                let id = new_id();
                context.questions.lock().locations.push((id, space.locate(address)));
                id
            })
        };
        *self.stacks.entry(addresses.iter().map(&mut location).collect()).or_insert_with_key(
            |locations| {
                let id = new_id();
                context.facts.lock().stacks.insert(id, Stack { locations: locations.clone() });
                id
            },
        )
    }
}
