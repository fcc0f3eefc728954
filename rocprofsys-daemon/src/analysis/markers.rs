//! Marker ranges and progress points, from roctx and the rocprofsys user API.

use std::collections::VecDeque;

use rocprofsys_common::filter::domain;
use rocprofsys_proto::{Function, Range};
use rustc_hash::FxHashMap;

use super::describe;
use super::index::Index;
use crate::recording::Event;

/// A program that puts a counter in its range names must not grow a table without end.
const MAX_NAMES: usize = 10_000;

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Push,
    Pop,
    /// These ranges may overlap and cross threads. roctx ends one by the id that it returned.
    Start,
    Stop,
    Begin,
    End,
    Mark,
    /// A `--progress` function, which has no message.
    Visit,
}

fn action(function: &Function) -> Option<Action> {
    let has = |part| function.name.contains(part);
    Some(match function.name.as_str() {
        _ if function.domain_id != domain::MARKER => return None,
        name if !name.starts_with("roctx") && !name.starts_with("rocprofsys_") => Action::Visit,
        "roctxRangeStartA" => Action::Start,
        "roctxRangeStop" => Action::Stop,
        "rocprofsys_causal_begin" => Action::Begin,
        "rocprofsys_causal_end" => Action::End,
        _ if has("Push") || has("push") => Action::Push,
        _ if has("Pop") || has("pop") => Action::Pop,
        _ if has("Mark") || has("progress") => Action::Mark,
        _ => return None,
    })
}

/// What an event meant. `name` is a position in [`Markers::ranges`].
pub enum Marked {
    Point {
        name: usize,
    },
    /// A range that began on `tid`. Nested ones begin and end on that thread, in order.
    Range {
        name: usize,
        tid: u32,
        start: u64,
        nested: bool,
    },
}

#[derive(Clone, Copy)]
struct Opened {
    name: usize,
    tid: u32,
    start: u64,
}

impl Opened {
    fn close(self, end: u64, ranges: &mut [Range]) {
        ranges[self.name].count += 1;
        ranges[self.name].total_ns += end.saturating_sub(self.start);
    }
}

/// What ends a range that is not nested.
#[derive(Eq, Hash, PartialEq)]
enum Handle {
    Id(u64),
    Name(usize),
}

pub struct Markers<'a> {
    index: &'a Index<'a>,
    actions: Vec<Option<Action>>,
    /// The first is for work outside any range.
    pub ranges: Vec<Range>,
    names: FxHashMap<String, usize>,
    pushed: FxHashMap<u32, Vec<Opened>>,
    /// By process.
    started: FxHashMap<(u32, Handle), VecDeque<Opened>>,
}

impl<'a> Markers<'a> {
    pub fn new(index: &'a Index) -> Self {
        Self {
            index,
            actions: index.by_function(action),
            ranges: vec![Range::default()],
            names: Default::default(),
            pushed: Default::default(),
            started: Default::default(),
        }
    }

    /// The position of the innermost range that a thread has pushed, or 0.
    pub fn current(&self, tid: u32) -> usize {
        self.pushed.get(&tid).and_then(|pushed| pushed.last()).map_or(0, |opened| opened.name)
    }

    pub fn call(&mut self, call: Event) -> Option<Marked> {
        let action = (*self.actions.get(usize::from(call.header.code))?)?;
        let header = call.header;
        let opened = match action {
            Action::Mark | Action::Visit => {
                let name = self.open(call, action)?.name;
                self.ranges[name].count += 1;
                return Some(Marked::Point { name });
            }
            Action::Push => {
                let opened = self.open(call, action)?;
                self.pushed.entry(header.tid).or_default().push(opened);
                return None;
            }
            Action::Begin => {
                let opened = self.open(call, action)?;
                let key = (header.pid, Handle::Name(opened.name));
                self.started.entry(key).or_default().push_back(opened);
                return None;
            }
            Action::Start => return None,
            Action::Pop => self.pushed.get_mut(&header.tid)?.pop()?,
            Action::Stop => {
                self.started.remove(&(header.pid, Handle::Id(call.argument(0))))?.pop_front()?
            }
            Action::End => {
                let name = self.open(call, action)?.name;
                self.started.get_mut(&(header.pid, Handle::Name(name)))?.pop_front()?
            }
        };
        opened.close(header.time, &mut self.ranges);
        let Opened { name, tid, start } = opened;
        Some(Marked::Range { name, tid, start, nested: action == Action::Pop })
    }

    pub fn returned(&mut self, call: Event, done: Event) {
        if self.actions.get(usize::from(call.header.code)) == Some(&Some(Action::Start))
            && let Some(opened) = self.open(call, Action::Start)
        {
            self.started.insert((call.header.pid, Handle::Id(done.word(1))), [opened].into());
        }
    }

    /// Pushed ranges that never ended: thread, name and start.
    pub fn still_open(&self) -> impl Iterator<Item = (u32, usize, u64)> {
        self.pushed.values().flatten().map(|opened| (opened.tid, opened.name, opened.start))
    }

    /// Counts the ranges that a hang, or the session's end, left open.
    pub fn close_the_rest(&mut self) {
        for opened in self.pushed.values().flatten().chain(self.started.values().flatten()) {
            let thread = self.index.thread_at(opened.tid, opened.start);
            let end = thread.map(|position| self.index.end_of(self.index.threads[position]));
            opened.close(end.unwrap_or(opened.start), &mut self.ranges);
        }
    }

    fn open(&mut self, call: Event, action: Action) -> Option<Opened> {
        let function = self.index.function(call.header.code)?;
        let mut text = if action == Action::Visit {
            function.name.clone()
        } else {
            describe::argument(self.index, function, call, None, 0)
        };
        if self.names.len() >= MAX_NAMES && !self.names.contains_key(&text) {
            text = "(other ranges)".into();
        }
        let name = *self.names.entry(text).or_insert_with_key(|text| {
            self.ranges.push(Range { name: text.clone(), ..Range::default() });
            self.ranges.len() - 1
        });
        Some(Opened { name, tid: call.header.tid, start: call.header.time })
    }
}
