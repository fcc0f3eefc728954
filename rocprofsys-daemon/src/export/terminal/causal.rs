//! Causal curves, each as a small plot.

use std::cmp::Reverse;

use rocprofsys_proto::{Candidate, CausalProfile, CurvePoint};

use super::{Page, optional, row};
use crate::analysis::primitive::is_readable;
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
    let ends = profile.candidates.iter().filter_map(|candidate| candidate.curve.last());
    let top = ends.map(|point| point.program_speedup).fold(1.0, f64::max);
    let rows = distinct(profile).map(|candidate| {
        let bar = |point: &CurvePoint| {
            BARS[(point.program_speedup / top * 8.0).round().clamp(0.0, 8.0) as usize]
        };
        let plot = format!("|{}|", String::from_iter(candidate.curve.iter().map(bar)));
        let [a, b, c] = QUOTED.map(|step| optional(candidate.curve.get(step), gain_and_bounds));
        row![shortened(&candidate.name, 40), candidate.kind, a, b, c, plot, flattening(candidate)]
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

/// Without the callers whose curves would only repeat their callees'.
pub fn distinct(profile: &CausalProfile) -> impl Iterator<Item = &Candidate> {
    profile.candidates.iter().filter(|candidate| candidate.leads_to.is_empty())
}

fn gain_and_bounds(point: &CurvePoint) -> String {
    format!("{:.0} ({:.0}-{:.0})", point.program_speedup, point.low.max(0.0), point.high)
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
        distinct(profile).partition(|candidate| candidate.flattens_at != Some(0));
    let gain = |candidate: &Candidate| {
        candidate.curve.get(QUOTED[1]).map_or(0.0, |point| point.program_speedup)
    };
    // Of those that gain almost as much as the first, the best advice has a name and is exact.
    let alike = gainful.iter().filter(|other| gain(other) >= gain(gainful[0]) * 0.9);
    let best = alike.min_by_key(|other| {
        (!is_readable(&other.name), other.kind != gainful[0].kind, other.samples)
    });
    let best = best.and_then(|best| recommendation(best));
    best.into_iter().chain(warning(futile)).collect()
}

fn recommendation(best: &Candidate) -> Option<String> {
    let &CurvePoint { speedup, program_speedup: gain, low, high } = best.curve.get(QUOTED[1])?;
    let name = shortened(&best.name, 80);
    let change = match best.kind.as_str() {
        "lock" => format!("Hold `{name}` {speedup}% less"),
        _ => format!("Make `{name}` {speedup}% faster"),
    };
    let ending = best.flattens_at.map(|_| format!(" The gain is {}.", flattening(best)));
    Some(format!(
        "{change} and the job gains {gain:.0}% ({:.0} to {high:.0}).{}",
        low.max(0.0),
        ending.unwrap_or_default()
    ))
}

fn warning(mut futile: Vec<&Candidate>) -> Option<String> {
    futile.retain(|candidate| candidate.kind == "function" && is_readable(&candidate.name));
    futile.sort_by_key(|candidate| Reverse(candidate.samples));
    let names = some_of(futile.iter().map(|candidate| format!("`{}`", candidate.name)), 3);
    (!futile.is_empty()).then(|| format!("Making {names} faster gains nothing."))
}
