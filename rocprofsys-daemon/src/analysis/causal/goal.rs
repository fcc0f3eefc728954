//! What counts as the job's progress.

use itertools::Itertools;
use rocprofsys_proto::{CausalProfile, CausalRequest};

use super::history::{Happening, History};
use super::replay::Goal;
use crate::analysis::index::Index;
use crate::text::{count, duration, some_of};

const MIN_VISITS: usize = 10;

/// A progress point, or the end of a marker range.
struct Point {
    /// A position in the history's names.
    name: usize,
    is_range: bool,
    visits: Vec<u64>,
}

/// What to measure with the start of its profile, or why nothing can be measured.
pub fn find(
    index: &Index,
    history: &History,
    request: &CausalRequest,
) -> Result<(Goal, CausalProfile), String> {
    let asked_for = match index.origin.progress.first() {
        Some(own) if request.progress.is_empty() && !request.latency => own,
        _ => &request.progress,
    };
    let points = points(history, request.latency);
    let name = |point: &Point| history.names[point.name].as_str();
    let eligible = points.iter().filter(|point| asked_for.is_empty() || name(point) == asked_for);
    let best = eligible.max_by_key(|point| {
        (point.visits.len() >= MIN_VISITS, !point.is_range, point.visits.len(), point.name)
    });
    if let Some(point) = best.filter(|point| point.visits.len() >= MIN_VISITS) {
        return Ok(at_point(point, name(point), request.latency));
    }
    if let Some(whole) = end_to_end(index).filter(|_| asked_for.is_empty() && !request.latency) {
        return Ok(whole);
    }
    let window = duration(index.duration());
    let never = format!("The progress point `{asked_for}` was never reached in {window}.");
    Err(match best {
        Some(point) => format!(
            "The window was too short: `{}` was reached only {} in {window}, and {MIN_VISITS} are \
             needed. Record for longer.",
            name(point),
            count(point.visits.len(), "time")
        ),
        None if asked_for.is_empty() && request.latency => {
            "The recording has no marker range whose latency could be predicted.".into()
        }
        None if asked_for.is_empty() => "The recording has no progress point. Record again with \
             --progress and a function that is called once for each unit of work."
            .into(),
        None if points.is_empty() => {
            format!("{never} Choose one that the job calls for each unit of work.")
        }
        None => {
            let others = points.iter().map(|point| format!("`{}`", name(point))).sorted();
            format!("{never} These were: {}.", some_of(others, 8))
        }
    })
}

fn points(history: &History, only_ranges: bool) -> Vec<Point> {
    let visits = history.steps.iter().filter_map(|step| match step.happening {
        Happening::Visits { name } if !only_ranges => Some(((name, false), step.time)),
        Happening::Leaves { name } => Some(((name, true), step.time)),
        _ => None,
    });
    let point = |((name, is_range), visits)| Point { name, is_range, visits };
    visits.into_group_map().into_iter().map(point).collect()
}

fn at_point(point: &Point, name: &str, latency: bool) -> (Goal, CausalProfile) {
    let (goal, measure) = match latency {
        true => (Goal::Latency(point.name), "latency"),
        false => (Goal::Throughput(point.name), "throughput"),
    };
    let profile = CausalProfile {
        measure: measure.into(),
        progress: name.into(),
        visits: point.visits.len() as u64,
        elapsed_ns: point.visits[point.visits.len() - 1] - point.visits[0],
        ..CausalProfile::default()
    };
    (goal, profile)
}

/// For a program that was traced from its start to its exit.
fn end_to_end(index: &Index) -> Option<(Goal, CausalProfile)> {
    let main = index.threads.first().filter(|main| index.origin.launched && main.ended != 0)?;
    // The launcher held the program at first, which no speedup would change.
    let elapsed_ns = main.ended.saturating_sub(index.facts.released.max(index.origin.started));
    let profile =
        CausalProfile { measure: "end_to_end".into(), visits: 1, elapsed_ns, ..Default::default() };
    Some((Goal::EndToEnd { thread: 0, elapsed_ns }, profile))
}
