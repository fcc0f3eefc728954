//! How a block of events is laid out before compression.
//!
//! Events whose headers differ only in time form a series. An event is the number of its series,
//! then each word as a difference from the last in that series. Times are noisy and the rest is
//! repetitive, so times go in a column of their own. Every number is a zigzag varint.

use anyhow::{Context, Result, ensure};
use prost::encoding::{decode_varint, encode_varint};
use rocprofsys_common::event::{Header, OUTPUT_WORDS};
use rustc_hash::FxHashMap;
use zerocopy::transmute;

use super::Event;

/// A header without its time.
type Key = [u64; 2];

const MAX_WORDS: usize = 2 * OUTPUT_WORDS;

#[derive(Default)]
pub struct Block {
    /// Each series' number, and where its last words are.
    series: FxHashMap<Key, (u64, usize)>,
    last_words: Vec<u64>,
    last_time: u64,
    times: Vec<u8>,
    values: Vec<u8>,
}

impl Block {
    pub fn push(&mut self, event: Event) {
        let [time, key @ ..]: [u64; 3] = transmute!(*event.header);
        let next = self.series.len() as u64;
        let (number, start) = *self.series.entry(key).or_insert((next, self.last_words.len()));
        encode_varint(number, &mut self.values);
        if number == next {
            key.iter().for_each(|&half| encode_varint(half, &mut self.values));
            self.last_words.resize(start + event.words.len(), 0);
        }
        put_change(&mut self.last_time, time, &mut self.times);
        for (last, &word) in self.last_words[start..].iter_mut().zip(event.words) {
            put_change(last, word, &mut self.values);
        }
    }

    pub fn for_each_event(&self, visit: impl FnMut(Event)) {
        decode(&self.to_bytes(), visit).expect("a block decodes what it encoded");
    }

    pub fn size(&self) -> usize {
        self.times.len() + self.values.len()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        [&(self.times.len() as u32).to_le_bytes()[..], &self.times, &self.values].concat()
    }
}

pub fn decode(bytes: &[u8], mut visit: impl FnMut(Event)) -> Result<()> {
    let (length, columns) = bytes.split_first_chunk().context("the block is empty")?;
    let (mut times, mut values) = columns
        .split_at_checked(u32::from_le_bytes(*length) as usize)
        .context("the block is short")?;
    let mut series = Vec::<(Header, Vec<u64>)>::new();
    let mut time = 0;
    while !times.is_empty() {
        let number = decode_varint(&mut values)? as usize;
        if number == series.len() {
            let header: Header =
                transmute!([0, decode_varint(&mut values)?, decode_varint(&mut values)?]);
            ensure!(header.words as usize <= MAX_WORDS, "an event is too long");
            series.push((header, vec![0; header.words as usize]));
        }
        let (header, words) = series.get_mut(number).context("an event is of no series")?;
        take_change(&mut time, &mut times)?;
        header.time = time;
        words.iter_mut().try_for_each(|word| take_change(word, &mut values))?;
        visit(Event { header, words });
    }
    Ok(())
}

fn put_change(last: &mut u64, value: u64, column: &mut Vec<u8>) {
    let change = value.wrapping_sub(std::mem::replace(last, value)) as i64;
    encode_varint((change << 1 ^ change >> 63) as u64, column);
}

fn take_change(value: &mut u64, column: &mut &[u8]) -> Result<(), prost::DecodeError> {
    let zigzag = decode_varint(column)?;
    *value = value.wrapping_add(zigzag >> 1 ^ (zigzag & 1).wrapping_neg());
    Ok(())
}
