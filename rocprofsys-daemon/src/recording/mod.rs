//! The recording: one self-contained file, written as a session runs.
//!
//! After a 12-byte preamble it is a series of frames, each a kind, a length and a checksummed
//! zstd block. A frame holds either an instalment of [`Facts`] or a block of events, and depends
//! on no later one, so a file that was cut short is good up to its last whole frame.

mod codec;
mod event;

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
pub use codec::Block;
pub use event::{Event, events_in};
use prost::Message;
use rocprofsys_proto::{Facts, Origin};
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

const MAGIC: &[u8; 8] = b"ROCPSYS\n";
pub const VERSION: u32 = 1;
const PREAMBLE_BYTES: u64 = 12;
const FACTS: u8 = 1;
const EVENTS: u8 = 2;
const FRAME_HEADER_BYTES: u64 = 5;
const RESERVED_BYTES: u64 = 1 << 20;
const MAX_FRAME_BYTES: usize = 512 << 20;

pub struct Writer {
    file: File,
    length: u64,
    compressor: zstd::bulk::Compressor<'static>,
}

impl Writer {
    pub fn new(mut file: File) -> io::Result<Self> {
        file.write_all(&[MAGIC.as_slice(), &VERSION.to_le_bytes()].concat())?;
        let mut compressor = zstd::bulk::Compressor::new(1)?;
        compressor.include_checksum(true)?;
        Ok(Self { file, length: PREAMBLE_BYTES, compressor })
    }

    pub fn bytes_written(&self) -> u64 {
        self.length
    }

    pub fn write_facts(&mut self, facts: &Facts) -> io::Result<()> {
        self.write_frame(FACTS, &facts.encode_to_vec())
    }

    /// Fails unless the disk has room for more than the events, so that totals still fit after it
    /// has filled.
    pub fn write_events(&mut self, block: &Block) -> io::Result<()> {
        let wanted = block.size() as u64 + RESERVED_BYTES;
        match rustix::fs::fallocate(&self.file, FallocateFlags::KEEP_SIZE, self.length, wanted) {
            Ok(()) | Err(Errno::OPNOTSUPP) => self.write_frame(EVENTS, &block.to_bytes()),
            Err(error) => Err(error.into()),
        }
    }

    /// Gives back the room that was reserved.
    pub fn finish(&mut self) -> io::Result<()> {
        self.file.set_len(self.length)
    }

    /// A frame that fails is written over by the next, so the file stays whole.
    pub fn write_frame(&mut self, kind: u8, content: &[u8]) -> io::Result<()> {
        let packed = self.compressor.compress(content)?;
        let frame = [&[kind][..], &(packed.len() as u32).to_le_bytes(), &packed].concat();
        self.file.write_all_at(&frame, self.length)?;
        self.length += frame.len() as u64;
        Ok(())
    }
}

pub struct Recording {
    pub facts: Facts,
    /// Bytes that are not part of a whole, sound frame.
    pub damaged_bytes: u64,
    file: File,
    /// The offset and length of each block of events.
    blocks: Vec<(u64, usize)>,
    progress: Box<dyn Fn(usize, usize) + Send + Sync>,
}

impl Recording {
    pub fn open(path: &Path) -> Result<Self> {
        let opened = File::open(path).map_err(Into::into).and_then(Self::read);
        opened.with_context(|| format!("cannot read the recording {}", path.display()))
    }

    pub fn read(file: File) -> Result<Self> {
        Self::read_frames(file, usize::MAX)
    }

    /// Only what the first frame says, which is quick for a file of any size.
    pub fn origin_of(file: File) -> Result<Origin> {
        Ok(Self::read_frames(file, 1)?.origin().clone())
    }

    pub fn origin(&self) -> &Origin {
        self.facts.origin.as_ref().expect("checked when the file was read")
    }

    fn read_frames(file: File, most: usize) -> Result<Self> {
        let size = file.metadata()?.len();
        let mut reader = BufReader::new(&file);
        reader.rewind()?;
        let mut preamble = [0; PREAMBLE_BYTES as usize];
        let (Ok(()), Some(version)) =
            (reader.read_exact(&mut preamble), preamble.strip_prefix(MAGIC))
        else {
            bail!("it is not a rocprofsys recording; `export --format recording` makes one");
        };
        let version = u32::from_le_bytes(version.try_into()?);
        ensure!(
            version <= VERSION,
            "it has format {version}, and this rocprofsys reads up to {VERSION}; upgrade to open it"
        );

        let mut facts = Facts::default();
        let mut blocks = Vec::new();
        let mut offset = PREAMBLE_BYTES;
        let mut skipped = 0;
        let mut header = [0; FRAME_HEADER_BYTES as usize];
        for _ in 0..most {
            let Ok(()) = reader.read_exact(&mut header) else { break };
            let [kind, length @ ..] = header;
            let start = offset + FRAME_HEADER_BYTES;
            let length = u32::from_le_bytes(length) as usize;
            let mut merge = || anyhow::Ok(facts.merge(unpack(&file, start, length)?.as_slice())?);
            match kind {
                _ if start + length as u64 > size => break,
                FACTS => skipped += merge().map_or(length as u64, |()| 0),
                EVENTS => blocks.push((start, length)),
                _ => break,
            }
            reader.seek_relative(length as i64)?;
            offset = start + length as u64;
        }
        ensure!(facts.origin.is_some(), "it was cut short or damaged before its first record");
        Ok(Self {
            facts,
            damaged_bytes: size - offset + skipped,
            file,
            blocks,
            progress: Box::new(|_, _| {}),
        })
    }

    pub fn copy_to(&self, out: &mut impl Write) -> io::Result<()> {
        (&self.file).rewind()?;
        io::copy(&mut &self.file, out).map(drop)
    }

    /// Has `progress` told, block by block, how many of how many have been read.
    pub fn on_progress(self, progress: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        Self { progress: Box::new(progress), ..self }
    }

    /// Writes what `render` makes of each event, a little at a time. Damage is an error.
    pub fn stream_events(
        &self,
        out: &mut impl Write,
        mut render: impl FnMut(Event, &mut Vec<u8>),
    ) -> Result<()> {
        let mut bytes = Vec::new();
        let mut written = Ok(());
        for index in 0..self.blocks.len() {
            self.read_block(index, |event| {
                render(event, &mut bytes);
                if bytes.len() >= 1 << 16 {
                    written = std::mem::replace(&mut written, Ok(()))
                        .and_then(|()| out.write_all(&bytes));
                    bytes.clear();
                }
            })?;
            std::mem::replace(&mut written, Ok(()))?;
        }
        Ok(out.write_all(&bytes)?)
    }

    /// Visits the events of one block. Each thread's calls and waits are in order; different
    /// threads' are only roughly so.
    fn read_block(&self, index: usize, visit: impl FnMut(Event)) -> Result<()> {
        (self.progress)(index, self.blocks.len());
        let (offset, length) = self.blocks[index];
        let decoded =
            unpack(&self.file, offset, length).and_then(|bytes| codec::decode(&bytes, visit));
        decoded.with_context(|| format!("the events at byte {offset} are damaged"))
    }

    /// Visits every event, and gives the number of blocks that were too damaged to read.
    pub fn for_each_event(&self, mut visit: impl FnMut(Event)) -> usize {
        (0..self.blocks.len()).filter(|&index| self.read_block(index, &mut visit).is_err()).count()
    }
}

fn unpack(file: &File, offset: u64, length: usize) -> Result<Vec<u8>> {
    let mut packed = vec![0; length];
    file.read_exact_at(&mut packed, offset)?;
    let size = zstd::zstd_safe::get_frame_content_size(&packed).ok().flatten();
    let size =
        size.filter(|&size| size <= MAX_FRAME_BYTES as u64).context("a frame is too large")?;
    Ok(zstd::bulk::decompress(&packed, size as usize)?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use rocprofsys_common::event::Header;

    use super::*;

    type Owned = (Header, Vec<u64>);

    fn event() -> impl Strategy<Value = Owned> {
        let words = prop::collection::vec(prop_oneof![Just(0), any::<u64>()], 0..4);
        (any::<u64>(), 0..3u32, 0..2u16, 0..2u8, words).prop_map(
            |(time, tid, code, kind, words)| {
                (
                    Header {
                        time,
                        pid: tid / 2,
                        tid,
                        code,
                        kind,
                        flags: kind,
                        words: words.len() as u32,
                    },
                    words,
                )
            },
        )
    }

    /// The file, and its length after each block.
    fn write(blocks: &[Vec<Owned>]) -> (File, Vec<u64>) {
        let mut writer = Writer::new(tempfile::tempfile().unwrap()).unwrap();
        writer.write_facts(&Facts { origin: Some(Origin::default()), ..Facts::default() }).unwrap();
        let mut ends = Vec::new();
        for events in blocks {
            let mut block = Block::default();
            events.iter().for_each(|(header, words)| block.push(Event { header, words }));
            writer.write_events(&block).unwrap();
            ends.push(writer.bytes_written());
        }
        (writer.file, ends)
    }

    fn read(recording: &Recording) -> (Vec<Owned>, usize) {
        let mut events = Vec::new();
        let damaged =
            recording.for_each_event(|event| events.push((*event.header, event.words.to_vec())));
        (events, damaged)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::with_cases(100)
        })]

        #[test]
        fn a_file_cut_anywhere_keeps_its_whole_frames(
            blocks in prop::collection::vec(prop::collection::vec(event(), 0..20), 1..5),
            cut in prop_oneof![Just(0), 0..600u64],
        ) {
            let (file, ends) = write(&blocks);
            let length = ends.last().unwrap().saturating_sub(cut).max(ends[0]);
            file.set_len(length)?;
            let whole = ends.partition_point(|&end| end <= length);
            let recording = Recording::read(file).unwrap();
            prop_assert_eq!(read(&recording), (blocks[..whole].concat(), 0));
            prop_assert_eq!(recording.damaged_bytes, length - ends[whole - 1]);
        }

        #[test]
        fn a_changed_byte_is_noticed_or_harmless(
            events in prop::collection::vec(event(), 1..20),
            at: prop::sample::Index,
            byte: u8,
        ) {
            let (file, ends) = write(std::slice::from_ref(&events));
            file.write_all_at(&[byte], at.index(ends[0] as usize) as u64)?;
            if let Ok(recording) = Recording::read(file) {
                let (found, damaged) = read(&recording);
                prop_assert!(found == events || damaged > 0 || recording.damaged_bytes > 0);
            }
        }

        #[test]
        fn any_bytes_decode_or_are_refused(bytes in prop::collection::vec(0..6u8, 0..80)) {
            let _ = codec::decode(&bytes, |event| {
                assert_eq!(event.header.words as usize, event.words.len());
            });
        }
    }
}
