//! Where results go: standard output as text or JSON, or a file.

use std::io::{BufWriter, IsTerminal, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;
use tempfile::NamedTempFile;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    pub fn print<T: Serialize>(self, value: &T, as_text: impl FnOnce(&T) -> String) -> Result<()> {
        let mut out = BufWriter::new(std::io::stdout().lock());
        match (self.json, out.get_ref().is_terminal()) {
            (false, _) => out.write_all(as_text(value).trim_end().as_bytes())?,
            (true, true) => {
                serde_json::to_writer_pretty(&mut out, value).map_err(std::io::Error::from)?
            }
            (true, false) => {
                serde_json::to_writer(&mut out, value).map_err(std::io::Error::from)?
            }
        }
        writeln!(out)?;
        Ok(out.flush()?)
    }
}

/// A file that takes its name only once it is whole, so a failure leaves the old one in place.
pub enum OutputFile {
    Replacing(NamedTempFile, PathBuf),
    /// Standard output, a pipe or a device.
    Direct(Box<dyn Write>),
}

impl OutputFile {
    pub fn create(path: &Path) -> Result<Self> {
        let create = || match path.canonicalize() {
            _ if path == "-" => Ok(Self::Direct(Box::new(std::io::stdout()))),
            _ if path.exists() && !path.is_file() => {
                Ok(Self::Direct(Box::new(std::fs::File::create(path)?)))
            }
            resolved => {
                let path = resolved.or_else(|_| std::path::absolute(path))?;
                let directory = path.parent().unwrap_or(&path);
                // Private, like the recording that it comes from.
                let file = tempfile::Builder::new()
                    .permissions(PermissionsExt::from_mode(0o600))
                    .tempfile_in(directory)?;
                Ok::<_, std::io::Error>(Self::Replacing(file, path))
            }
        };
        create()
            .map_err(|error| anyhow::anyhow!("cannot write {}: {}", path.display(), error.kind()))
    }

    pub fn writer(&mut self) -> &mut dyn Write {
        match self {
            Self::Replacing(file, _) => file,
            Self::Direct(stream) => stream,
        }
    }

    pub fn finish(self) -> Result<()> {
        match self {
            Self::Replacing(file, path) => file
                .persist(&path)
                .map(drop)
                .with_context(|| format!("cannot write {}", path.display())),
            Self::Direct(mut stream) => Ok(stream.flush()?),
        }
    }
}
