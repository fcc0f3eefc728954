//! The monitor's totals, for Prometheus to scrape. Thread ids, addresses and stacks stay out of
//! labels, and the series are built afresh each time, so a job's end with it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result};
use axum::http::header::CONTENT_TYPE;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::daemon::Daemon;
use crate::analysis::threads::PART_NAMES;
use crate::session::monitor::{Job, Monitor};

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
            series
                .iter()
                .for_each(|(labels, value)| _ = family.get_or_create(labels).inc_by(*value));
            registry.register(name, help, family);
        }
        None => {
            let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
            series.iter().for_each(|(labels, value)| _ = family.get_or_create(labels).set(*value));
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
    let (registry, totals, seconds) =
        (&mut Registry::with_prefix("rocprofsys"), monitor.totals(), |ns: u64| ns as f64 / 1e9);
    let mut by_job = |name, help, values: &dyn Fn(&Job) -> Series| {
        let with_job = |(id, job): (&String, &Job)| {
            let own = [
                ("job_id", label(id)),
                ("job_user", job.uid.map(|uid| uid.to_string()).unwrap_or_default()),
            ];
            values(job)
                .into_iter()
                .map(move |(labels, value)| ([&own[..], &labels].concat(), value))
        };
        add(registry, name, help, totals.jobs.iter().flat_map(with_job).collect());
    };
    let one = |value: f64| vec![(Vec::new(), value)];
    let keyed = |key, value: &dyn ToString| vec![(key, value.to_string())];
    by_job("job_threads", "Live threads", &|job| one(job.threads as f64));
    by_job(
        "job_thread_seconds_total",
        "Thread time by state; locks is glibc mutexes, gpu includes spinning in an HSA wait",
        &|job| {
            PART_NAMES
                .iter()
                .zip(job.time_ns)
                .map(|(name, ns)| (keyed("state", name), seconds(ns)))
                .collect()
        },
    );
    by_job(
        "job_polling_seconds_total",
        "The part of running time spent spinning for other threads or ranks",
        &|job| one(seconds(job.polling_ns)),
    );
    by_job("job_rank_work_seconds_total", "Running time that is not polling, by rank", &|job| {
        job.rank_work_ns.iter().map(|(rank, &ns)| (keyed("rank", rank), seconds(ns))).collect()
    });
    by_job(
        "job_stalled_seconds",
        "For how long the job has done no work while waiting for a lock, a GPU or its peers",
        &|job| one(seconds(job.stalled_ns)),
    );
    by_job(
        "job_migrated_pages_total",
        "Pages that the job's threads moved between NUMA nodes",
        &|job| one(job.migrated_pages as f64),
    );
    by_job("job_gpu_migrated_pages_total", "Pages moved to and from the job's GPUs", &|job| {
        job.gpu_pages
            .iter()
            .flat_map(|pages| ["in", "out"].iter().zip(*pages))
            .map(|(direction, pages)| (keyed("direction", direction), pages as f64))
            .collect()
    });
    by_job(
        "job_far_cpu_seconds_total",
        "CPU time on a NUMA node other than that of the process's GPUs",
        &|job| job.far_cpu_ns.map(seconds).map(one).unwrap_or_default(),
    );

    let agents = crate::agent::of_host(&daemon.config().host.sysfs, |_| false)
        .map(|found| found.agents)
        .unwrap_or_default();
    let mut by_agent = |name, help, value: fn(&rocprofsys_proto::Agent) -> Option<f64>| {
        let labels = |agent: &rocprofsys_proto::Agent| {
            vec![
                ("agent", agent.id.to_string()),
                ("type", agent.r#type.clone()),
                ("name", label(&agent.name)),
            ]
        };
        add(
            registry,
            name,
            help,
            agents.iter().filter_map(|agent| Some((labels(agent), value(agent)?))).collect(),
        );
    };
    by_agent("agent_numa_node", "The agent's nearest NUMA node", |agent| {
        agent.numa_node.map(f64::from)
    });
    by_agent("agent_busy_ratio", "GPU load", |agent| {
        agent.busy_percent.map(|percent| percent as f64 / 100.0)
    });
    by_agent("agent_vram_used_bytes", "VRAM in use", |agent| {
        agent.vram_used_bytes.map(|bytes| bytes as f64)
    });

    let own = procfs::process::Process::myself().and_then(|process| process.stat()).ok();
    let of_own = |value: fn(&procfs::process::Stat) -> f64| {
        own.as_ref().map(value).map(one).unwrap_or_default()
    };
    add(
        registry,
        "daemon_cpu_seconds_total",
        "The daemon's own CPU time",
        of_own(|stat| (stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64),
    );
    add(
        registry,
        "daemon_resident_bytes",
        "The daemon's own memory",
        of_own(|stat| (stat.rss * procfs::page_size()) as f64),
    );
    add(
        registry,
        "monitor_cost_seconds_total",
        "Estimated cost of the monitor's probes to the jobs",
        one(seconds(totals.cost_ns)),
    );
    add(registry, "sessions", "Running sessions", one(daemon.running().len() as f64));
    let lost = [
        ("monitor", totals.lost),
        ("sessions", crate::session::LOST_EVENTS.load(std::sync::atomic::Ordering::Relaxed)),
    ];
    add(
        registry,
        "lost_events_total",
        "Events that found a ring or table full",
        lost.iter().map(|(source, lost)| (keyed("source", source), *lost as f64)).collect(),
    );
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, registry)
        .expect("a string takes any text");
    text
}
