//! Building the fuzzer with coverage, and giving it real inputs to start from.

use std::path::Path;

use anyhow::Result;
use xshell::{Shell, cmd};

/// A target named outright keeps these flags away from the build scripts.
const TRIPLE: &str = "x86_64-unknown-linux-gnu";
const COVERAGE: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares -Copt-level=1";
const TEXTS: [&str; 5] = [
    "gpu[001-004,7]:7390,rack[0-1]_n1 # spare",
    "mutex:lock,unlock\nhsa_core,wait",
    "0::/system.slice/slurmstepd.scope/job_12/step_0/user/task_0",
    "simd_count 4\nsimd_per_cu 2\nlocation_id 9\nheap_type 1\nsize_in_bytes 8\ntype 2\nnode_to 0\nweight 1",
    include_str!("../../config/rocprofsysd.toml"),
];

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Target {
    /// Reading a recording, and every report and export of it
    Recording,
    /// A target's files, and the choice of sites in them
    Elf,
    /// Host lists, selections, configuration, cgroups and topologies
    Text,
}

pub fn run(sh: &Shell, target: Target, seconds: u32) -> Result<()> {
    let name = format!("{target:?}").to_lowercase();
    let corpus = sh.create_dir(format!("target/fuzz/{name}"))?;
    seed(sh, target, &corpus)?;
    let build = "--locked --release --package rocprofsys-daemon --example fuzz --features fuzz";
    cmd!(sh, "cargo build --target {TRIPLE}")
        .args(build.split(' '))
        .env("RUSTFLAGS", COVERAGE)
        .run()?;
    let limits = [format!("-max_total_time={seconds}"), "-timeout=20".into()];
    let fuzzer = format!("target/{TRIPLE}/release/examples/fuzz");
    Ok(cmd!(sh, "{fuzzer} {limits...} -artifact_prefix=target/fuzz/ {corpus}")
        .env("ROCPROFSYS_FUZZ", name)
        .run()?)
}

fn seed(sh: &Shell, target: Target, corpus: &Path) -> Result<()> {
    match target {
        Target::Recording => {
            for fixture in sh.read_dir("tests/fixtures")? {
                let name = fixture.file_name().unwrap_or_default();
                sh.write_file(corpus.join(name), unpack(&sh.read_binary_file(&fixture)?)?)?;
            }
        }
        Target::Elf => {
            let source = "tests/workloads/stub_hsa.c";
            cmd!(sh, "cc -O2 -shared -fPIC -DINIT_STATUS=0 {source} -o {corpus}/stub.so").run()?;
        }
        Target::Text => {
            for (number, text) in TEXTS.iter().enumerate() {
                sh.write_file(corpus.join(number.to_string()), text)?;
            }
        }
    }
    Ok(())
}

/// A recording's frames in the form that the fuzzer takes: without the preamble or compression.
fn unpack(recording: &[u8]) -> Result<Vec<u8>> {
    let mut frames = &recording[12..];
    let mut unpacked = Vec::new();
    while let Some((&[kind, length @ ..], rest)) = frames.split_first_chunk::<5>() {
        let packed;
        (packed, frames) = rest.split_at(u32::from_le_bytes(length) as usize);
        let content = zstd::decode_all(packed)?;
        unpacked.push(kind);
        unpacked.extend((content.len() as u32).to_le_bytes());
        unpacked.extend(content);
    }
    Ok(unpacked)
}
