//! Matching returns to their calls, by stack pointer, and nesting the calls of each thread.

use rocprofsys_common::event::{Call, Header, flag};
use rustc_hash::FxHashMap;

use crate::recording::Event;

/// A call whose return is awaited.
pub struct Open {
    header: Header,
    words: Vec<u64>,
    pub depth: u32,
}

impl Open {
    pub fn event(&self) -> Event<'_> {
        Event { header: &self.header, words: &self.words }
    }
}

#[derive(Default)]
pub struct Pairing {
    /// By process and frame: a fiber may return on another thread. A tail call shares its frame.
    open: FxHashMap<(u32, u64), Vec<Open>>,
    /// The frames that each thread is inside, outermost first.
    nests: FxHashMap<u32, Vec<u64>>,
    /// Calls that an exception, a cancellation or a lost return left open.
    pub abandoned: u64,
}

impl Pairing {
    /// Notes a call of either kind, and gives the number of calls around it.
    pub fn call(&mut self, event: Event) -> u32 {
        let Some(call) = event.call() else {
            return if self.open.is_empty() {
                0
            } else {
                self.nests.get(&event.header.tid).map_or(0, Vec::len) as u32
            };
        };
        let key = (event.header.pid, call.frame);
        let jumped_here = |outer: &Open| {
            outer.header.code != event.header.code
                && outer.event().call().is_some_and(|Call { caller, .. }| *caller == call.caller)
        };
        let is_tail_call = self.open.get(&key).is_some_and(|outer| outer.iter().all(jumped_here));
        if !is_tail_call {
            self.abandoned += self.open.remove(&key).map_or(0, |stale| stale.len() as u64);
        }
        let nest = self.nests.entry(event.header.tid).or_default();
        nest.retain(|&frame| frame > call.frame || is_tail_call && frame == call.frame);
        let depth = nest.len() as u32;
        if event.header.flags & flag::RETURNS != 0 {
            nest.push(call.frame);
            self.open.entry(key).or_default().push(Open {
                header: *event.header,
                words: event.words.into(),
                depth,
            });
        }
        depth
    }

    /// The calls that a return ends, innermost first.
    pub fn returned(&mut self, event: Event) -> impl Iterator<Item = Open> + use<> {
        let frame = event.word(0);
        let mut ended = self.open.remove(&(event.header.pid, frame)).unwrap_or_default();
        if let Some(nest) =
            ended.first().and_then(|outermost| self.nests.get_mut(&outermost.header.tid))
        {
            nest.retain(|&outer| outer > frame);
        }
        // If the innermost call was lost, this return is not that of an older one at its frame.
        if ended.last().is_some_and(|innermost| innermost.header.code != event.header.code) {
            self.abandoned += ended.drain(..).count() as u64;
        }
        ended.into_iter().rev()
    }

    /// The calls that a thread is inside, innermost first.
    pub fn around(&self, pid: u32, tid: u32) -> impl Iterator<Item = &Open> {
        let mut frames = self.nests.get(&tid).cloned().unwrap_or_default();
        frames.dedup();
        frames
            .into_iter()
            .rev()
            .filter_map(move |frame| self.open.get(&(pid, frame)))
            .flat_map(|calls| calls.iter().rev())
    }

    pub fn unreturned(&self) -> u64 {
        self.abandoned + self.open.values().map(|calls| calls.len() as u64).sum::<u64>()
    }
}

#[cfg(test)]
mod tests {
    use rocprofsys_common::event::kind;

    use super::*;

    fn feed(
        pairing: &mut Pairing,
        kind: u8,
        code: u16,
        tid: u32,
        frame: u64,
        caller: u64,
    ) -> Vec<u32> {
        let mut words = [0; size_of::<Call>() / 8];
        words[..2].copy_from_slice(&[frame, caller]);
        let header = Header {
            time: 0,
            pid: 1,
            tid,
            code,
            kind,
            flags: flag::RETURNS,
            words: words.len() as u32,
        };
        let event = Event { header: &header, words: &words };
        if kind == kind::CALL {
            vec![pairing.call(event)]
        } else {
            pairing.returned(event).map(|open| open.header.code.into()).collect()
        }
    }

    #[test]
    fn a_tail_call_nests_and_one_return_ends_both() {
        let pairing = &mut Pairing::default();
        assert_eq!(feed(pairing, kind::CALL, 7, 1, 100, 50), [0]);
        assert_eq!(feed(pairing, kind::CALL, 8, 1, 100, 50), [1]);
        assert_eq!(feed(pairing, kind::RETURN, 8, 2, 100, 0), [8, 7], "even on another thread");
        assert_eq!(pairing.unreturned(), 0);
    }

    #[test]
    fn a_call_that_threw_encloses_nothing_later() {
        let pairing = &mut Pairing::default();
        feed(pairing, kind::CALL, 7, 1, 100, 50);
        assert_eq!(feed(pairing, kind::CALL, 8, 1, 100, 60), [0]);
        assert_eq!(feed(pairing, kind::RETURN, 8, 1, 100, 0), [8]);
        assert_eq!(pairing.unreturned(), 1);
    }
}
