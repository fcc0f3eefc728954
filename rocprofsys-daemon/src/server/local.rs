//! The Unix socket. Anyone may connect; what they may do follows from who they are.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};

use anyhow::{Context, Result, anyhow, ensure};
use rocprofsys_common::access::Client;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::OwnedSemaphorePermit;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::server::{Connected, UdsConnectInfo};

use super::daemon::Daemon;
use super::service::router;

/// Removes the socket when dropped.
pub struct LocalSocket {
    path: PathBuf,
    _lock: File,
}

impl LocalSocket {
    pub fn serve(path: &Path, daemon: Arc<Daemon>) -> Result<Self> {
        let (lock, listener) =
            bind(path).with_context(|| format!("cannot listen on {}", path.display()))?;
        let router = router(daemon.clone())?;
        let admitted = UnixListenerStream::new(listener).filter_map(move |stream| match stream {
            Ok(stream) => Admitted::new(stream, &daemon).map(Ok),
            Err(error) => Some(Err(error)),
        });
        tokio::spawn(router.serve_with_incoming(admitted));
        Ok(Self { path: path.into(), _lock: lock })
    }
}

/// A connection that counts against its user, so that nobody can use up the daemon's descriptors.
struct Admitted {
    stream: UnixStream,
    _allowance: OwnedSemaphorePermit,
}

impl Admitted {
    fn new(stream: UnixStream, daemon: &Daemon) -> Option<Self> {
        let peer = stream.peer_cred().ok()?;
        let connections =
            daemon.allowances(Client { uid: peer.uid(), gid: peer.gid() }).connections;
        Some(Self { stream, _allowance: connections.try_acquire_owned().ok()? })
    }
}

impl Connected for Admitted {
    type ConnectInfo = UdsConnectInfo;

    fn connect_info(&self) -> UdsConnectInfo {
        self.stream.connect_info()
    }
}

impl AsyncRead for Admitted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut task::Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(task, into)
    }
}

impl AsyncWrite for Admitted {
    fn poll_write(
        mut self: Pin<&mut Self>,
        task: &mut task::Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(task, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut task::Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut task::Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(task)
    }
}

fn bind(path: &Path) -> Result<(File, UnixListener)> {
    if let Some(directory) = path.parent() {
        fs::DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
    }
    let lock = File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path.with_added_extension("lock"))?;
    lock.try_lock().map_err(|_| {
        anyhow!("another rocprofsysd is serving it; stop that one, or choose another with --socket")
    })?;
    if let Ok(existing) = fs::symlink_metadata(path) {
        ensure!(
            existing.file_type().is_socket(),
            "something other than a socket is there; choose another path with --socket"
        );
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok((lock, listener))
}

impl Drop for LocalSocket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
