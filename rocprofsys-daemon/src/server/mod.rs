//! `rocprofsysd`: serving sessions over gRPC, and the monitor's metrics over HTTP.

mod daemon;
mod local;
mod metrics;
mod remote;
mod service;
mod watch;

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
pub use daemon::Daemon;
pub use local::LocalSocket;
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::prelude::*;

use crate::config::Config;

/// Traces running jobs for rocprofsysctl and other gRPC clients. It must run as root.
#[derive(Parser)]
#[command(name = "rocprofsysd", version)]
pub struct Arguments {
    /// The configuration [default: /etc/rocprofsys/rocprofsysd.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The Unix socket to serve [default: /run/rocprofsys/rocprofsysd.sock]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Where recordings are kept [default: /var/lib/rocprofsys]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Also serve remote clients, over mutual TLS, at an address such as 0.0.0.0:7390
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// Monitor this host's jobs and serve their metrics, to anyone who can reach this address
    #[arg(long, value_name = "ADDR")]
    metrics: Option<SocketAddr>,
}

impl Arguments {
    fn load_config(&self) -> Result<Config> {
        let mut config = Config::load(self.config.as_deref())?;
        config.socket = self.socket.clone().unwrap_or(config.socket);
        config.state_dir = self.state_dir.clone().unwrap_or(config.state_dir);
        config.remote.listen = self.listen.or(config.remote.listen);
        config.monitor.metrics = self.metrics.or(config.monitor.metrics);
        Ok(config)
    }
}

fn start_logging() {
    let filter =
        EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn,rocprofsys=info".into());
    let journal = std::env::var_os("JOURNAL_STREAM").and_then(|_| tracing_journald::layer().ok());
    let terminal = journal.is_none().then(|| {
        tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .with_ansi(std::io::stderr().is_terminal())
    });
    tracing_subscriber::registry().with(filter).with(journal).with(terminal).init();
}

pub async fn run(arguments: Arguments) -> Result<()> {
    start_logging();
    let config = arguments.load_config()?;
    crate::probe::prepare()?;
    let [mut interrupt, mut terminate, mut hang_up] = [
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
        signal(SignalKind::hangup())?,
    ];
    let daemon = Daemon::new(config.clone())?;
    let listener = match config.remote.listen {
        Some(address) => Some(remote::Listener::serve(address, daemon.clone()).await?),
        None => None,
    };
    if let Some(address) = config.monitor.metrics {
        metrics::serve(address, daemon.clone(), daemon.start_monitor()?).await?;
    }
    let socket = LocalSocket::serve(&config.socket, daemon.clone())?;
    tracing::info!("serving {}", config.socket.display());
    sd_notify::notify(&[NotifyState::Ready])?;

    let period = sd_notify::watchdog_enabled()
        .map_or(Duration::MAX, |period| period / 2)
        .min(Duration::from_secs(5));
    let mut housekeeping = tokio::time::interval(period);
    loop {
        tokio::select! {
            _ = interrupt.recv() => break,
            _ = terminate.recv() => break,
            _ = hang_up.recv() => {
                sd_notify::notify(&[NotifyState::Reloading, NotifyState::monotonic_usec_now()?])?;
                match reload(&arguments, &daemon, listener.as_ref()) {
                    Ok(()) => tracing::info!("reloaded the configuration"),
                    Err(error) => tracing::error!("the old configuration stays: {error:#}"),
                }
                sd_notify::notify(&[NotifyState::Ready])?;
            }
            _ = housekeeping.tick() => {
                // This takes the locks that every request needs, so a wedged daemon goes quiet.
                daemon.release_idle_helpers();
                daemon.running();
                let _ = sd_notify::notify(&[NotifyState::Watchdog]);
            }
        }
    }
    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    drop(socket);
    daemon.shut_down();
    tracing::info!("stopped");
    Ok(())
}

fn reload(
    arguments: &Arguments,
    daemon: &Daemon,
    listener: Option<&remote::Listener>,
) -> Result<()> {
    let config = arguments.load_config()?;
    listener.map(|listener| listener.reload(&config.remote)).transpose()?;
    daemon.reconfigure(config);
    Ok(())
}
