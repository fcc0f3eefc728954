//! The daemon's settings. The shipped file is the only statement of the defaults.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use serde::Deserialize;
use toml::{Table, Value};

use crate::catalog::Catalog;

const DEFAULTS: &str = include_str!("../../config/rocprofsysd.toml");
pub const DEFAULT_PATH: &str = "/etc/rocprofsys/rocprofsysd.toml";

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub socket: PathBuf,
    pub state_dir: PathBuf,
    pub session: SessionDefaults,
    pub limits: Limits,
    pub host: Host,
    pub remote: Remote,
    pub monitor: Monitor,
    #[serde(rename = "domain")]
    pub domains: Vec<CustomDomain>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SessionDefaults {
    #[serde(with = "humantime_serde")]
    pub duration: Duration,
    pub budget_percent: f64,
    pub ring: ByteSize,
    pub sample_hz: u64,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    pub sessions_per_user: usize,
    pub attaches_per_minute: usize,
    pub attach_time_percent: f64,
    pub threads_per_session: u32,
    pub sites_per_session: usize,
    pub recording: ByteSize,
    pub recordings_per_user: ByteSize,
    #[serde(with = "humantime_serde")]
    pub file_time: Duration,
    pub file_memory: ByteSize,
    pub allow_fuse: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Host {
    pub sysfs: PathBuf,
    pub cgroup_root: String,
    name: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Remote {
    pub listen: Option<SocketAddr>,
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub client_ca: PathBuf,
    pub identities: HashMap<String, String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Monitor {
    pub metrics: Option<SocketAddr>,
    pub cgroups: Vec<String>,
}

impl Host {
    pub fn name(&self) -> String {
        match self.name.as_str() {
            "" => rustix::system::uname().nodename().to_string_lossy().into(),
            name => name.into(),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CustomDomain {
    pub name: String,
    #[serde(default)]
    pub description: String,
    pub libraries: Vec<String>,
    pub symbols: Vec<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self::parse("").expect("the shipped defaults are valid")
    }
}

impl Config {
    /// Reads `path`, or else the file at [`DEFAULT_PATH`] if there is one.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path.or(Some(Path::new(DEFAULT_PATH)).filter(|path| path.exists())) else {
            return Ok(Self::default());
        };
        let text = std::fs::read_to_string(path).map_err(anyhow::Error::from);
        text.and_then(|text| Self::parse(&text))
            .with_context(|| format!("cannot use the configuration {}", path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let mut table: Table = DEFAULTS.parse()?;
        overlay(&mut table, text.parse()?);
        let config: Self = table.try_into()?;
        let SessionDefaults { duration, budget_percent, ring, sample_hz } = config.session;
        ensure!(
            ring.0.is_power_of_two() && (ByteSize::kib(16)..=ByteSize::gib(1)).contains(&ring),
            "session.ring must be a power of two from 16 KiB to 1 GiB, such as \"16 MiB\""
        );
        ensure!(!duration.is_zero(), "session.duration must be more than 0");
        ensure!(budget_percent > 0.0, "session.budget_percent must be more than 0");
        ensure!((1..=10_000).contains(&sample_hz), "session.sample_hz must be from 1 to 10000");
        ensure!(
            config.limits.threads_per_session > 0,
            "limits.threads_per_session must be more than 0"
        );
        ensure!(
            config.limits.attach_time_percent > 0.0,
            "limits.attach_time_percent must be more than 0"
        );
        ensure!(!config.limits.file_time.is_zero(), "limits.file_time must be more than 0");
        Catalog::new(&config.domains)?;
        Ok(config)
    }
}

fn overlay(base: &mut Table, changes: Table) {
    for (key, change) in changes {
        match (base.get_mut(&key), change) {
            (Some(Value::Table(base)), Value::Table(changes)) => overlay(base, changes),
            (Some(Value::Array(base)), Value::Array(added)) if key == "domain" => {
                base.retain(|old| added.iter().all(|new| new.get("name") != old.get("name")));
                base.extend(added);
            }
            (_, change) => drop(base.insert(key, change)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_changes_only_its_own_keys_however_it_was_saved() {
        let text = "\u{feff}[session]\r\n\r\nduration = \"5m\"\r\n[[domain]]\r\nname = \"io\"\r\n\
                    libraries = [\"*\"]\r\nsymbols = [\"fsync\"]\r\n";
        let config = Config::parse(text).unwrap();
        assert_eq!(config.session.duration, Duration::from_secs(300));
        assert_eq!(config.session.ring, Config::default().session.ring);
        let names: Vec<_> = config.domains.iter().map(|domain| &domain.name).collect();
        assert_eq!(names, ["hip", "rccl", "mpi", "io"]);
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, expected) in [
            ("sockett = \"x\"", "sockett"),
            ("[limits]\nrecordng = \"1 GiB\"", "recordng"),
            ("[session]\nring = \"3 MiB\"", "session.ring"),
            ("[session]\nduration = \"soon\"", "session.duration"),
            (
                "[[domain]]\nname = \"mutex\"\nlibraries = []\nsymbols = []",
                "`mutex` is defined twice",
            ),
        ] {
            let error = format!("{:#}", Config::parse(text).unwrap_err());
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
