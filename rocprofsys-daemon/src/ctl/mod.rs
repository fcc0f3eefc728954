//! `rocprofsysctl`: the command-line client.

mod arguments;
mod connection;
mod fleet;
pub mod hostlist;
mod launch;
mod output;
mod progress;
mod top;
mod tracing;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
pub use arguments::Arguments;
use arguments::{Command, Options, Source};
use clap::CommandFactory;
use connection::{Client, Connection, ask, fetch_to_temporary};
use fleet::Fleet;
use output::{Output, OutputFile};
use rocprofsys_proto::{CausalRequest, Empty, Report, SessionId, SetRequest, Target, WatchRequest};
use serde_json::json;

use crate::catalog::Catalog;
use crate::config::Config;
use crate::export::{self, Format, Profile, terminal};
use crate::probe::doctor;
use crate::program::say;
use crate::recording::Recording;
use crate::{agent, analysis, server};

/// Gives the exit code.
pub async fn run(Arguments { socket, remote, json, command }: Arguments) -> Result<u8> {
    let fleet = remote.hosts.as_ref().map(|list| Fleet::new(list, &remote)).transpose()?;
    let output = Output { json };
    if let Some(fleet) = &fleet
        && let Some(code) = fleet.run(&command, output).await?
    {
        return Ok(code);
    }
    Ctl { socket, fleet, output }.run(command).await
}

/// The commands for one daemon, or for none.
struct Ctl {
    socket: Option<PathBuf>,
    fleet: Option<Fleet>,
    output: Output,
}

impl Ctl {
    async fn run(&self, command: Command) -> Result<u8> {
        let output = self.output;
        macro_rules! call {
            ($method:ident, $request:expr) => {
                &ask(self.connect().await?.$method($request)).await?
            };
        }
        match command {
            Command::Run { options, user, program } => {
                return tracing::run(
                    self.connect_or_embed().await?,
                    options,
                    &program,
                    user,
                    output,
                )
                .await;
            }
            Command::Doctor => return self.doctor().await,
            Command::Start { target, options, wait } => {
                self.start(target.into(), options, wait).await
            }
            Command::Stop { id } => output
                .print(call!(stop, SessionId { session: id }), |own| terminal::report(own, false)),
            Command::Report { source, full, baseline } => self.report(source, baseline, full).await,
            Command::Inspect { target } => self.inspect(target.into()).await,
            Command::Causal { source, progress, latency, credits, speedup } => {
                let request = CausalRequest {
                    session: 0,
                    latency: latency.is_some(),
                    progress: progress.or(latency).unwrap_or_default(),
                    candidate: credits.unwrap_or_default(),
                    speedup,
                };
                self.causal(source, request).await
            }
            Command::Top { target } => top::run(&mut self.connect().await?, target.into()).await,
            Command::Watch { id, domains } => {
                let request = WatchRequest { session: id, domains };
                tracing::watch(&mut self.connect().await?, request, output).await
            }
            Command::Set { id, domains } => output
                .print(call!(set, SetRequest { session: id, domains }), |session| {
                    format!("Session {id} now records {}.", session.domains.join(", "))
                }),
            Command::Export { sources, format, profile, output: path } => {
                self.export(sources, format, profile, &path).await
            }
            Command::List => output.print(call!(list, Empty {}), terminal::sessions),
            Command::Delete { id } => {
                let Empty {} = call!(delete, SessionId { session: id });
                output.print(&json!({ "deleted": id }), |_| format!("Session {id} is deleted."))
            }
            Command::Agents { topology } => self.agents(topology).await,
            Command::Domains => self.domains().await,
            Command::Status => output.print(call!(get_status, Empty {}), terminal::status),
            Command::Completions { shell } => print_completions(shell),
            Command::Manual { directory } => write_manual(&directory),
        }
        .map(|()| 0)
    }

    async fn connect(&self) -> Result<Client> {
        match &self.fleet {
            Some(fleet) => fleet.only_host().await,
            None => Ok(Connection::open(self.socket.as_deref()).await?.client),
        }
    }

    async fn connect_or_embed(&self) -> Result<Connection> {
        Connection::open_or_embed(self.socket.as_deref()).await
    }

    async fn recording(&self, source: Source) -> Result<Recording> {
        let recording = match source {
            Source::Session(session) => {
                Recording::read(fetch_to_temporary(&mut self.connect().await?, session).await?)?
            }
            Source::File(path) => Recording::open(&path)?,
        };
        Ok(recording.on_progress(progress::of_reading()))
    }

    async fn report_of(&self, source: Source) -> Result<Report> {
        match source {
            Source::Session(session) => {
                ask(self.connect().await?.get_report(SessionId { session })).await
            }
            file => Ok(analysis::report(&self.recording(file).await?, false)),
        }
    }

    async fn start(&self, target: Target, options: Options, wait: bool) -> Result<()> {
        let wait = wait || options.output.is_some();
        let mut connection = match wait || options.duration.is_some() {
            true => self.connect_or_embed().await?,
            false => Connection::open(self.socket.as_deref()).await?,
        };
        if wait || connection.is_embedded() {
            return tracing::start_and_wait(connection, target, options, self.output).await;
        }
        let reply = ask(connection.client.start(options.request(target))).await?;
        self.output.print(&reply, |reply| reply.session.to_string())
    }

    async fn report(&self, source: Source, baseline: Option<Source>, full: bool) -> Result<()> {
        let mut report = self.report_of(source).await?;
        if let Some(baseline) = baseline {
            report.changes = analysis::compare::changes(&self.report_of(baseline).await?, &report);
            if report.changes.is_empty() {
                say("No rate that both recordings measured differs by a fifth or more.");
            }
        }
        self.output.print(&report, |report| terminal::report(report, full))
    }

    async fn inspect(&self, target: Target) -> Result<()> {
        let mut connection = self.connect_or_embed().await?;
        self.output.print(&ask(connection.client.inspect(target)).await?, terminal::inspection)
    }

    async fn causal(&self, source: Source, request: CausalRequest) -> Result<()> {
        let profile = match source {
            Source::Session(session) => {
                let request = CausalRequest { session, ..request };
                ask(self.connect().await?.get_causal_profile(request)).await?
            }
            file => analysis::causal::profile(&self.recording(file).await?, &request)?,
        };
        self.output.print(&profile, terminal::causal::causal)
    }

    async fn export(
        &self,
        sources: Vec<Source>,
        format: Format,
        profile: Profile,
        path: &Path,
    ) -> Result<()> {
        let mut destination = OutputFile::create(path)?;
        let mut recordings = Vec::new();
        for source in sources {
            recordings.push(self.recording(source).await?);
        }
        export::write(&recordings, format, profile, destination.writer())?;
        destination.finish()?;
        if self.output.json && path != "-" {
            self.output.print(&json!({ "output": path }), ToString::to_string)?;
        }
        Ok(())
    }

    async fn agents(&self, topology: Option<PathBuf>) -> Result<()> {
        let agents = match topology {
            Some(directory) => agent::of_topology(&directory)?,
            None => match self.connect().await {
                Ok(mut client) => ask(client.get_agents(Empty {})).await?,
                Err(_) => agent::of_host(&Config::load(None)?.host.sysfs, |_| true)?,
            },
        };
        self.output.print(&agents, terminal::agents)
    }

    async fn domains(&self) -> Result<()> {
        let domains = match self.connect().await {
            Ok(mut client) => ask(client.get_domains(Empty {})).await?,
            Err(_) => Catalog::new(&Config::load(None)?.domains)?.describe(),
        };
        self.output.print(&domains, terminal::domains)
    }

    async fn doctor(&self) -> Result<u8> {
        let checkup = match self.connect().await {
            Ok(mut client) => ask(client.doctor(Empty {})).await?,
            Err(error) => doctor::examine_without_daemon(&Config::load(None)?.host.sysfs, &error),
        };
        self.output.print(&checkup, terminal::checkup)?;
        Ok(doctor::has_failed(&checkup).into())
    }
}

fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "rocprofsysctl", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

fn write_manual(directory: &Path) -> Result<()> {
    let write = || {
        std::fs::create_dir_all(directory)?;
        clap_mangen::generate_to(Arguments::command(), directory)?;
        clap_mangen::generate_to(server::Arguments::command(), directory)
    };
    write().with_context(|| format!("cannot write to {}", directory.display()))
}
