//! `rocprofsysd`: serving sessions over gRPC.

mod daemon;
mod local;
mod service;
mod watch;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
pub use daemon::Daemon;
pub use local::LocalSocket;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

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
}

impl Arguments {
    fn load_config(&self) -> Result<Config> {
        let mut config = Config::load(self.config.as_deref())?;
        config.socket = self.socket.clone().unwrap_or(config.socket);
        config.state_dir = self.state_dir.clone().unwrap_or(config.state_dir);
        Ok(config)
    }
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let filter =
        EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn,rocprofsys=info".into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .init();
    let config = arguments.load_config()?;
    crate::probe::prepare()?;
    let [mut interrupt, mut terminate, mut hang_up] = [
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
        signal(SignalKind::hangup())?,
    ];
    let daemon = Daemon::new(config.clone())?;
    let socket = LocalSocket::serve(&config.socket, daemon.clone())?;
    tracing::info!("serving {}", config.socket.display());

    let mut housekeeping = tokio::time::interval(Duration::from_secs(5));
    loop {
        tokio::select! {
            _ = interrupt.recv() => break,
            _ = terminate.recv() => break,
            _ = hang_up.recv() => match arguments.load_config() {
                Ok(config) => daemon.reconfigure(config),
                Err(error) => tracing::error!("the old configuration stays: {error:#}"),
            },
            _ = housekeeping.tick() => daemon.release_idle_helpers(),
        }
    }
    drop(socket);
    daemon.shut_down();
    tracing::info!("stopped");
    Ok(())
}
