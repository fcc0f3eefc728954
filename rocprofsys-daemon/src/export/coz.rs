//! Causal curves as the experiments that Coz would have run to get them.

use std::io::Write;

use anyhow::{Result, ensure};
use rocprofsys_proto::{CausalProfile, Origin};

use crate::text::printable;

pub fn write(profile: &CausalProfile, origin: &Origin, out: &mut impl Write) -> Result<()> {
    ensure!(profile.reason.is_empty(), "{}", profile.reason);
    // Tabs and line ends are escaped with the other controls. The viewer also splits at `=`.
    let field = |text: &str| printable(text).replace('=', "\u{ff1d}");
    let point = field(if profile.progress.is_empty() { "end-to-end" } else { &profile.progress });
    writeln!(out, "startup\ttime={}", origin.started_unix_ns)?;
    for candidate in &profile.candidates {
        let name = field(&candidate.name);
        let samples = candidate.samples;
        for step in &candidate.curve {
            let speedup = f64::from(step.speedup) / 100.0;
            let duration = profile.elapsed_ns as f64 * (1.0 - step.program_speedup / 100.0);
            writeln!(
                out,
                "experiment\tselected={name}\tspeedup={speedup:.2}\tduration={duration:.0}\t\
                 selected-samples={samples}"
            )?;
            writeln!(out, "throughput-point\tname={point}\tdelta={}", profile.visits)?;
        }
        writeln!(out, "samples\tlocation={name}\tcount={samples}")?;
    }
    Ok(writeln!(out, "runtime\ttime={}", profile.elapsed_ns)?)
}
