//! `rocprofsysctl`: the command-line client.

mod arguments;
mod connection;
mod launch;
mod output;
mod progress;
mod tracing;

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
pub use arguments::Arguments;
use arguments::{Command, Source};
use connection::{Connection, ask};
use output::{Output, OutputFile};
use rocprofsys_proto::{Empty, SessionId, SetRequest, WatchRequest};
use serde_json::json;

use crate::catalog::Catalog;
use crate::config::Config;
use crate::export::{self, Format, terminal};
use crate::recording::Recording;
use crate::{agent, analysis, probe};

/// Gives the exit code.
pub async fn run(Arguments { socket, json, command }: Arguments) -> Result<u8> {
    let (socket, output) = (socket.as_deref(), Output { json });
    let connect =
        async || Connection::open(socket).await.map(|connection| connection.client.clone());
    match command {
        Command::Run { options, user, program } => {
            return tracing::run(
                Connection::open_or_embed(socket).await?,
                options,
                &program,
                user,
                output,
            )
            .await;
        }
        Command::Start { target, options, wait } => {
            let wait = wait || options.output.is_some();
            let mut connection = if wait || options.duration.is_some() {
                Connection::open_or_embed(socket).await?
            } else {
                Connection::open(socket).await?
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
        Command::Stop { id } => output
            .print(&ask(connect().await?.stop(SessionId { session: id })).await?, |report| {
                terminal::report(report, false)
            })?,
        Command::Report { source, full } => {
            let report = match source {
                Source::Session(session) => {
                    ask(connect().await?.get_report(SessionId { session })).await?
                }
                Source::File(path) => analysis::report(&Recording::open(&path)?, false),
            };
            output.print(&report, |report| terminal::report(report, full))?;
        }
        Command::Inspect { target } => {
            let mut connection = Connection::open_or_embed(socket).await?;
            output.print(
                &ask(connection.client.inspect(rocprofsys_proto::Target::from(target))).await?,
                terminal::inspection,
            )?;
        }
        Command::Watch { id, domains } => {
            tracing::watch(&mut connect().await?, WatchRequest { session: id, domains }, output)
                .await?
        }
        Command::Set { id, domains } => {
            let session = ask(connect().await?.set(SetRequest { session: id, domains })).await?;
            output.print(&session, |session| {
                format!("Session {id} now records {}.", session.domains.join(", "))
            })?;
        }
        Command::Export { source, format, output: path } => {
            export(socket, source, format, &path).await?;
            if json && path != Path::new("-") {
                output.print(&json!({ "output": path }), ToString::to_string)?;
            }
        }
        Command::List => {
            output.print(&ask(connect().await?.list(Empty {})).await?, terminal::sessions)?
        }
        Command::Delete { id } => {
            ask(connect().await?.delete(SessionId { session: id })).await?;
            output.print(&json!({ "deleted": id }), |_| format!("Session {id} is deleted."))?;
        }
        Command::Agents { topology } => {
            let agents = match (topology, connect().await) {
                (Some(directory), _) => agent::of_topology(&directory)?,
                (None, Ok(mut client)) => ask(client.get_agents(Empty {})).await?,
                (None, Err(_)) => agent::of_host(&Config::load(None)?.host.sysfs, |_| true)?,
            };
            output.print(&agents, terminal::agents)?;
        }
        Command::Domains => {
            let domains = match connect().await {
                Ok(mut client) => ask(client.get_domains(Empty {})).await?,
                Err(_) => Catalog::new(&Config::load(None)?.domains)?.describe(),
            };
            output.print(&domains, terminal::domains)?;
        }
        Command::Status => {
            output.print(&ask(connect().await?.get_status(Empty {})).await?, terminal::status)?
        }
        Command::Doctor => {
            let checkup = match connect().await {
                Ok(mut client) => ask(client.doctor(Empty {})).await?,
                Err(error) => {
                    probe::doctor::examine_without_daemon(&Config::load(None)?.host.sysfs, &error)
                }
            };
            output.print(&checkup, terminal::checkup)?;
            return Ok(checkup.checks.iter().any(|check| check.status == "failed").into());
        }
    }
    Ok(0)
}

async fn export(socket: Option<&Path>, source: Source, format: Format, path: &Path) -> Result<()> {
    let mut destination = OutputFile::create(path)?;
    let file = match &source {
        Source::Session(session) => {
            connection::fetch_to_temporary(&mut Connection::open(socket).await?.client, *session)
                .await?
        }
        Source::File(path) => {
            File::open(path).with_context(|| format!("cannot read {}", path.display()))?
        }
    };
    let (recording, bar) =
        (Recording::read(file).context("cannot read the recording")?, progress::bar("exporting"));
    bar.set_length(recording.block_count() as u64);
    export::write(&recording, format, destination.writer(), &|| bar.inc(1))?;
    destination.finish()
}
