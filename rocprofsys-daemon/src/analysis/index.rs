//! A recording's facts, arranged for looking up.

use itertools::Itertools;
use rocprofsys_common::event::kind;
use rocprofsys_proto::{Facts, Frame, Function, Name, Origin, PlaceSeen, ThreadFact};
use rustc_hash::FxHashMap;

use super::primitive::{Primitive, describe_frame};
use crate::recording::Recording;
use crate::text::hex;

pub struct Index<'a> {
    pub facts: &'a Facts,
    pub origin: &'a Origin,
    /// In the order in which they began.
    pub threads: Vec<&'a ThreadFact>,
    by_tid: FxHashMap<u32, Vec<usize>>,
    names: FxHashMap<(u32, u64), &'a Name>,
    places: FxHashMap<u64, Vec<&'a PlaceSeen>>,
    futex_places: FxHashMap<(u32, u64), u64>,
}

impl<'a> Index<'a> {
    pub fn new(recording: &'a Recording) -> Self {
        let facts = &recording.facts;
        let threads =
            facts.threads.values().sorted_by_key(|thread| (thread.began, thread.tid)).collect_vec();
        let mut by_tid: FxHashMap<_, Vec<_>> = FxHashMap::default();
        for (position, thread) in threads.iter().enumerate() {
            by_tid.entry(thread.tid).or_default().push(position);
        }
        let mut places: FxHashMap<_, Vec<_>> = FxHashMap::default();
        for seen in &facts.places {
            places.entry(seen.place).or_default().push(seen);
        }
        let names = facts.names.iter().map(|name| ((name.pid, name.address), name)).collect();
        let futex_places =
            facts.places.iter().map(|seen| ((seen.pid, seen.address), seen.place)).collect();
        Self { facts, origin: recording.origin(), threads, by_tid, names, places, futex_places }
    }

    pub fn since_start(&self, time: u64) -> u64 {
        time.saturating_sub(self.origin.started)
    }

    pub fn duration(&self) -> u64 {
        self.since_start(self.facts.until)
    }

    pub fn had_domain(&self, name: &str) -> bool {
        self.facts
            .selections
            .iter()
            .any(|selected| selected.domains.iter().any(|domain| domain == name))
    }

    pub fn lost(&self, kind: u8) -> u64 {
        self.facts.missed.iter().filter_map(|missed| missed.events.get(&kind.into())).sum()
    }

    pub fn lost_calls_or_returns(&self) -> bool {
        [kind::PLAIN_CALL, kind::CALL, kind::RETURN].into_iter().any(|kind| self.lost(kind) > 0)
    }

    pub fn function(&self, code: u16) -> Option<&'a Function> {
        self.facts.functions.get(&code.into())
    }

    /// A table by function index, for work that is done at every event.
    pub fn by_function<T: Default + Clone>(&self, describe: impl Fn(&'a Function) -> T) -> Vec<T> {
        let codes = 0..=self.facts.functions.keys().last().map_or(0, |&last| last as u16);
        codes.map(|code| self.function(code).map(&describe).unwrap_or_default()).collect()
    }

    /// The position in `threads` of the one that had this tid at this time.
    pub fn thread_at(&self, tid: u32, time: u64) -> Option<usize> {
        let namesakes = self.by_tid.get(&tid)?;
        namesakes
            .iter()
            .rfind(|&&index| self.threads[index].began <= time)
            .or(namesakes.first())
            .copied()
    }

    /// The position of the thread that has this tid inside its own process.
    pub fn thread_known_as(&self, pid: u32, local_tid: u32) -> Option<usize> {
        self.threads.iter().position(|thread| (thread.pid, thread.local_tid) == (pid, local_tid))
    }

    pub fn end_of(&self, thread: &ThreadFact) -> u64 {
        if thread.ended == 0 { self.facts.until.max(thread.began) } else { thread.ended }
    }

    pub fn name(&self, pid: u32, address: u64) -> Option<&'a Name> {
        self.names.get(&(pid, address)).copied()
    }

    /// The symbol at an address, or nothing.
    pub fn symbol(&self, pid: u32, address: u64) -> &'a str {
        self.name(pid, address).map_or("", |name| &name.symbol)
    }

    /// The name of the lock of this kind that holds a futex.
    pub fn variable(&self, pid: u32, futex: u64, kind: Primitive) -> Option<String> {
        self.name(pid, futex).map(|name| kind.variable(&name.symbol, name.offset, futex))
    }

    /// A function and its line, or else the address.
    pub fn code_name(&self, pid: u32, address: u64) -> String {
        self.name(pid, address).map_or(hex(address), |name| {
            describe_frame(&name.symbol, &name.source).replace('`', "")
        })
    }

    /// Innermost first.
    pub fn frames(&self, stack: u32) -> impl Iterator<Item = &'a Frame> + use<'a> {
        let facts = self.facts;
        let locations = facts.stacks.get(&stack).into_iter().flat_map(|stack| &stack.locations);
        locations
            .filter_map(|location| facts.locations.get(location))
            .flat_map(|location| &location.frames)
    }

    pub fn functions_in(&self, stack: u32) -> Vec<&'a str> {
        self.frames(stack).map(|frame| frame.function.as_str()).collect()
    }

    /// The stacks that were found at a place where a thread waited or woke another.
    pub fn seen_at(&self, place: u64) -> &[&'a PlaceSeen] {
        self.places.get(&place).map_or(&[], Vec::as_slice)
    }

    /// A place where some thread waited on a futex, or 0.
    pub fn any_place_of(&self, pid: u32, address: u64) -> u64 {
        self.futex_places.get(&(pid, address)).copied().unwrap_or(0)
    }

    /// What a wait at a place was for, as far as its stacks and its futex tell.
    pub fn primitive(&self, pid: u32, address: u64, place: u64, lock_shaped: bool) -> Primitive {
        Primitive::of(&self.functions_at(place), lock_shaped, self.symbol(pid, address))
    }

    /// The first stack that was found at a place.
    pub fn functions_at(&self, place: u64) -> Vec<&'a str> {
        self.seen_at(place).first().map(|seen| self.functions_in(seen.stack)).unwrap_or_default()
    }
}
