//! The page's drawings: flame graphs, the wait-for graph and causal curves.

use std::cmp::Reverse;
use std::collections::HashMap;

use itertools::Itertools;
use maud::{Markup, html};
use rocprofsys_proto::{Candidate, CurvePoint, Lock, StackShare};

use crate::analysis::locks::name_or_address;
use crate::text::{duration, printable, share};

/// A narrower frame could not be read, or even pointed at.
const NARROWEST_PERCENT: f64 = 0.5;
const MOST_EDGES: usize = 40;

/// Roots at the top. The stacks are innermost first.
pub fn flame_graph(shares: &[StackShare]) -> Markup {
    let total = shares.iter().map(|share| share.wait_ns).sum();
    html! { div.flame { (frames(shares.iter().collect(), 0, total, total)) } }
}

fn frames(shares: Vec<&StackShare>, depth: usize, parent_ns: u64, total_ns: u64) -> Markup {
    let named =
        shares.into_iter().filter_map(|share| Some((share.stack.iter().rev().nth(depth)?, share)));
    let weighed = named.into_group_map().into_iter().map(|(name, shares)| {
        (shares.iter().map(|share| share.wait_ns).sum::<u64>(), name, shares)
    });
    let visible = weighed
        .filter(|(ns, ..)| share(*ns, total_ns) >= NARROWEST_PERCENT)
        .sorted_by_key(|(ns, name, _)| (Reverse(*ns), *name));
    html! {
        div.row {
            @for (ns, name, shares) in visible {
                @let source = shares[0].sources.iter().rev().nth(depth).map_or("", String::as_str);
                @let percent = share(ns, total_ns);
                @let tip = format!("{name} {source}\n{} ({percent:.1}%)", duration(ns));
                div style=(width(share(ns, parent_ns))) {
                    div.name style={ "--hue:" (hue(name)) } title=(tip) { (name) }
                    (frames(shares, depth + 1, ns, total_ns))
                }
            }
        }
    }
}

pub fn width(percent: f64) -> String {
    format!("width:{percent:.2}%")
}

/// From red to yellow, and the same for a function wherever it stands.
fn hue(name: &str) -> u32 {
    name.bytes().fold(0, |hash, byte| (hash * 31 + u32::from(byte)) % 45)
}

/// A thread, the lock that it is still waiting for, and the thread that holds that.
pub struct Edge<'a> {
    pub waiter: u32,
    pub lock: &'a Lock,
    pub holder: u32,
}

/// Threads in a column, each with an arc to the one that it waits for.
pub fn wait_for_graph(edges: &[Edge], label: impl Fn(u32) -> String) -> Markup {
    const ROW: usize = 36;
    const RIGHT: usize = 520;
    let is_holder = |tid| edges.iter().any(|edge| edge.holder == tid);
    let edges =
        edges.iter().sorted_by_key(|edge| !is_holder(edge.waiter)).take(MOST_EDGES).collect_vec();
    let threads = edges.iter().flat_map(|edge| [edge.waiter, edge.holder]).unique().collect_vec();
    let middle: HashMap<_, _> =
        threads.iter().enumerate().map(|(row, &tid)| (tid, row * ROW + ROW / 2)).collect();
    html! {
        svg role="img" aria-label="Which thread waits for which"
            width="760" height=(threads.len() * ROW) {
            marker #head viewBox="0 0 8 8" refX="8" refY="4"
                markerWidth="6" markerHeight="6" orient="auto" {
                path.head d="M0 0L8 4L0 8z" {}
            }
            @for &tid in &threads {
                @let wait = edges.iter().find(|edge| edge.waiter == tid);
                rect.box x="1" y=(middle[&tid] - 14) width=(RIGHT - 1) height="28" rx="4" {}
                text x="10" y=(middle[&tid] + 4) {
                    (label(tid))
                    @if let Some(wait) = wait {
                        " waits for " (printable(name_or_address(wait.lock)))
                    }
                }
            }
            @for edge in &edges {
                @let (from, to) = (middle[&edge.waiter] + 5, middle[&edge.holder] - 5);
                @let bulge = RIGHT + (30 + from.abs_diff(to) / 2).min(230);
                path.edge marker-end="url(#head)"
                    d=(format!("M{RIGHT} {from}C{bulge} {from} {bulge} {to} {RIGHT} {to}")) {}
            }
        }
    }
}

/// `top` is the gain, in percent, at the top of the plot.
pub fn curve(candidate: &Candidate, top: f64) -> Markup {
    let at = |point: &CurvePoint, gain: f64| {
        format!("{},{:.1}", 36 + point.speedup * 2, 110.0 - gain.clamp(0.0, top) / top * 100.0)
    };
    let points = &candidate.curve;
    let band = points
        .iter()
        .map(|point| at(point, point.high))
        .chain(points.iter().rev().map(|point| at(point, point.low)))
        .join(" ");
    let line = points.iter().map(|point| at(point, point.program_speedup)).join(" ");
    html! {
        svg role="img" aria-label="The job's gain against this speedup" viewBox="0 0 244 130" {
            path.axis d="M36 10V110H236" {}
            polygon.band points=(band) {}
            polyline.curve points=(line) {}
            text x="32" y="16" text-anchor="end" { (format!("{top:.0}%")) }
            text x="32" y="114" text-anchor="end" { "0" }
            text x="236" y="126" text-anchor="end" { "speedup, to 100%" }
        }
    }
}
