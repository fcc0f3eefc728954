//! What the end-to-end tests and the benchmark share: real daemons, and workloads to point them at.

pub mod cluster;
mod daemon;
pub mod sysfs;
mod workload;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use daemon::{Daemon, Session, ctl, failure, json_of};
use serde_json::Value;
pub use workload::{Workload, as_user, workload};

/// Where `cargo xtask setup` puts programs and libraries from conda-forge.
pub const TOOLS: &str = env!("TOOLS");
pub const WORKLOADS: &str = env!("WORKLOADS");
pub const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/workloads");
/// Generous, since a guest under emulation is many times slower.
const PATIENCE: Duration = Duration::from_secs(90);

/// One of the product's binaries, as `cargo xtask build` leaves it.
pub fn binary(name: &str) -> PathBuf {
    let path = Path::new(TOOLS).with_file_name("release").join(name);
    assert!(path.exists(), "{} is missing; run `cargo xtask test`", path.display());
    path
}

/// What a command that must succeed prints.
#[track_caller]
pub fn output_of(command: &mut std::process::Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [printed, complaint] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?} failed: {printed}{complaint}");
    printed.into()
}

#[track_caller]
pub fn shell(script: &str) -> String {
    output_of(std::process::Command::new("sh").args(["-ec", script]))
}

/// Polls until there is an answer.
#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Shorthand for reading reports. Each method fails, and shows the JSON, if it is not as expected.
pub trait Json {
    fn items(&self) -> &[Value];
    fn number(&self) -> u64;
    fn text(&self) -> &str;
    /// The first item of a list with this value under this key.
    fn with(&self, key: &str, value: impl Into<Value>) -> &Value;
    /// One key of each item of a list.
    fn column(&self, key: &str) -> Vec<&Value>;
    /// How often a report says that a function was called.
    fn count(&self, function: &str) -> u64;
    /// An event's argument.
    fn argument(&self, name: &str) -> &str;
    /// Whether any string inside contains this.
    fn mentions(&self, text: &str) -> bool;
}

impl Json for Value {
    #[track_caller]
    fn items(&self) -> &[Value] {
        self.as_array().unwrap_or_else(|| panic!("not a list: {self}"))
    }

    #[track_caller]
    fn number(&self) -> u64 {
        self.as_u64().unwrap_or_else(|| panic!("not a count: {self}"))
    }

    #[track_caller]
    fn text(&self) -> &str {
        self.as_str().unwrap_or_else(|| panic!("not a string: {self}"))
    }

    #[track_caller]
    fn with(&self, key: &str, value: impl Into<Value>) -> &Value {
        let value = value.into();
        self.items()
            .iter()
            .find(|item| item[key] == value)
            .unwrap_or_else(|| panic!("no {key} is {value} in {self}"))
    }

    fn column(&self, key: &str) -> Vec<&Value> {
        self.items().iter().map(|item| &item[key]).collect()
    }

    fn count(&self, function: &str) -> u64 {
        self["calls"]
            .items()
            .iter()
            .find(|call| call["function"] == function)
            .map_or(0, |call| call["count"].number())
    }

    fn argument(&self, name: &str) -> &str {
        self["arguments"].with("name", name)["value"].text()
    }

    fn mentions(&self, text: &str) -> bool {
        match self {
            Value::String(own) => own.contains(text),
            Value::Array(items) => items.iter().any(|item| item.mentions(text)),
            Value::Object(fields) => fields.values().any(|field| field.mentions(text)),
            _ => false,
        }
    }
}

#[track_caller]
pub fn assert_close(measured: &Value, expected: &Value, percent: u64) {
    let measured = measured.number();
    let expected = expected.number();
    assert!(
        measured.abs_diff(expected) * 100 <= expected * percent,
        "{measured} is not within {percent}% of {expected}"
    );
}
