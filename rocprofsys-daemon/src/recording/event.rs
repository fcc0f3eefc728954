//! A typed view of one event's words.

use rocprofsys_common::event::{Call, Header, Return, Wait, kind};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

#[derive(Clone, Copy)]
pub struct Event<'a> {
    pub header: &'a Header,
    pub words: &'a [u64],
}

impl<'a> Event<'a> {
    /// The event at the start of some aligned bytes, and the bytes after it.
    pub fn parse(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (header, rest) = Header::ref_from_prefix(bytes).ok()?;
        let (words, rest) =
            <[u64]>::ref_from_prefix_with_elems(rest, header.words as usize).ok()?;
        Some((Self { header, words }, rest))
    }

    fn body<T: FromBytes + Immutable + KnownLayout>(self, kind: u8) -> Option<&'a T> {
        (self.header.kind == kind)
            .then(|| Some(T::ref_from_prefix(self.words.as_bytes()).ok()?.0))?
    }

    pub fn is_call(self) -> bool {
        matches!(self.header.kind, kind::PLAIN_CALL | kind::CALL)
    }

    pub fn call(self) -> Option<&'a Call> {
        self.body(kind::CALL)
    }

    pub fn returned(self) -> Option<&'a Return> {
        self.body(kind::RETURN)
    }

    pub fn wait(self) -> Option<&'a Wait> {
        self.body(kind::WAIT)
    }

    pub fn word(self, index: usize) -> u64 {
        self.words.get(index).copied().unwrap_or(0)
    }

    /// An argument of either kind of call.
    pub fn argument(self, index: usize) -> u64 {
        self.call().map_or(self.word(index), |call| call.arguments.get(index).copied().unwrap_or(0))
    }

    /// The memory that was copied at a call or at its return.
    pub fn memory(self) -> &'a [u64] {
        let before = if self.header.kind == kind::RETURN {
            size_of::<Return>() / 8 - 1
        } else {
            size_of::<Call>() / 8
        };
        self.words.get(before..).unwrap_or_default()
    }

    pub fn append_to(self, batch: &mut Vec<u64>) {
        batch.extend(<[u64]>::ref_from_bytes(self.header.as_bytes()).unwrap_or_default());
        batch.extend(self.words);
    }
}

/// The events that [`Event::append_to`] has laid end to end.
pub fn events_in(batch: &[u64]) -> impl Iterator<Item = Event<'_>> {
    let events =
        std::iter::successors(Event::parse(batch.as_bytes()), |(_, rest)| Event::parse(rest));
    events.map(|(event, _)| event)
}
