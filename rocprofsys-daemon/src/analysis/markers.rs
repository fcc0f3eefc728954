//! Marker ranges and progress points, from roctx and the rocprofsys user API.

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

pub struct Markers<'a> {
    index: &'a Index<'a>,
    actions: Vec<Option<Action>>,
    /// The first is for work outside any range.
    pub ranges: Vec<Range>,
    names: FxHashMap<String, usize>,
    pushed: FxHashMap<u32, Vec<Opened>>,
    /// By process, then by roctx's id or by name.
    started: FxHashMap<(u32, Result<u64, usize>), std::collections::VecDeque<Opened>>,
}

impl<'a> Markers<'a> {
    pub fn new(index: &'a Index) -> Self {
        let (names, pushed, started) = Default::default();
        Self {
            index,
            actions: index.by_function(action),
            ranges: vec![Range::default()],
            names,
            pushed,
            started,
        }
    }

    /// The position of the innermost range that a thread has pushed, or 0.
    pub fn current(&self, tid: u32) -> usize {
        self.pushed.get(&tid).and_then(|pushed| pushed.last()).map_or(0, |opened| opened.name)
    }

    pub fn call(&mut self, call: Event) -> Option<Marked> {
        let (action, header) = ((*self.actions.get(usize::from(call.header.code))?)?, call.header);
        let (opened, nested) = match action {
            Action::Mark | Action::Visit => {
                let name = self.open(call, action)?.name;
                self.ranges[name].count += 1;
                return Some(Marked::Point { name });
            }
            Action::Push | Action::Begin => {
                let opened = self.open(call, action)?;
                match action {
                    Action::Push => self.pushed.entry(header.tid).or_default().push(opened),
                    _ => self
                        .started
                        .entry((header.pid, Err(opened.name)))
                        .or_default()
                        .push_back(opened),
                }
                return None;
            }
            Action::Start => return None,
            Action::Pop => (self.pushed.get_mut(&header.tid)?.pop()?, true),
            Action::Stop => {
                (self.started.remove(&(header.pid, Ok(call.argument(0))))?.pop_front()?, false)
            }
            Action::End => {
                let name = self.open(call, action)?.name;
                (self.started.get_mut(&(header.pid, Err(name)))?.pop_front()?, false)
            }
        };
        let (Opened { name, tid, start }, range) = (opened, &mut self.ranges[opened.name]);
        (range.count, range.total_ns) =
            (range.count + 1, range.total_ns + header.time.saturating_sub(start));
        Some(Marked::Range { name, tid, start, nested })
    }

    pub fn returned(&mut self, call: Event, done: Event) {
        if self.actions.get(usize::from(call.header.code)) == Some(&Some(Action::Start))
            && let Some(opened) = self.open(call, Action::Start)
        {
            self.started.insert((call.header.pid, Ok(done.word(1))), [opened].into());
        }
    }

    /// Pushed ranges that never ended: thread, name and start.
    pub fn still_open(&self) -> impl Iterator<Item = (u32, usize, u64)> {
        self.pushed.values().flatten().map(|opened| (opened.tid, opened.name, opened.start))
    }

    /// Counts the ranges that a hang, or the session's end, left open.
    pub fn close_the_rest(&mut self) {
        for opened in self.pushed.values().flatten().chain(self.started.values().flatten()) {
            let thread = self
                .index
                .thread_at(opened.tid, opened.start)
                .map(|thread| self.index.threads[thread]);
            let (end, range) = (
                thread.map_or(opened.start, |thread| self.index.end_of(thread)),
                &mut self.ranges[opened.name],
            );
            (range.count, range.total_ns) =
                (range.count + 1, range.total_ns + end.saturating_sub(opened.start));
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
