//! One process, seen through `/proc` on behalf of a client.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use procfs::FromRead;
use procfs::process::{MemoryMap, MemoryMaps};
use rocprofsys_common::access::Client;
use rustix::fs::{Mode, OFlags};

/// The directory and the memory are held open, so a reused pid or a later `exec` of a setuid
/// program can never be read through them.
pub struct Process {
    pub pid: u32,
    /// The thread through which it is read. Once the leader has exited, its files are empty.
    pub tid: u32,
    pub client: Client,
    directory: OwnedFd,
    memory: File,
}

impl Process {
    pub fn open(pid: u32, tid: u32, client: Client) -> Result<Self> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let directory = rustix::fs::open(format!("/proc/{tid}"), flags, Mode::empty())?;
        let memory = rustix::fs::openat(&directory, "mem", flags, Mode::empty())?.into();
        let process = Self { pid, tid, client, directory, memory };
        ensure!(
            process.status_field("Tgid") == Some(pid.into()) && process.is_traceable(),
            "process {pid} is gone"
        );
        Ok(process)
    }

    /// Whether it lives and is still the client's. The probes apply the whole rule; this catches
    /// a change since they did, as the kernel hands an undumpable process's files to root.
    pub fn is_traceable(&self) -> bool {
        let status = rustix::fs::statat(&self.directory, "mem", rustix::fs::AtFlags::empty());
        status.is_ok_and(|status| self.client.may_read(status.st_uid))
    }

    pub fn locate(&self, path: &str) -> Result<OwnedFd> {
        Ok(rustix::fs::openat(
            &self.directory,
            path,
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
        )?)
    }

    fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        let file = rustix::fs::openat(
            &self.directory,
            name,
            OFlags::RDONLY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        let mut bytes = Vec::with_capacity(4096);
        File::from(file).read_to_end(&mut bytes)?;
        ensure!(self.is_traceable(), "process {} is gone", self.pid);
        Ok(bytes)
    }

    /// One of its files, or nothing if it has gone.
    pub fn text(&self, name: &str) -> String {
        String::from_utf8_lossy(&self.bytes(name).unwrap_or_default()).into()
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
        self.is_traceable() && !matches!(self.memory.read_at(&mut [0], 0), Ok(0))
    }

    pub fn maps(&self) -> Result<Vec<MemoryMap>> {
        let maps = MemoryMaps::from_read(self.text("maps").as_bytes())
            .context("cannot read its mappings")?;
        ensure!(!maps.0.is_empty(), "process {} is gone", self.pid);
        Ok(maps.0)
    }

    pub fn pid_namespace(&self) -> Option<u64> {
        rustix::fs::fstat(self.locate("ns/pid").ok()?).ok().map(|status| status.st_ino)
    }

    pub fn command(&self) -> String {
        self.text("cmdline")
            .trim_end_matches('\0')
            .chars()
            .take(512)
            .collect::<String>()
            .replace('\0', " ")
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
            pages.for_each(|(node, pages)| {
                *bytes.entry(node).or_default() += pages * page_kb.unwrap_or(4) * 1024
            });
        }
        bytes
    }

    /// As much of the range as is mapped.
    pub fn read(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let read = self.memory.read_at(&mut bytes, address).unwrap_or(0);
        bytes.truncate(read);
        bytes
    }

    pub fn read_word(&self, address: u64) -> Option<u64> {
        Some(u64::from_le_bytes(self.read(address, 8).try_into().ok()?))
    }
}

pub fn status_numbers<'a>(status: &'a str, name: &str) -> impl Iterator<Item = u64> + use<'a> {
    let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    line.unwrap_or_default().split_whitespace().map_while(|number| number.parse().ok())
}
