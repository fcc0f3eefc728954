//! `rocprofsysctl`: the command-line client.

mod arguments;
mod connection;
mod fleet;
mod launch;
mod output;
mod progress;
mod top;
mod tracing;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
pub use arguments::Arguments;
use arguments::{Command, Source};
use clap::CommandFactory;
use connection::{Client, Connection, ask};
use fleet::Fleet;
use output::{Output, OutputFile};
use rocprofsys_proto::{CausalRequest, Empty, Report, SessionId, SetRequest, Target, WatchRequest};
use serde_json::json;

use crate::catalog::Catalog;
use crate::config::Config;
use crate::export::{self, terminal};
use crate::recording::Recording;
use crate::{agent, analysis, probe};

/// The one daemon that a command is for.
struct Destination {
    socket: Option<PathBuf>,
    fleet: Option<Fleet>,
}

impl Destination {
    async fn connect(&self) -> Result<Client> {
        match &self.fleet {
            Some(fleet) => fleet.only_host().await,
            None => Ok(Connection::open(self.socket.as_deref()).await?.client),
        }
    }

    async fn connect_or_embed(&self) -> Result<Connection> {
        Connection::open_or_embed(self.socket.as_deref()).await
    }

    async fn report(&self, source: Source) -> Result<Report> {
        match source {
            Source::Session(session) => {
                ask(self.connect().await?.get_report(SessionId { session })).await
            }
            file => Ok(analysis::report(&self.recording(file).await?, false)),
        }
    }

    async fn recording(&self, source: Source) -> Result<Recording> {
        let recording = match source {
            Source::Session(session) => Recording::read(
                connection::fetch_to_temporary(&mut self.connect().await?, session).await?,
            )?,
            Source::File(path) => Recording::open(&path)?,
        };
        Ok(recording.on_progress(progress::of_reading()))
    }
}

/// Gives the exit code.
pub async fn run(Arguments { socket, remote, json, command }: Arguments) -> Result<u8> {
    let (fleet, output) =
        (remote.hosts.as_ref().map(|list| Fleet::new(list, &remote)).transpose()?, Output { json });
    if let Some(fleet) = &fleet
        && let Some(code) = fleet.run(&command, output).await?
    {
        return Ok(code);
    }
    let daemon = Destination { socket, fleet };
    match command {
        Command::Run { options, user, program } => {
            return tracing::run(daemon.connect_or_embed().await?, options, &program, user, output)
                .await;
        }
        Command::Start { target, options, wait } => {
            let wait = wait || options.output.is_some();
            let mut connection = if wait || options.duration.is_some() {
                daemon.connect_or_embed().await?
            } else {
                Connection::open(daemon.socket.as_deref()).await?
            };
            if wait || connection.is_embedded() {
                tracing::start_and_wait(connection, target.into(), options, output).await?;
            } else {
                output.print(
                    &ask(connection.client.start(options.request(target.into()))).await?,
                    |reply| reply.session.to_string(),
                )?;
            }
        }
        Command::Stop { id } => output.print(
            &ask(daemon.connect().await?.stop(SessionId { session: id })).await?,
            |report| terminal::report(report, false),
        )?,
        Command::Report { source, full, baseline } => {
            let mut report = daemon.report(source).await?;
            if let Some(baseline) = baseline {
                report.changes =
                    analysis::compare::changes(&daemon.report(baseline).await?, &report);
                if report.changes.is_empty() {
                    crate::program::say(
                        "No rate that both recordings measured differs by a fifth or more.",
                    );
                }
            }
            output.print(&report, |report| terminal::report(report, full))?;
        }
        Command::Inspect { target } => {
            let mut connection = daemon.connect_or_embed().await?;
            output.print(
                &ask(connection.client.inspect(Target::from(target))).await?,
                terminal::inspection,
            )?;
        }
        Command::Causal { source, progress, latency, credits, speedup } => {
            let (progress, candidate) =
                (progress.or(latency.clone()).unwrap_or_default(), credits.unwrap_or_default());
            let request = CausalRequest {
                session: 0,
                progress,
                latency: latency.is_some(),
                candidate,
                speedup,
            };
            let profile = match source {
                Source::Session(session) => {
                    ask(daemon
                        .connect()
                        .await?
                        .get_causal_profile(CausalRequest { session, ..request }))
                    .await?
                }
                file => analysis::causal::profile(&daemon.recording(file).await?, &request)?,
            };
            output.print(&profile, terminal::causal::causal)?;
        }
        Command::Top { target } => top::run(&mut daemon.connect().await?, target.into()).await?,
        Command::Watch { id, domains } => {
            tracing::watch(
                &mut daemon.connect().await?,
                WatchRequest { session: id, domains },
                output,
            )
            .await?
        }
        Command::Set { id, domains } => {
            let session =
                ask(daemon.connect().await?.set(SetRequest { session: id, domains })).await?;
            output.print(&session, |session| {
                format!("Session {id} now records {}.", session.domains.join(", "))
            })?;
        }
        Command::Export { sources, format, profile, output: path } => {
            let (mut destination, mut recordings) = (OutputFile::create(&path)?, Vec::new());
            for source in sources {
                recordings.push(daemon.recording(source).await?);
            }
            export::write(&recordings, format, profile, destination.writer())?;
            destination.finish()?;
            if json && path != Path::new("-") {
                output.print(&json!({ "output": path }), ToString::to_string)?;
            }
        }
        Command::List => {
            output.print(&ask(daemon.connect().await?.list(Empty {})).await?, terminal::sessions)?
        }
        Command::Delete { id } => {
            ask(daemon.connect().await?.delete(SessionId { session: id })).await?;
            output.print(&json!({ "deleted": id }), |_| format!("Session {id} is deleted."))?;
        }
        Command::Agents { topology: Some(directory) } => {
            output.print(&agent::of_topology(&directory)?, terminal::agents)?
        }
        Command::Agents { topology: None } => {
            let agents = match daemon.connect().await {
                Ok(mut client) => ask(client.get_agents(Empty {})).await?,
                Err(_) => agent::of_host(&Config::load(None)?.host.sysfs, |_| true)?,
            };
            output.print(&agents, terminal::agents)?;
        }
        Command::Domains => {
            let domains = match daemon.connect().await {
                Ok(mut client) => ask(client.get_domains(Empty {})).await?,
                Err(_) => Catalog::new(&Config::load(None)?.domains)?.describe(),
            };
            output.print(&domains, terminal::domains)?;
        }
        Command::Status => output
            .print(&ask(daemon.connect().await?.get_status(Empty {})).await?, terminal::status)?,
        Command::Doctor => {
            let checkup = match daemon.connect().await {
                Ok(mut client) => ask(client.doctor(Empty {})).await?,
                Err(error) => {
                    probe::doctor::examine_without_daemon(&Config::load(None)?.host.sysfs, &error)
                }
            };
            output.print(&checkup, terminal::checkup)?;
            return Ok(checkup.checks.iter().any(|check| check.status == "failed").into());
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "rocprofsysctl", &mut script);
            std::io::Write::write_all(&mut std::io::stdout(), &script)?;
        }
        Command::Manual { directory } => {
            let write = |command| {
                std::fs::create_dir_all(&directory)
                    .and_then(|()| clap_mangen::generate_to(command, &directory))
            };
            [Arguments::command(), crate::server::Arguments::command()]
                .into_iter()
                .try_for_each(write)
                .with_context(|| format!("cannot write to {}", directory.display()))?;
        }
    }
    Ok(0)
}
