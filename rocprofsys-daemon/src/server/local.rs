//! The Unix socket. Anyone may connect; what they may do follows from who they are.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;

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
        tokio::spawn(router(daemon)?.serve_with_incoming(UnixListenerStream::new(listener)));
        Ok(Self { path: path.into(), _lock: lock })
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
