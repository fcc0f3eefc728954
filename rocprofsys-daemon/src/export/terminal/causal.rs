//! Causal curves, each as a small plot.

use itertools::Itertools;
use rocprofsys_proto::{Candidate, CausalProfile};

use super::{Page, row};
use crate::text::{count, duration, shortened, some_of};

const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// The curve's points at 10, 30 and 60%.
const QUOTED: [usize; 3] = [2, 6, 12];

pub fn causal(profile: &CausalProfile) -> String {
    let mut page = Page::default();
    if !profile.reason.is_empty() {
        let hint = (!profile.suggestions.is_empty()).then(|| {
            format!(
                "These repeat, and could serve as --progress: {}.",
                some_of(&profile.suggestions, 8)
            )
        });
        page.bullets("No causal profile", [profile.reason.clone()].into_iter().chain(hint));
        return page.text;
    }
    page.line(measure(profile));
    page.bullets("Findings", advice(profile));
    let top = profile
        .candidates
        .iter()
        .filter_map(|candidate| candidate.curve.last())
        .map(|point| point.program_speedup)
        .fold(1.0, f64::max);
    let rows = profile.candidates.iter().map(|candidate| {
        let plot: String = candidate
            .curve
            .iter()
            .map(|point| BARS[(point.program_speedup / top * 8.0).round().clamp(0.0, 8.0) as usize])
            .collect();
        let gains = QUOTED.map(|step| {
            candidate
                .curve
                .get(step)
                .map(|point| {
                    format!(
                        "{:.0} ({:.0}-{:.0})",
                        point.program_speedup,
                        point.low.max(0.0),
                        point.high
                    )
                })
                .unwrap_or_default()
        });
        [
            row![shortened(&candidate.name, 40), candidate.kind],
            gains.into(),
            row![format!("|{plot}|"), flattening(candidate)],
        ]
        .concat()
    });
    let heading = "Time saved by the job, in percent with its bounds, if this took less time by";
    page.table(heading, &["candidate", "kind", ">10%", ">30%", ">60%", "0 to 100%", ""], rows);
    page.table(
        "Delay credits",
        &[">tid", "name", ">credit"],
        profile
            .credits
            .iter()
            .map(|credit| row![credit.tid, credit.name, duration(credit.credit_ns)]),
    );
    page.text
}

pub fn measure(profile: &CausalProfile) -> String {
    match profile.measure.as_str() {
        "end_to_end" => format!("The whole run, which took {}", duration(profile.elapsed_ns)),
        measure => format!(
            "The {measure} of `{}`: {} in {}",
            profile.progress,
            count(profile.visits, "visit"),
            duration(profile.elapsed_ns)
        ),
    }
}

pub fn flattening(candidate: &Candidate) -> String {
    let limit = if candidate.limited_by.is_empty() {
        String::new()
    } else {
        format!(", limited by {}", candidate.limited_by)
    };
    match candidate.flattens_at {
        Some(0) => format!("no gain{limit}"),
        Some(speedup) => format!("flat from {speedup}%{limit}"),
        None => String::new(),
    }
}

/// The best thing to speed up, and the busiest thing not to.
pub fn advice(profile: &CausalProfile) -> Vec<String> {
    let (gainful, futile): (Vec<_>, Vec<_>) =
        profile.candidates.iter().partition(|candidate| candidate.flattens_at != Some(0));
    // In a stripped program, a named function that gains almost as much is the better advice.
    let is_named = |candidate: &Candidate| !candidate.name.contains("+0x");
    let gain = |candidate: &Candidate| {
        candidate.curve.get(QUOTED[1]).map_or(0.0, |point| point.program_speedup)
    };
    let named =
        gainful.iter().find(|other| is_named(other) && gain(other) >= gain(gainful[0]) * 0.9);
    let best = named.or(gainful.first()).and_then(|best| {
        let point = best.curve.get(QUOTED[1])?;
        let change = if best.kind == "lock" {
            format!("Hold `{}` 30% less", best.name)
        } else {
            format!("Make `{}` 30% faster", best.name)
        };
        let ending = Some(flattening(best))
            .filter(|text| !text.is_empty())
            .map(|text| format!(" The gain is {text}."))
            .unwrap_or_default();
        Some(format!(
            "{change} and the job gains {:.0}% ({:.0} to {:.0}).{ending}",
            point.program_speedup,
            point.low.max(0.0),
            point.high
        ))
    });
    let futile = futile
        .iter()
        .filter(|candidate| candidate.kind == "function" && is_named(candidate))
        .sorted_by_key(|candidate| !candidate.samples)
        .map(|candidate| format!("`{}`", candidate.name))
        .collect_vec();
    best.into_iter()
        .chain(
            (!futile.is_empty())
                .then(|| format!("Making {} faster gains nothing.", some_of(futile, 3))),
        )
        .collect()
}
