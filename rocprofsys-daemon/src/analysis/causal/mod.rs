//! Causal profiles: what the job would gain if one part of it were faster.
//!
//! The recording becomes a [`history`], that a [`script`] of operations on the [`ledger`], and each
//! candidate is one [`replay`] of the script. The target is never paused or signalled.

mod candidates;
mod crowding;
mod goal;
mod habits;
mod history;
mod ledger;
mod replay;
mod retries;
mod script;
mod shares;
mod spin_locks;
#[cfg(test)]
mod tests;
mod writer;

use anyhow::Result;
use candidates::{Candidate, Kind};
use history::{History, MAX_STEPS};
use itertools::Itertools;
use rayon::prelude::*;
use replay::{Goal, Outcome, replay};
use rocprofsys_common::event::kind;
use rocprofsys_proto::{self as proto, CausalProfile, CausalRequest, CurvePoint};
use rustc_hash::FxHashMap;
use script::{Activity, Cast, Script};

use super::index::Index;
use super::primitive::{Primitive, polled};
use crate::recording::Recording;
use crate::refusal::refuse;
use crate::target::elf::{HOLDING_FRAME, SPIN_FRAME};
use crate::text::{count, shortened};

const STEP: u32 = 5;
const POINTS: usize = 20;
/// Less than this for making a candidate take no time at all is within the noise.
const NO_GAIN_PERCENT: f64 = 4.0;
/// What a replay cannot know, such as caches and clock speeds: a share of the gain, and a floor.
const MODEL_ERROR_SHARE: f64 = 0.05;
const MODEL_ERROR_FLOOR: f64 = 0.03;

pub fn profile(recording: &Recording, request: &CausalRequest) -> Result<CausalProfile> {
    let index = &Index::new(recording);
    let without_figures = |reason: String| CausalProfile { reason, ..CausalProfile::default() };
    if !index.had_domain("sched") || !index.had_domain("sample") {
        return Ok(without_figures(
            "The session recorded no scheduler events or samples. Start one with --causal.".into(),
        ));
    }
    let history = History::read(recording, index);
    if history.steps.len() >= MAX_STEPS {
        return Ok(without_figures(format!(
            "The recording has over {MAX_STEPS} steps, more than a replay takes. Record for \
             a few seconds, with --duration."
        )));
    }
    let script = write_script(index, &history);
    let lost =
        [kind::WAIT, kind::PLAIN_CALL, kind::CALL].map(|kind| index.lost(kind)).iter().sum::<u64>()
            + history.damaged_blocks as u64;
    // A lost sample only widens the bounds, until so many are that the rest may be biased.
    if lost > 0 || index.lost(kind::SAMPLE) * 10 > script.samples.len() as u64 {
        let lost = count(lost + index.lost(kind::SAMPLE), "event");
        return Ok(without_figures(format!(
            "The recording lacks {lost}, so it cannot be replayed. Record for less time, or raise \
             session.ring or lower session.sample_hz."
        )));
    }
    let (goal, mut profile) = match goal::find(index, &history, request) {
        Ok(found) => found,
        Err(reason) => {
            return Ok(CausalProfile {
                suggestions: candidates::repeating(index, &script),
                ..without_figures(reason)
            });
        }
    };
    let candidates = candidates::choose(index, &script, &history.names, &request.candidate);
    if !request.candidate.is_empty() {
        add_credits(index, &script, goal, &candidates, request, &mut profile)?;
    }
    profile.candidates =
        candidates.par_iter().map(|candidate| describe(index, &script, goal, candidate)).collect();
    // Of candidates that gain alike, the smallest is the most exact advice.
    profile
        .candidates
        .sort_by_key(|candidate| (-(area(candidate) * 2.0).round() as i64, candidate.samples));
    if profile.candidates.is_empty() {
        profile.reason = format!(
            "Only {} fell in the target, too few for any figure. Record for longer.",
            count(script.samples.len(), "CPU sample")
        );
    }
    Ok(profile)
}

/// The mean gain over the speedups that one can hope for.
fn area(candidate: &proto::Candidate) -> f64 {
    candidate.curve[..=POINTS / 2].iter().map(|point| point.program_speedup).sum::<f64>()
        / (POINTS / 2) as f64
}

fn activity(stack: &[&str]) -> Activity {
    match polled(stack) {
        Some(Primitive::HsaSignal) => Activity::AwaitingGpu,
        // Outside its loop, the function is taking a lock that is free.
        Some(Primitive::Spin) if stack.contains(&SPIN_FRAME) => Activity::AwaitingSpinLock,
        Some(Primitive::Poll) => Activity::Polling,
        _ if stack.contains(&HOLDING_FRAME) => Activity::HoldingSpinLock,
        _ => Activity::Work,
    }
}

fn write_script(index: &Index, history: &History) -> Script {
    let stacks = index.facts.stacks.keys();
    let activities: FxHashMap<_, _> =
        stacks.map(|&stack| (stack, activity(&index.functions_in(stack)))).collect();
    // Threads that last are each their own kind, since one routine may give them different work.
    let is_brief = |thread: &proto::ThreadFact| {
        index.end_of(thread).saturating_sub(thread.began) * 4 < index.duration()
    };
    let cast = Cast {
        routines: (0..)
            .zip(&index.threads)
            .map(|(own, thread)| if is_brief(thread) { !thread.start_routine } else { own })
            .collect(),
        processes: index.threads.iter().map(|thread| thread.pid).collect(),
        is_process: index.threads.iter().map(|thread| thread.tid == thread.pid).collect(),
        sample_period_ns: index.origin.sample_period_ns,
        activity: &|stack| activities.get(&stack).copied().unwrap_or(Activity::Work),
    };
    writer::write(&history.steps, &cast)
}

fn add_credits(
    index: &Index,
    script: &Script,
    goal: Goal,
    candidates: &[Candidate],
    request: &CausalRequest,
    profile: &mut CausalProfile,
) -> Result<()> {
    let Some(candidate) = candidates.iter().find(|candidate| candidate.name == request.candidate)
    else {
        refuse!(
            NotFound,
            "no candidate {:?} has enough samples; `causal` lists those that do",
            request.candidate
        );
    };
    if !(0.0..=100.0).contains(&request.speedup) {
        refuse!(Invalid, "the speedup must be from 0 to 100");
    }
    let Outcome { ledger, total_delay: [total_delay], .. } =
        replay(script, &candidate.faster, goal, [request.speedup / 100.0], true, index.origin.cpus);
    let credit = |(position, thread): (usize, &&proto::ThreadFact)| proto::Credit {
        tid: thread.tid,
        name: thread.name.clone(),
        credit_ns: ledger.local(position)[0] as u64,
    };
    profile.credits = index.threads.iter().enumerate().map(credit).collect();
    profile.total_delay_ns = total_delay as u64;
    Ok(())
}

fn describe(index: &Index, script: &Script, goal: Goal, candidate: &Candidate) -> proto::Candidate {
    let speedups: [f64; POINTS] =
        std::array::from_fn(|step| f64::from((step as u32 + 1) * STEP) / 100.0);
    let [bounded, unbounded] = [true, false].map(|bounded| {
        replay(script, &candidate.faster, goal, speedups, bounded, index.origin.cpus)
    });
    let samples = candidate.faster.samples.iter().filter(|&&inside| inside).count();
    // Two standard errors of the candidate's share of the samples.
    let noise = if samples == 0 {
        0.0
    } else {
        2.0 * ((1.0 - samples as f64 / script.samples.len() as f64) / samples as f64).sqrt()
    };
    let percent = |share: f64| (share * 1000.0).round() / 10.0;
    let point = |lane: usize| {
        let gain = bounded.gain[lane];
        let most = unbounded.gain[lane].max(bounded.gain[lane]);
        let margin = |gain: f64| gain * noise.hypot(MODEL_ERROR_SHARE) + MODEL_ERROR_FLOOR;
        // Only holds that made someone wait are seen, so a lock's gain may be up to its speedup.
        let high = if candidate.kind == Kind::Lock {
            (most * 2.0).min(speedups[lane]).max(most)
        } else {
            most
        };
        CurvePoint {
            speedup: (lane as u32 + 1) * STEP,
            program_speedup: percent(gain),
            low: percent(gain - margin(gain)),
            high: percent((high + margin(high)).min(1.0)),
        }
    };
    let curve = [CurvePoint::default()].into_iter().chain((0..POINTS).map(point)).collect_vec();
    let most = curve[POINTS].program_speedup;
    let nearly_all =
        curve.iter().find(|point| point.program_speedup >= most * 0.9).map(|point| point.speedup);
    let flattens_at =
        if most < NO_GAIN_PERCENT { Some(0) } else { nearly_all.filter(|&speedup| speedup <= 75) };
    let limited_by = match flattens_at {
        Some(_) if bounded.out_of_cpus => format!("the {}", count(index.origin.cpus, "CPU")),
        Some(_) => obstacle(index, script, candidate, &bounded.blame).unwrap_or_default(),
        None => String::new(),
    };
    let kind = format!("{:?}", candidate.kind).to_lowercase();
    proto::Candidate {
        name: candidate.name.clone(),
        kind,
        samples: samples as u64,
        curve,
        flattens_at,
        limited_by,
        leads_to: candidate.leads_to.clone(),
    }
}

/// The other work of the threads that held the rest back.
fn obstacle(
    index: &Index,
    script: &Script,
    candidate: &Candidate,
    blame: &[f64],
) -> Option<String> {
    let per_sample = |thread: usize| blame[thread] / script.running_ns[thread].max(1.0);
    let others = script.samples.iter().zip(&candidate.faster.samples).filter(|(sample, inside)| {
        !**inside
            && !matches!(sample.activity, Activity::Polling | Activity::AwaitingSpinLock)
            && blame[sample.thread] > 0.0
    });
    let weights = others
        .filter_map(|(sample, _)| {
            Some((&index.frames(sample.stack).next()?.function, per_sample(sample.thread)))
        })
        .into_grouping_map()
        .sum();
    weights
        .into_iter()
        .max_by(|a, b| a.1.total_cmp(&b.1))
        .map(|(function, _)| format!("`{}`", shortened(function, 60)))
}
