//! One process, seen through `/proc` on behalf of a client.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use procfs::FromRead;
use procfs::process::{MemoryMap, MemoryMaps};
use rocprofsys_common::access::Client;
use rustix::fs::{AtFlags, Mode, OFlags};

use super::patience::{self, USUAL};

/// Walking the page tables of a terabyte takes seconds.
const RESIDENCY_TIME: Duration = Duration::from_secs(30);
const MAX_COMMAND_CHARACTERS: usize = 512;

/// The directory and the memory are held open, so a reused pid or a later `exec` of a setuid
/// program can never be read through them.
pub struct Process {
    pub pid: u32,
    /// The thread through which it is read. Once the leader has exited, its files are empty.
    pub tid: u32,
    pub client: Client,
    directory: Directory,
    memory: Arc<File>,
}

/// `/proc/TID`, whoever owns it.
#[derive(Clone)]
pub struct Directory {
    tid: u32,
    handle: Arc<OwnedFd>,
}

impl Directory {
    pub fn open(tid: u32) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let handle = rustix::fs::open(format!("/proc/{tid}"), flags, Mode::empty())?;
        Ok(Self { tid, handle: Arc::new(handle) })
    }

    /// One of its files, or nothing if that cannot be read.
    pub fn text(&self, name: &'static str) -> String {
        String::from_utf8_lossy(&self.read(name).unwrap_or_default()).into()
    }

    /// Its effective user, or root if it is not dumpable, and a number that no later process with
    /// its pid will have.
    pub fn owner_and_serial(&self) -> Option<(u32, u64)> {
        let status = rustix::fs::statat(&*self.handle, "mem", AtFlags::empty()).ok()?;
        Some((status.st_uid, status.st_ino))
    }

    fn read(&self, name: &'static str) -> Result<Vec<u8>> {
        let read = move |directory: &Self| {
            let mut bytes = Vec::with_capacity(4096);
            File::from(directory.entry(name, OFlags::RDONLY)?).read_to_end(&mut bytes)?;
            Ok(bytes)
        };
        match name {
            // These take none of the process's locks.
            "status" | "cgroup" => read(self),
            "numa_maps" => self.within(RESIDENCY_TIME, name, read),
            _ => self.within(USUAL, name, read),
        }
    }

    fn entry(&self, path: &str, flags: OFlags) -> Result<OwnedFd> {
        Ok(rustix::fs::openat(&*self.handle, path, flags | OFlags::CLOEXEC, Mode::empty())?)
    }

    fn within<T: Send + 'static>(
        &self,
        limit: Duration,
        name: &str,
        read: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let directory = self.clone();
        patience::within(limit, format!("/proc/{}/{name}", self.tid), move || read(&directory))
    }
}

impl Process {
    pub fn open(pid: u32, tid: u32, client: Client) -> Result<Self> {
        let directory = Directory::open(tid)?;
        let memory = directory.within(USUAL, "mem", |own| own.entry("mem", OFlags::RDONLY))?;
        let process = Self { pid, tid, client, directory, memory: Arc::new(memory.into()) };
        ensure!(process.status_field("Tgid") == Some(pid.into()), "process {pid} is gone");
        Ok(process)
    }

    /// Whether it lives and is still the client's. The probes apply the whole rule; this catches
    /// a change since they did.
    pub fn is_traceable(&self) -> bool {
        self.directory.owner_and_serial().is_some_and(|(owner, _)| self.client.may_read(owner))
    }

    /// Follows one of its links without opening what it leads to.
    pub fn locate(&self, path: String) -> Result<OwnedFd> {
        self.directory.within(USUAL, "map_files", move |own| own.entry(&path, OFlags::PATH))
    }

    fn try_text(&self, name: &'static str) -> Result<String> {
        let bytes = self.directory.read(name)?;
        ensure!(self.is_traceable(), "process {} is gone", self.pid);
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    /// One of its files, or nothing if it has gone or does not answer.
    pub fn text(&self, name: &'static str) -> String {
        self.try_text(name).unwrap_or_default()
    }

    /// The first number of a line of its `status` file.
    pub fn status_field(&self, name: &str) -> Option<u64> {
        status_numbers(&self.text("status"), name).next()
    }

    /// Changes when the process maps or unmaps code, and is far cheaper to read than its maps.
    pub fn code_size(&self) -> Option<u64> {
        let status = self.text("status");
        Some(status_numbers(&status, "VmExe").next()? + status_numbers(&status, "VmLib").next()?)
    }

    /// False after an `exec`: the old memory then reads as empty, where a live one faults at 0.
    pub fn runs_the_same_program(&self) -> bool {
        let first_byte = self.with_memory(|memory| memory.read_at(&mut [0], 0));
        self.is_traceable() && !matches!(first_byte, Ok(Ok(0)))
    }

    pub fn maps(&self) -> Result<Vec<MemoryMap>> {
        let maps = MemoryMaps::from_read(self.try_text("maps")?.as_bytes())
            .context("cannot read its mappings")?;
        ensure!(!maps.0.is_empty(), "process {} is gone", self.pid);
        Ok(maps.0)
    }

    /// The number of one of its namespaces, such as `pid`.
    pub fn namespace(&self, kind: &str) -> Option<u64> {
        let namespace = self.locate(format!("ns/{kind}")).ok()?;
        Some(rustix::fs::fstat(namespace).ok()?.st_ino)
    }

    pub fn command(&self) -> String {
        let words = self.text("cmdline").replace('\0', " ");
        words.trim_end().chars().take(MAX_COMMAND_CHARACTERS).collect()
    }

    /// Resident bytes by NUMA node. The kernel walks the page tables for this, so ask seldom.
    pub fn residency(&self) -> BTreeMap<u32, u64> {
        let mut bytes = BTreeMap::new();
        for line in self.text("numa_maps").lines() {
            let fields = || line.split(' ').filter_map(|field| field.split_once('='));
            let page_kb = fields()
                .rfind(|(key, _)| *key == "kernelpagesize_kB")
                .and_then(|(_, kb)| kb.parse().ok());
            let pages = fields().filter_map(|(key, pages)| {
                Some((key.strip_prefix('N')?.parse().ok()?, pages.parse::<u64>().ok()?))
            });
            for (node, pages) in pages {
                *bytes.entry(node).or_default() += pages * page_kb.unwrap_or(4) * 1024;
            }
        }
        bytes
    }

    /// For each address and length, as much as is mapped.
    pub fn read_all(&self, ranges: Vec<(u64, usize)>) -> Result<Vec<Vec<u8>>> {
        self.with_memory(move |memory| {
            let read = |(address, length)| {
                let mut bytes = vec![0; length];
                let read = memory.read_at(&mut bytes, address).unwrap_or(0);
                bytes.truncate(read);
                bytes
            };
            ranges.into_iter().map(read).collect()
        })
    }

    pub fn read(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        self.read_all(vec![(address, length)]).ok()?.pop().filter(|bytes| !bytes.is_empty())
    }

    pub fn read_word(&self, address: u64) -> Option<u64> {
        Some(u64::from_le_bytes(self.read(address, 8)?.try_into().ok()?))
    }

    fn with_memory<T: Send + 'static>(
        &self,
        read: impl FnOnce(&File) -> T + Send + 'static,
    ) -> Result<T> {
        let memory = self.memory.clone();
        self.directory.within(USUAL, "mem", move |_| Ok(read(&memory)))
    }
}

pub fn status_value<'a>(status: &'a str, name: &str) -> &'a str {
    let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    line.unwrap_or_default().trim()
}

pub fn status_numbers<'a>(status: &'a str, name: &str) -> impl Iterator<Item = u64> + use<'a> {
    status_value(status, name).split_whitespace().map_while(|number| number.parse().ok())
}
