//! A recording or its report, in the forms that people and their tools read.

mod coz;
mod html;
mod perfetto;
mod profile;
pub mod terminal;

use std::io::{BufWriter, Write};

use anyhow::{Result, bail};
pub use profile::Profile;
use rocprofsys_proto::CausalRequest;

use crate::analysis::describe::Narrator;
use crate::analysis::index::Index;
use crate::analysis::{self, causal};
use crate::recording::Recording;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// The recording itself
    Recording,
    /// A timeline for ui.perfetto.dev
    Perfetto,
    /// Stacks for pprof
    Pprof,
    /// Stacks for flame graph tools
    Folded,
    /// Every event, one JSON object to a line
    Jsonl,
    /// Causal curves for the Coz viewer
    Coz,
    /// The report as one page that needs no network
    Html,
}

pub fn write(
    recordings: &[Recording],
    format: Format,
    profile: Profile,
    out: &mut dyn Write,
) -> Result<()> {
    let mut buffered = BufWriter::with_capacity(1 << 16, out);
    let out = &mut buffered;
    match (format, recordings) {
        (Format::Perfetto, _) => perfetto::write(recordings, out)?,
        (Format::Recording, [recording]) => recording.copy_to(out)?,
        (Format::Pprof, [recording]) => profile::write_pprof(recording, profile, out)?,
        (Format::Folded, [recording]) => profile::write_folded(recording, profile, out)?,
        (Format::Jsonl, [recording]) => jsonl(recording, out)?,
        (Format::Coz, [recording]) => coz::write(
            &causal::profile(recording, &CausalRequest::default())?,
            recording.origin(),
            out,
        )?,
        (Format::Html, [recording]) => {
            let curves = causal::profile(recording, &CausalRequest::default())?;
            out.write_all(html::page(&analysis::report(recording, false), &curves).as_bytes())?;
        }
        _ => bail!("only the perfetto format merges several recordings; export them one at a time"),
    }
    Ok(buffered.flush()?)
}

fn jsonl(recording: &Recording, out: &mut impl Write) -> Result<()> {
    let index = Index::new(recording);
    let mut narrator = Narrator::default();
    recording.stream_events(out, |event, lines| {
        narrator.tell(
            &index,
            event,
            |_| true,
            |described| {
                serde_json::to_writer(&mut *lines, &described).expect("an event is plain data");
                lines.push(b'\n');
            },
        );
    })
}
