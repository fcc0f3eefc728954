//! Reaching a daemon, or as root running one inside this process.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use rocprofsys_proto::SessionId;
use rocprofsys_proto::tracer_client::TracerClient;
use tempfile::TempDir;
use tonic::transport::{Channel, Endpoint};
use tonic::{Response, Status};

use super::progress;
use crate::config::Config;
use crate::server::{Daemon, LocalSocket};

pub type Client = TracerClient<Channel>;

pub fn client(channel: Channel) -> Client {
    TracerClient::new(channel).max_decoding_message_size(usize::MAX)
}

/// The reply, or the daemon's own words for what went wrong.
pub async fn ask<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
    call.await.map(Response::into_inner).map_err(explain)
}

pub fn explain(status: Status) -> anyhow::Error {
    match std::error::Error::source(&status) {
        Some(source) => anyhow!("the connection to the daemon failed: {}", cause(source)),
        None => anyhow!("{}", status.message()),
    }
}

/// The root of a transport error, with a TLS alert put into words.
pub fn cause(error: &(dyn std::error::Error + 'static)) -> String {
    let root = std::iter::successors(Some(error), |error| error.source())
        .last()
        .unwrap_or(error)
        .to_string();
    match root.strip_prefix("received fatal alert: ") {
        Some("CertificateExpired") => "it refused your certificate, which has expired".into(),
        Some("UnknownCA" | "DecryptError") => {
            "it refused your certificate, which is from another authority than its remote.client_ca"
                .into()
        }
        Some(alert) => format!("it refused your certificate ({alert})"),
        None => root,
    }
}

pub struct Connection {
    pub client: Client,
    embedded: Option<Embedded>,
}

struct Embedded {
    daemon: Arc<Daemon>,
    _socket: LocalSocket,
    _directory: TempDir,
}

impl Drop for Embedded {
    fn drop(&mut self) {
        self.daemon.shut_down();
    }
}

impl Connection {
    pub async fn open(socket: Option<&Path>) -> Result<Self> {
        let configured = || Config::load(None).unwrap_or_default().socket;
        let socket = std::path::absolute(socket.map_or_else(configured, PathBuf::from))?;
        let endpoint = Endpoint::try_from(format!("unix://{}", socket.display()))?;
        let channel = endpoint.connect().await.map_err(|error| {
            anyhow!(
                "no daemon answers at {}: {}. Start one with `sudo systemctl start rocprofsysd` or \
                 `sudo rocprofsysd`, or name its socket with --socket",
                socket.display(),
                cause(&error)
            )
        })?;
        Ok(Self { client: client(channel), embedded: None })
    }

    pub async fn open_or_embed(socket: Option<&Path>) -> Result<Self> {
        match Self::open(socket).await {
            Err(_) if rustix::process::geteuid().is_root() => Self::embed().await,
            outcome => {
                outcome.map_err(|error| anyhow!("{error}. As root, this command needs no daemon"))
            }
        }
    }

    async fn embed() -> Result<Self> {
        let directory = tempfile::Builder::new()
            .prefix("rocprofsys-")
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .tempdir()?;
        let path = directory.path().join("socket");
        let daemon =
            Daemon::new(Config { state_dir: directory.path().into(), ..Config::load(None)? })?;
        let socket = LocalSocket::serve(&path, daemon.clone())?;
        let embedded = Some(Embedded { daemon, _socket: socket, _directory: directory });
        Ok(Self { embedded, ..Self::open(Some(&path)).await? })
    }

    pub fn is_embedded(&self) -> bool {
        self.embedded.is_some()
    }
}

/// Copies a session's recording.
pub async fn fetch(client: &mut Client, session: u64, mut into: impl Write) -> Result<()> {
    let mut chunks = ask(client.fetch(SessionId { session })).await?;
    let bar = progress::bar("fetching");
    while let Some(chunk) = chunks.message().await.map_err(explain)? {
        into.write_all(&chunk.data).context("cannot write the recording")?;
        bar.set_length(chunk.total_bytes);
        bar.inc(chunk.data.len() as u64);
    }
    Ok(())
}

pub async fn fetch_to_temporary(client: &mut Client, session: u64) -> Result<File> {
    let file = tempfile::tempfile()?;
    fetch(client, session, &file).await?;
    Ok(file)
}
