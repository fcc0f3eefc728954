//! The monitor's totals, for Prometheus to scrape. Thread ids, addresses and stacks stay out of
//! labels, and the series are built afresh each time, so a job's end with it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use axum::http::header::CONTENT_TYPE;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use rocprofsys_proto::Agent;

use super::daemon::Daemon;
use crate::agent;
use crate::analysis::threads::PART_NAMES;
use crate::session::LOST_EVENTS;
use crate::session::monitor::{Job, Monitor, Totals};

type Labels = Vec<(&'static str, String)>;
type Series = Vec<(Labels, f64)>;

pub async fn serve(address: SocketAddr, daemon: Arc<Daemon>, monitor: Arc<Monitor>) -> Result<()> {
    let listener = tokio::net::TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot serve metrics on {address}"))?;
    tracing::info!("serving metrics on {}", listener.local_addr()?);
    let scrape = move || {
        let (daemon, monitor) = (daemon.clone(), monitor.clone());
        async move {
            let text = tokio::task::spawn_blocking(move || render(&daemon, &monitor))
                .await
                .unwrap_or_default();
            ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
        }
    };
    tokio::spawn(
        axum::serve(listener, axum::Router::new().route("/metrics", axum::routing::get(scrape)))
            .into_future(),
    );
    Ok(())
}

/// A name that ends in `_total` is a counter.
fn add(registry: &mut Registry, name: &str, help: &str, series: Series) {
    match name.strip_suffix("_total") {
        Some(name) => {
            let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
            for (labels, value) in series {
                family.get_or_create(&labels).inc_by(value);
            }
            registry.register(name, help, family);
        }
        None => {
            let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
            for (labels, value) in series {
                family.get_or_create(&labels).set(value);
            }
            registry.register(name, help, family);
        }
    }
}

/// Users choose some of these names, so only the plainest characters pass.
fn label(text: &str) -> String {
    text.chars()
        .take(64)
        .map(|c| if c.is_ascii_alphanumeric() || "-_.: ".contains(c) { c } else { '_' })
        .collect()
}

fn render(daemon: &Daemon, monitor: &Monitor) -> String {
    let mut registry = Registry::with_prefix("rocprofsys");
    let totals = monitor.totals();
    let agents = agent::of_host(&daemon.config().host.sysfs, |_| false).unwrap_or_default();
    add_jobs(&mut registry, &totals);
    add_agents(&mut registry, &agents.agents);
    add_daemon(&mut registry, daemon, &totals);
    let mut text = String::new();
    encode(&mut text, &registry).expect("a string takes any text");
    text
}

fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}

fn one(value: f64) -> Series {
    vec![(Vec::new(), value)]
}

/// A series for each value of one label.
fn each(key: &'static str, values: impl IntoIterator<Item = (impl ToString, f64)>) -> Series {
    values.into_iter().map(|(label, value)| (vec![(key, label.to_string())], value)).collect()
}

fn add_jobs(registry: &mut Registry, totals: &Totals) {
    let mut by_job = |name, help, values: fn(&Job) -> Series| {
        let with_job = |(id, job): (&String, &Job)| {
            let user = job.uid.map(|uid| uid.to_string()).unwrap_or_default();
            let own = [("job_id", label(id)), ("job_user", user)];
            values(job).into_iter().map(move |(more, value)| ([&own[..], &more].concat(), value))
        };
        add(registry, name, help, totals.jobs.iter().flat_map(with_job).collect());
    };
    by_job("job_threads", "Live threads", |job| one(job.threads as f64));
    by_job(
        "job_thread_seconds_total",
        "Thread time by state; locks is glibc mutexes, gpu includes spinning in an HSA wait",
        |job| each("state", PART_NAMES.into_iter().zip(job.time_ns.map(seconds))),
    );
    by_job(
        "job_polling_seconds_total",
        "The part of running time spent spinning for other threads or ranks",
        |job| one(seconds(job.polling_ns)),
    );
    by_job("job_rank_work_seconds_total", "Running time that is not polling, by rank", |job| {
        each("rank", job.rank_work_ns.iter().map(|(rank, &ns)| (rank, seconds(ns))))
    });
    by_job(
        "job_stalled_seconds",
        "For how long the job has done no work while waiting for a lock, a GPU or its peers",
        |job| one(seconds(job.stalled_ns)),
    );
    by_job(
        "job_migrated_pages_total",
        "Pages that the job's threads moved between NUMA nodes",
        |job| one(job.migrated_pages as f64),
    );
    by_job("job_gpu_migrated_pages_total", "Pages moved to and from the job's GPUs", |job| {
        let pages = job.gpu_pages.into_iter().flatten().map(|pages| pages as f64);
        each("direction", ["in", "out"].into_iter().zip(pages))
    });
    by_job(
        "job_far_cpu_seconds_total",
        "CPU time on a NUMA node other than that of the process's GPUs",
        |job| job.far_cpu_ns.map(seconds).map(one).unwrap_or_default(),
    );
}

fn add_agents(registry: &mut Registry, agents: &[Agent]) {
    let mut by_agent = |name, help, value: fn(&Agent) -> Option<f64>| {
        let series = agents.iter().filter_map(|agent| {
            let Agent { id, r#type, name, .. } = agent;
            let labels =
                [("agent", id.to_string()), ("type", r#type.clone()), ("name", label(name))];
            Some((labels.into(), value(agent)?))
        });
        add(registry, name, help, series.collect());
    };
    by_agent("agent_numa_node", "The agent's nearest NUMA node", |own| Some(own.numa_node?.into()));
    by_agent("agent_busy_ratio", "GPU load", |own| Some(own.busy_percent? as f64 / 100.0));
    by_agent("agent_vram_used_bytes", "VRAM in use", |own| Some(own.vram_used_bytes? as f64));
}

fn add_daemon(registry: &mut Registry, daemon: &Daemon, totals: &Totals) {
    let mut add = |name, help, series| add(registry, name, help, series);
    if let Ok(own) = procfs::process::Process::myself().and_then(|process| process.stat()) {
        let cpu = (own.utime + own.stime) as f64 / procfs::ticks_per_second() as f64;
        let resident = (own.rss * procfs::page_size()) as f64;
        add("daemon_cpu_seconds_total", "The daemon's own CPU time", one(cpu));
        add("daemon_resident_bytes", "The daemon's own memory", one(resident));
    }
    let cost = one(seconds(totals.cost_ns));
    add("monitor_cost_seconds_total", "Estimated cost of the monitor's probes to the jobs", cost);
    add("sessions", "Running sessions", one(daemon.running().len() as f64));
    let by_sessions = LOST_EVENTS.load(Ordering::Relaxed);
    let lost = each("source", [("monitor", totals.lost as f64), ("sessions", by_sessions as f64)]);
    add("lost_events_total", "Events that found a ring or table full", lost);
}
