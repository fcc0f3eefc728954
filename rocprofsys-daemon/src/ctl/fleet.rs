//! Asking many hosts at once. One that is dead or slow is listed apart and fails nothing else.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use rocprofsys_proto::{Empty, Finding, Inspection, RankGroup, Report, SessionId, Target};
use serde::Serialize;
use tonic::transport::{ClientTlsConfig, Endpoint};

use super::arguments::{Command, Options, Remote};
use super::connection::{Client, ask, cause, client, explain};
use super::output::Output;
use super::{progress, tracing};
use crate::analysis::ranks;
use crate::export::terminal;

pub const DEFAULT_PORT: u16 = 7390;
const TRIES_FOR_A_REASON: usize = 8;
const MAX_HOSTS: usize = 20_000;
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

/// A Slurm hostlist, or `@FILE` with one on each line. A host may have a `:PORT`.
fn expand(list: &str) -> Result<Vec<String>> {
    let text = match list.strip_prefix('@') {
        Some(path) => std::fs::read_to_string(path)
            .with_context(|| format!("cannot read the hosts in {path}"))?,
        None => list.into(),
    };
    let lines = text
        .trim_start_matches('\u{feff}')
        .lines()
        .map(|line| line.split('#').next().unwrap_or_default());
    let mut hosts = Vec::new();
    let items = |word: &str| {
        let mut in_brackets = false;
        let separates = move |c| {
            in_brackets = c == '[' || (in_brackets && c != ']');
            c == ',' && !in_brackets
        };
        word.split(separates).filter(|item| !item.is_empty()).map(str::to_owned).collect_vec()
    };
    for item in lines.flat_map(str::split_whitespace).flat_map(items) {
        let bounds = item.split('[').skip(1).map(|rest| rest.split(']').next().unwrap_or_default());
        let size = |bracket: &str| {
            bracket
                .split(',')
                .map(|range| {
                    range
                        .split('-')
                        .flat_map(str::parse::<f64>)
                        .minmax()
                        .into_option()
                        .map_or(1.0, |(a, b)| b - a + 1.0)
                })
                .sum::<f64>()
        };
        ensure!(
            bounds.map(size).product::<f64>() + hosts.len() as f64 <= MAX_HOSTS as f64,
            "that is more than {MAX_HOSTS} hosts"
        );
        // The parser knows neither ports nor underscores, so those pass through it as letters.
        let names =
            hostlist_parser::parse(&item.to_lowercase().replace(':', "COLON").replace('_', "LOW"))
                .map_err(|_| anyhow!("{item:?} is not a hostlist such as gpu[001-128],login1"))?;
        hosts.extend(names.into_iter().map(|name| name.replace("COLON", ":").replace("LOW", "_")));
    }
    ensure!(!hosts.is_empty(), "the list of hosts is empty");
    Ok(hosts.into_iter().unique().collect())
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
        let identity = tonic::transport::Identity::from_pem(read("cert.pem")?, read("key.pem")?);
        let tls = ClientTlsConfig::new()
            .ca_certificate(tonic::transport::Certificate::from_pem(read("ca.pem")?))
            .identity(identity);
        Ok(Self { hosts: expand(list)?, tls, timeout: remote.timeout })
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
        for _ in 0..TRIES_FOR_A_REASON {
            match client.get_status(Empty {}).await {
                Err(status) if cause(&status) == "connection closed" => {}
                Err(status) if std::error::Error::source(&status).is_some() => {
                    return Err(explain(status));
                }
                _ => break,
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
        let (turns, fleet) = (
            std::sync::Arc::new(tokio::sync::Semaphore::new(AT_ONCE)),
            std::sync::Arc::new(self.clone()),
        );
        let asked = hosts.into_iter().map(|(host, input)| {
            let (turns, fleet, work, name) =
                (turns.clone(), fleet.clone(), work.clone(), host.clone());
            let task = tokio::spawn(async move {
                let _turn = turns.acquire().await;
                fleet
                    .within_time(async {
                        let client = fleet.connect(&name).await?;
                        work(client, input).await
                    })
                    .await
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
                let failed = answers
                    .hosts
                    .iter()
                    .flat_map(|host| &host.answer.checks)
                    .any(|check| check.status == "failed");
                answers.print(output, terminal::checkup).map(|code| code | u8::from(failed))
            }
            Command::Agents { topology: None } => {
                each!(get_agents, Empty {}).print(output, terminal::agents)
            }
            Command::Inspect { target } => {
                let mut answers: Answers<Inspection> = each!(inspect, Target::from(target.clone()));
                let (groups, odd_ones) =
                    ranks::groups(answers.hosts.iter().map(|host| &host.answer));
                let with_ranks = !groups.is_empty();
                answers.groups = groups;
                answers.conclude(odd_ones, |inspection| &inspection.findings);
                answers.print(output, |inspection| {
                    if with_ranks { String::new() } else { terminal::inspection(inspection) }
                })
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
        started: Answers<rocprofsys_proto::StartReply>,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostlists_keep_their_padding_ports_and_products() {
        assert_eq!(
            expand("gpu[009-010,200]:7000,login1").unwrap(),
            ["gpu009:7000", "gpu010:7000", "gpu200:7000", "login1"]
        );
        assert_eq!(
            expand("rack[0-1]_n[1-2]").unwrap(),
            ["rack0_n1", "rack0_n2", "rack1_n1", "rack1_n2"]
        );
        assert_eq!(expand("a[1-200],b[1-200]").unwrap().len(), 400);
        assert!(expand("gpu[1-99999999999]").unwrap_err().to_string().contains("more than 20000"));
        assert!(expand("gpu[1-").unwrap_err().to_string().contains("not a hostlist"));
    }

    #[test]
    fn a_host_file_reads_the_same_however_it_was_saved() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "\u{feff}# rack 1\r\nGPU[1-2] \r\n\r\nlogin1, # spare\r\ngpu1\r\n")
            .unwrap();
        assert_eq!(
            expand(&format!("@{}", file.path().display())).unwrap(),
            ["gpu1", "gpu2", "login1"]
        );
    }
}
