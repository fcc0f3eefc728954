//! Coverage-guided fuzzing of the parsers that we wrote. `cargo xtask fuzz TARGET` runs it.
#![no_main]

use std::io::Write;
use std::sync::LazyLock;

use rocprofsys::catalog::{Catalog, Selection, globs};
use rocprofsys::config::Config;
use rocprofsys::export::{self, Format, Profile, terminal};
use rocprofsys::recording::{Recording, Writer};
use rocprofsys::target::elf::{Elf, Symbols};
use rocprofsys::target::workload;
use rocprofsys::{agent, analysis, ctl};

static TARGET: LazyLock<fn(&[u8])> =
    LazyLock::new(|| match std::env::var("ROCPROFSYS_FUZZ").as_deref() {
        Ok("recording") => recording,
        Ok("elf") => elf,
        Ok("text") => text,
        _ => panic!("the targets are recording, elf and text"),
    });

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));

/// Checksums would stop nearly every mutation, so an input is a recording's frames unpacked: each
/// a kind, a length and the content.
fn recording(mut input: &[u8]) {
    let file = tempfile::tempfile().unwrap();
    let mut writer = Writer::new(file.try_clone().unwrap()).unwrap();
    while let Some((&[kind, length @ ..], rest)) = input.split_first_chunk::<5>() {
        let content;
        (content, input) = rest.split_at(rest.len().min(u32::from_le_bytes(length) as usize));
        writer.write_frame(kind, content).unwrap();
    }
    let Ok(recordings) = Recording::read(file).map(|recording| [recording]) else { return };
    terminal::report(&analysis::report(&recordings[0], false), true);
    for format in [Format::Perfetto, Format::Pprof, Format::Jsonl, Format::Coz, Format::Html] {
        let _ = export::write(&recordings, format, Profile::Cpu, &mut std::io::sink());
    }
}

fn elf(input: &[u8]) {
    // The parser needs aligned bytes, and a helper keeps its files for life.
    let mut aligned = memmap2::MmapMut::map_anon(input.len()).unwrap();
    (&mut aligned[..]).write_all(input).unwrap();
    // SAFETY: all that borrows the bytes is dropped before they are.
    let bytes: &'static [u8] =
        unsafe { std::slice::from_raw_parts(aligned.as_ptr(), aligned.len()) };
    let Ok(elf) = Elf::parse(bytes) else { return };
    let exports = elf.summary(&globs(&["*"]).unwrap()).exports;
    let plans = elf.plans(&Vec::from_iter(exports.into_iter().map(|name| (name, 3))));
    let symbols = Symbols::new(elf, None);
    for plan in plans.into_iter().flatten() {
        symbols.elf.exits_at(plan.address);
        symbols.frames(plan.address, false);
    }
}

/// Host lists, selections, configuration, cgroup files and a KFD node's properties.
fn text(input: &[u8]) {
    static CATALOG: LazyLock<Catalog> = LazyLock::new(|| Catalog::new(&[]).unwrap());
    let text = String::from_utf8_lossy(input);
    let _ = ctl::hostlist::parse(&text);
    let _ = Selection::parse(&mut CATALOG.clone(), &Vec::from_iter(text.lines().map(Into::into)));
    let _ = Config::parse(&text);
    workload::from_cgroups(&text);
    let topology = tempfile::tempdir().unwrap();
    for part in ["nodes/0", "nodes/0/io_links/0", "nodes/0/mem_banks/0"] {
        std::fs::create_dir_all(topology.path().join(part)).unwrap();
        std::fs::write(topology.path().join(part).join("properties"), input).unwrap();
    }
    terminal::agents(&agent::of_topology(topology.path()).unwrap());
}
