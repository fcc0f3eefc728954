//! The files that one user's targets have mapped, and what the helpers have said about them.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use anyhow::{Result, anyhow, bail};
use itertools::Itertools;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::Space;
use super::elf::{Exits, Plan, SourceFrame, StackBytes, Summary};
use super::files::Identity;
use super::helper::{Broken, Helper, Request, Role};
use crate::catalog::Catalog;
use crate::config::{Config, Limits};

/// A helper is replaced after loading this many files, which bounds its memory.
const FILES_PER_HELPER: usize = 4096;
/// Files that stay open between sessions, the C library above all.
const RECENT_FILES: usize = 32;

pub fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// One mapped file, held open: its path may be gone, reused or in another mount namespace.
pub struct Binary {
    pub id: u64,
    pub name: String,
    pub file: File,
    pub identity: Identity,
    pub summary: Summary,
    debug_file: Option<File>,
    /// Why the file is no longer asked about.
    failure: OnceLock<String>,
    plans: Mutex<HashMap<String, Option<Plan>>>,
    /// Names for functions that are only reached through a table of another file.
    pub table_names: Mutex<HashMap<u64, String>>,
}

impl Binary {
    /// Whether it has been written over since it was read.
    pub fn has_changed(&self) -> bool {
        let Identity { size, modified, .. } = self.identity;
        Identity::of(&self.file).is_ok_and(|now| (now.size, now.modified) != (size, modified))
    }

    pub fn offset_of(&self, address: u64) -> Option<u64> {
        let segment =
            self.summary.segments.iter().find(|segment| segment.addresses.contains(&address))?;
        segment.offsets.start.checked_add(address - segment.addresses.start)
    }
}

#[derive(Default)]
struct Lane {
    helper: Option<Helper>,
    loaded: HashSet<u64>,
}

pub struct Library {
    pub limits: Limits,
    patterns: Vec<String>,
    known: Mutex<HashMap<Identity, Weak<Binary>>>,
    recent: Mutex<Vec<Arc<Binary>>>,
    /// Probes must not wait behind debug data, which can take seconds to read.
    quick: Mutex<Lane>,
    slow: Mutex<Lane>,
}

impl Library {
    pub fn new(config: &Config) -> Result<Self> {
        Ok(Self {
            limits: config.limits.clone(),
            patterns: Catalog::new(&config.domains)?.symbol_patterns(),
            known: Mutex::default(),
            recent: Mutex::default(),
            quick: Mutex::default(),
            slow: Mutex::default(),
        })
    }

    /// `debug_file` is given the build id.
    pub fn get_or_add(
        &self,
        name: &str,
        identity: Identity,
        open: impl FnOnce() -> Result<File>,
        debug_file: impl FnOnce(&[u8]) -> Option<File>,
    ) -> Result<Arc<Binary>> {
        if let Some(known) = self.known.lock().get(&identity).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let mut binary = Binary {
            id: unique_id(),
            name: name.into(),
            file: open()?,
            identity,
            summary: Summary::default(),
            debug_file: None,
            failure: OnceLock::new(),
            plans: Mutex::default(),
            table_names: Mutex::default(),
        };
        let request = Request::Summary { file: binary.id, patterns: self.patterns.clone() };
        binary.summary = self.ask_about(&self.quick, &binary, &request)?;
        binary.debug_file = debug_file(&binary.summary.build_id);

        let mut known = self.known.lock();
        // Another session may have added it meanwhile. One file must have one id.
        if let Some(added) = known.get(&identity).and_then(Weak::upgrade) {
            return Ok(added);
        }
        let binary = Arc::new(binary);
        known.retain(|_, binary| binary.strong_count() > 0);
        known.insert(identity, Arc::downgrade(&binary));
        let mut recent = self.recent.lock();
        recent.insert(0, binary.clone());
        recent.truncate(RECENT_FILES);
        Ok(binary)
    }

    /// How to probe each function, given how many arguments it has. `None` if the file lacks it.
    pub fn plans(
        &self,
        binary: &Binary,
        functions: &[(String, usize)],
    ) -> Result<Vec<Option<Plan>>> {
        let mut plans = binary.plans.lock();
        let new =
            functions.iter().filter(|(name, _)| !plans.contains_key(name)).cloned().collect_vec();
        if !new.is_empty() {
            let request = Request::Plans { file: binary.id, functions: new.clone() };
            let answers: Vec<_> = self.ask_about(&self.quick, binary, &request)?;
            plans.extend(new.into_iter().map(|(name, _)| name).zip(answers));
        }
        Ok(functions.iter().map(|(name, _)| plans.get(name).cloned().flatten()).collect())
    }

    pub fn exits(&self, binary: &Binary, function: u64) -> Exits {
        let request = Request::Exits { file: binary.id, function };
        self.ask_about(&self.quick, binary, &request)
            .unwrap_or_else(|error| Exits::Unknown(error.to_string()))
    }

    pub fn frames(
        &self,
        binary: &Binary,
        addresses: Vec<u64>,
        with_lines: bool,
    ) -> Result<Vec<Vec<SourceFrame>>> {
        self.ask_about(
            &self.slow,
            binary,
            &Request::Frames { file: binary.id, addresses, with_lines },
        )
    }

    pub fn symbols(
        &self,
        binary: &Binary,
        addresses: Vec<u64>,
    ) -> Result<Vec<Option<(String, u64)>>> {
        self.ask_about(&self.slow, binary, &Request::Symbols { file: binary.id, addresses })
    }

    pub fn unwind(&self, space: &Space, stacks: Vec<StackBytes>) -> Result<Vec<Vec<u64>>> {
        let mut lane = self.quick.lock();
        self.retire_if_full(&mut lane);
        for module in &space.modules {
            // A file that cannot be loaded ends the stacks that pass through it, and no others.
            let _ = self.load(&mut lane, &module.binary);
        }
        let files = space.modules.iter().map(|module| module.mapped.clone()).collect();
        self.ask(&mut lane, &Request::Unwind { space: space.id, files, stacks }, None)
    }

    fn ask_about<T: DeserializeOwned>(
        &self,
        lane: &Mutex<Lane>,
        binary: &Binary,
        request: &Request,
    ) -> Result<T> {
        let mut lane = lane.lock();
        self.retire_if_full(&mut lane);
        self.load(&mut lane, binary)?;
        self.ask(&mut lane, request, Some(binary))
    }

    fn retire_if_full(&self, lane: &mut Lane) {
        if lane.loaded.len() >= FILES_PER_HELPER {
            *lane = Lane::default();
        }
    }

    fn load(&self, lane: &mut Lane, binary: &Binary) -> Result<()> {
        if let Some(failure) = binary.failure.get() {
            bail!("{failure}");
        }
        if !lane.loaded.contains(&binary.id) {
            self.ask::<()>(lane, &Request::Load { file: binary.id }, Some(binary))?;
            lane.loaded.insert(binary.id);
        }
        Ok(())
    }

    fn ask<T: DeserializeOwned>(
        &self,
        lane: &mut Lane,
        request: &Request,
        about: Option<&Binary>,
    ) -> Result<T> {
        let helper = match &mut lane.helper {
            Some(helper) => helper,
            none => none.insert(Helper::spawn(Role::Files, &self.limits)?),
        };
        let loading = about.filter(|_| matches!(request, Request::Load { .. }));
        let files =
            loading.iter().flat_map(|binary| [Some(&binary.file), binary.debug_file.as_ref()]);
        helper.ask(request, &files.flatten().map(File::as_fd).collect_vec()).map_err(|error| {
            if error.is::<Broken>() {
                *lane = Lane::default();
                about.map(|binary| binary.failure.set(error.to_string()));
            }
            anyhow!(error)
        })
    }
}
