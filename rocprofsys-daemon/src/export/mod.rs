//! A recording or its report, in the forms that people and their tools read.

pub mod terminal;

use std::io::{BufWriter, Write};

use anyhow::Result;

use crate::analysis::describe::Narrator;
use crate::analysis::index::Index;
use crate::recording::Recording;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// The recording itself
    Recording,
    /// Every event, one JSON object to a line
    Jsonl,
}

/// `advance` is called once for each block of events.
pub fn write(
    recording: &Recording,
    format: Format,
    out: &mut dyn Write,
    advance: &dyn Fn(),
) -> Result<()> {
    let mut out = BufWriter::with_capacity(1 << 16, out);
    match format {
        Format::Recording => recording.copy_to(&mut out)?,
        Format::Jsonl => jsonl(recording, &mut out, advance)?,
    }
    Ok(out.flush()?)
}

fn jsonl(recording: &Recording, out: &mut impl Write, advance: &dyn Fn()) -> Result<()> {
    let (index, mut narrator, mut lines) = (Index::new(recording), Narrator::default(), Vec::new());
    for block in 0..recording.block_count() {
        recording.read_block(block, |event| {
            narrator.tell(
                &index,
                event,
                |_| true,
                |described| {
                    serde_json::to_writer(&mut lines, &described).expect("an event is plain data");
                    lines.push(b'\n');
                },
            );
        })?;
        out.write_all(&lines)?;
        lines.clear();
        advance();
    }
    Ok(())
}
