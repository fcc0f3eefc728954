//! Asking many hosts at once. One that is dead or slow is listed apart and fails nothing else.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use rocprofsys_proto::{
    Empty, Finding, Inspection, RankGroup, Report, SessionId, StartReply, Target,
};
use serde::Serialize;
use tokio::sync::Semaphore;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

use super::arguments::{Command, Options, Remote};
use super::connection::{Client, ask, cause, client, explain};
use super::output::Output;
use super::{hostlist, progress, tracing};
use crate::analysis::ranks;
use crate::export::terminal;
use crate::probe::doctor::has_failed;

pub const DEFAULT_PORT: u16 = 7390;
const TRIES_FOR_A_REASON: usize = 8;
/// Keeps the client inside the usual limit of 1,024 descriptors.
const AT_ONCE: usize = 900;

#[derive(Clone)]
pub struct Fleet {
    hosts: Vec<String>,
    tls: ClientTlsConfig,
    timeout: Duration,
}

#[derive(Serialize)]
struct Answer<T> {
    host: String,
    answer: T,
}

#[derive(Serialize)]
struct Silence {
    host: String,
    error: String,
}

#[derive(Serialize)]
struct Answers<T> {
    findings: Option<Vec<Finding>>,
    groups: Vec<RankGroup>,
    hosts: Vec<Answer<T>>,
    unreachable: Vec<Silence>,
}

impl Fleet {
    pub fn new(list: &str, remote: &Remote) -> Result<Self> {
        let directory = remote
            .tls_dir
            .clone()
            .or_else(|| Some(std::env::home_dir()?.join(".config/rocprofsys")))
            .unwrap_or_default();
        let read = |name: &str| {
            let path = directory.join(name);
            std::fs::read(&path).with_context(|| {
                format!(
                    "cannot read {}; --hosts needs ca.pem, cert.pem and key.pem in --tls-dir",
                    path.display()
                )
            })
        };
        let identity = Identity::from_pem(read("cert.pem")?, read("key.pem")?);
        let tls = ClientTlsConfig::new()
            .ca_certificate(Certificate::from_pem(read("ca.pem")?))
            .identity(identity);
        Ok(Self { hosts: hostlist::expand(list)?, tls, timeout: remote.timeout })
    }

    /// For the commands that name a session, whose id means something on one host only.
    pub async fn only_host(&self) -> Result<Client> {
        let [host] = &self.hosts[..] else {
            bail!("this command takes one host, since session ids differ from host to host")
        };
        self.within_time(self.connect(host)).await.with_context(|| format!("cannot reach {host}"))
    }

    async fn connect(&self, host: &str) -> Result<Client> {
        let address = if host.contains(':') {
            format!("https://{host}")
        } else {
            format!("https://{host}:{DEFAULT_PORT}")
        };
        let channel = Endpoint::try_from(address)?.tls_config(self.tls.clone())?.connect().await;
        let mut client = channel.map(client).map_err(|error| anyhow!("{}", cause(&error)))?;
        // A host refuses a certificate after our half of the handshake, and only a request that is
        // already under way hears why. The channel reconnects for each try.
        for tries in 1.. {
            let status = client.get_status(Empty {}).await.err();
            let Some(failure) = status.filter(|status| status.source().is_some()) else { break };
            if cause(&failure).starts_with("it refused") || tries == TRIES_FOR_A_REASON {
                return Err(explain(failure));
            }
        }
        Ok(client)
    }

    async fn within_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let late = |_| {
            anyhow!("no answer within {} (--timeout)", humantime::format_duration(self.timeout))
        };
        tokio::time::timeout(self.timeout, work).await.map_err(late)?
    }

    /// Each host's own timeout starts when its turn comes.
    async fn ask_each<In, Out, Work>(
        &self,
        hosts: Vec<(String, In)>,
        work: impl Fn(Client, In) -> Work + Clone + Send + Sync + 'static,
    ) -> Answers<Out>
    where
        In: Send + 'static,
        Out: Send + 'static,
        Work: Future<Output = Result<Out>> + Send,
    {
        let turns = Arc::new(Semaphore::new(AT_ONCE));
        let fleet = Arc::new(self.clone());
        let asked = hosts.into_iter().map(|(host, input)| {
            let (turns, fleet, work, name) =
                (turns.clone(), fleet.clone(), work.clone(), host.clone());
            let task = tokio::spawn(async move {
                let _turn = turns.acquire().await;
                fleet.within_time(async { work(fleet.connect(&name).await?, input).await }).await
            });
            (host, task)
        });
        let mut answers = Answers {
            findings: None,
            groups: Vec::new(),
            hosts: Vec::new(),
            unreachable: Vec::new(),
        };
        for (host, task) in asked.collect_vec() {
            match task.await.map_err(Into::into).flatten() {
                Ok(answer) => answers.hosts.push(Answer { host, answer }),
                Err(error) => {
                    answers.unreachable.push(Silence { host, error: format!("{error:#}") })
                }
            }
        }
        answers
    }

    async fn ask_all<Out: Send + 'static, Work: Future<Output = Result<Out>> + Send>(
        &self,
        work: impl Fn(Client) -> Work + Clone + Send + Sync + 'static,
    ) -> Answers<Out> {
        self.ask_each(
            self.hosts.iter().map(|host| (host.clone(), ())).collect(),
            move |client, ()| work(client),
        )
        .await
    }

    /// Runs a command that makes sense on many hosts, and gives the exit code. `None` for others.
    pub async fn run(&self, command: &Command, output: Output) -> Result<Option<u8>> {
        macro_rules! each {
            ($method:ident, $request:expr) => {{
                let request = $request;
                self.ask_all(move |mut client| {
                    let request = request.clone();
                    async move { ask(client.$method(request)).await }
                })
                .await
            }};
        }
        let code = match command {
            Command::Status => each!(get_status, Empty {}).print(output, terminal::status),
            Command::List => each!(list, Empty {}).print(output, terminal::sessions),
            Command::Domains => each!(get_domains, Empty {}).print(output, terminal::domains),
            Command::Doctor => {
                let answers = each!(doctor, Empty {});
                let failed = answers.hosts.iter().any(|host| has_failed(&host.answer));
                answers.print(output, terminal::checkup).map(|code| code | u8::from(failed))
            }
            Command::Agents { topology: None } => {
                each!(get_agents, Empty {}).print(output, terminal::agents)
            }
            Command::Inspect { target } => {
                each!(inspect, Target::from(target.clone())).print_inspections(output)
            }
            Command::Start { target, options, wait } => {
                ensure!(
                    options.output.is_none(),
                    "with --hosts, fetch each recording with `export --format recording`"
                );
                let interrupted = tracing::interruption()?;
                let started = each!(start, options.request(target.clone().into()));
                match (*wait || options.duration.is_some()) && !started.hosts.is_empty() {
                    true => self
                        .collect_reports(started, options, interrupted)
                        .await
                        .print(output, terminal::caveats),
                    false => started.print(output, |reply| format!("session {}", reply.session)),
                }
            }
            Command::Run { .. } => bail!("run starts a program on this host; leave out --hosts"),
            _ => return Ok(None),
        };
        code.map(Some)
    }

    async fn collect_reports(
        &self,
        started: Answers<StartReply>,
        options: &Options,
        interrupted: impl Future<Output = ()>,
    ) -> Answers<Report> {
        tokio::select! {
            () = tokio::time::sleep(options.duration.unwrap_or(Duration::MAX)) => {}
            () = interrupted => {}
            never = progress::show_time(options.duration) => match never {},
        }
        let sessions = started
            .hosts
            .into_iter()
            .map(|Answer { host, answer }| (host, SessionId { session: answer.session }))
            .collect();
        let mut answers = self
            .ask_each(sessions, |mut client, id| async move { ask(client.stop(id)).await })
            .await;
        answers.unreachable.splice(0..0, started.unreachable);
        let straggler = ranks::stragglers(answers.hosts.iter().map(|host| &host.answer));
        answers.conclude(straggler, |report: &Report| &report.findings);
        answers
    }
}

impl Answers<Inspection> {
    /// Where there are ranks, their groups stand for the hosts' own threads.
    fn print_inspections(mut self, output: Output) -> Result<u8> {
        let (groups, odd_ones) = ranks::groups(self.hosts.iter().map(|host| &host.answer));
        self.groups = groups;
        self.conclude(odd_ones, |inspection| &inspection.findings);
        self.print(output, |inspection| match self.groups.is_empty() {
            true => terminal::inspection(inspection),
            false => String::new(),
        })
    }
}

impl<T: Serialize> Answers<T> {
    /// Puts what the hosts say together before what each says for itself.
    fn conclude(
        &mut self,
        together: impl IntoIterator<Item = Finding>,
        own: impl Fn(&T) -> &Vec<Finding>,
    ) {
        let tagged = self
            .hosts
            .iter()
            .flat_map(|host| own(&host.answer).iter().map(move |found| (host, found)));
        // Waiting is what most ranks do, and the groups show it once for all of them.
        let repeats = |found: &Finding| {
            ["straggler", "odd_one_out"].contains(&found.kind.as_str())
                || !self.groups.is_empty()
                    && ["hsa_wait", "spinning"].contains(&found.kind.as_str())
        };
        let tagged = tagged.filter(|(_, found)| !repeats(found)).map(|(host, found)| Finding {
            text: format!("On {}: {}", host.host, found.text),
            ..found.clone()
        });
        self.findings = Some(together.into_iter().chain(tagged).collect());
    }

    /// It fails only if no host answered.
    fn print(&self, output: Output, as_text: impl Fn(&T) -> String) -> Result<u8> {
        output.print(self, |_| {
            let answers =
                self.hosts.iter().map(|host| (host.host.as_str(), as_text(&host.answer))).collect();
            let silent = self
                .unreachable
                .iter()
                .map(|silence| (silence.host.as_str(), silence.error.as_str()))
                .collect();
            terminal::fleet(self.findings.as_deref(), &self.groups, answers, silent)
        })?;
        Ok(self.hosts.is_empty().into())
    }
}
