//! Which instructions a selection needs probed in the files that its processes map.

mod returns;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use itertools::Itertools;
use returns::Returns;
use rocprofsys_common::filter::{Filter, domain};
use rocprofsys_common::site::{Site, role};
use rocprofsys_proto::{Coverage, Function};

use super::Context;
use crate::catalog::{LOADER_FUNCTIONS, is_pthread, values};
use crate::probe::uprobes::is_same_file;
use crate::target::elf::{Exits, Plan};
use crate::target::{Binary, Module, Process, Space};

/// A file's id, an offset in it, and whether the probe there is a uretprobe.
pub type Key = (u64, u64, bool);

pub struct Need {
    pub binary: Arc<Binary>,
    pub site: Site,
}

pub struct Planner {
    pub needs: BTreeMap<Key, Need>,
    /// Functions whose entry probe is single-stepped.
    pub stepped: HashSet<u16>,
    /// Functions that the budget has given up.
    pub shed: HashSet<u16>,
    /// A uretprobe makes a system call in the target, which a seccomp filter may punish.
    pub uretprobes_allowed: bool,
    filter: Filter,
    progress: Vec<String>,
    /// Planned files, and whether each still has a table that may be filled in later.
    planned: HashMap<u64, bool>,
    /// For each file, the first one seen that is the same file to the kernel.
    same_as: HashMap<u64, Arc<Binary>>,
    /// By file and export, where each table slot led when it was first found filled.
    forwarded: HashMap<(u64, u64), Returns>,
}

impl Planner {
    pub fn new(progress: Vec<String>) -> Self {
        Self {
            needs: Default::default(),
            stepped: Default::default(),
            shed: Default::default(),
            uretprobes_allowed: true,
            filter: Filter::new(0),
            progress,
            planned: Default::default(),
            same_as: Default::default(),
            forwarded: Default::default(),
        }
    }

    /// Forgets every plan, so that the next ones follow this filter and the current limits.
    pub fn restart(&mut self, filter: Filter) {
        self.filter = filter;
        self.needs.clear();
        self.planned.clear();
        self.same_as.clear();
    }

    /// Whether a need has become unsafe since it was planned.
    pub fn is_outdated(&self) -> bool {
        let mut files = self.needs.values().map(|need| &need.binary).dedup_by(|a, b| a.id == b.id);
        !self.uretprobes_allowed && self.needs.keys().any(|key| key.2)
            || files.any(|file| file.has_changed())
    }

    pub fn file_id(&self, binary: &Binary) -> u64 {
        self.same_as.get(&binary.id).map_or(binary.id, |first| first.id)
    }

    /// Adds the sites of the space's files. True if that may have changed the needs.
    pub fn plan(&mut self, context: &Context, process: &Process, space: &Space) -> bool {
        for (name, reason) in &space.unreadable {
            context.note(format!(
                "{name} could not be read, so it has no probes or symbols: {reason}."
            ));
        }
        let mut changed = false;
        for module in &space.modules {
            if self.planned.get(&module.binary.id) != Some(&false) {
                let unfinished =
                    self.plan_file(context, process, space, module).unwrap_or_else(|error| {
                        context.note(format!("{} has no probes: {error:#}.", module.binary.name));
                        false
                    });
                self.planned.insert(module.binary.id, unfinished);
                changed = true;
            }
        }
        changed
    }

    fn plan_file(
        &mut self,
        context: &Context,
        process: &Process,
        space: &Space,
        module: &Module,
    ) -> Result<bool> {
        let binary = &module.binary;
        anyhow::ensure!(!binary.has_changed(), "it was written over while it was mapped");
        self.plan_loader(context, binary)?;
        let functions = self.selected_in(context, binary)?;
        let names =
            functions.iter().map(|(_, f)| (f.name.clone(), f.parameters.len())).collect_vec();
        let mut unfinished = false;
        let mut claimed = HashMap::new();
        for ((index, function), plan) in
            functions.iter().zip(context.library.plans(binary, &names)?)
        {
            let Some(plan) = plan else { continue };
            let (status, note) = if let Some(first) = claimed.get(&plan.address) {
                ("alias", format!("it has the address of {first}, and is counted as that"))
            } else if !module.probeable {
                (
                    "none",
                    "its code is mapped writable or shared, where the kernel sets no probe".into(),
                )
            } else if self.needs.len() >= context.config.limits.sites_per_session {
                ("none", "the session has reached limits.sites_per_session".into())
            } else {
                claimed.insert(plan.address, &function.name);
                let returns =
                    self.returns(&context.library, function, &plan, binary, |table, slot| {
                        space.follow(process, module, table, slot)
                    });
                unfinished |= matches!(returns, Returns::NotYet);
                self.add_function(*index, function, &plan, binary, returns)
            };
            let (domain, library) = (function.domain.clone(), binary.name.clone());
            let coverage = Coverage {
                domain,
                function: function.name.clone(),
                library,
                status: status.into(),
                note,
            };
            context.cover(*index, function, coverage);
        }
        Ok(unfinished)
    }

    fn selected_in(&self, context: &Context, binary: &Binary) -> Result<Vec<(u16, Function)>> {
        let mut catalog = context.catalog.lock();
        let domains = binary
            .summary
            .exports
            .iter()
            .filter_map(|name| Some((catalog.domain_of(name, &binary.name)?, name)));
        let real = domains.filter(|&(id, _)| !is_pthread(id) || binary.summary.implements_pthreads);
        let named = real.chain(self.progress.iter().map(|name| (domain::MARKER, name)));
        let named = named.filter(|&(id, _)| self.filter.has_domain(id)).collect_vec();
        let indices: Vec<_> =
            named.into_iter().map(|(id, name)| catalog.intern(id, name)).try_collect()?;
        let functions = indices
            .into_iter()
            .sorted()
            .dedup()
            .map(|index| (index as u16, catalog.functions()[index].clone()));
        Ok(functions
            .filter(|(index, f)| {
                self.filter.passes(f.domain_id, f.opcode) && !self.shed.contains(index)
            })
            .collect())
    }

    /// Gives the function's coverage and a note on it.
    fn add_function(
        &mut self,
        index: u16,
        function: &Function,
        plan: &Plan,
        binary: &Arc<Binary>,
        returns: Returns,
    ) -> (&'static str, String) {
        let entry = match &plan.entry {
            Ok(entry) => entry,
            Err(reason) => return ("none", reason.clone()),
        };
        let mut inputs = values::inputs(function);
        let mut site = Site {
            roles: role::ENTRY,
            domain: function.domain_id as u8,
            opcode: function.opcode as u16,
            function: index,
            frame_bytes: entry.frame_bytes,
            arguments: function.parameters.len() as u16,
            inputs: [(); 2].map(|()| inputs.next().unwrap_or_default()),
            output: values::output(function).unwrap_or_default(),
        };
        let (status, shortcoming) = match returns {
            Returns::NotWanted => {
                if site.arguments <= 1 && site.inputs == Site::default().inputs {
                    site.roles = role::PLAIN_ENTRY;
                }
                ("full", None)
            }
            Returns::At { file, addresses, all } => {
                for address in addresses {
                    self.need(&file, address, false, with_roles(role::EXIT));
                }
                site.roles |= role::RETURNS;
                match all {
                    true => ("full", None),
                    false => {
                        ("partial", Some("on some paths it ends in a jump to other code".into()))
                    }
                }
            }
            Returns::NotYet => {
                // This call fills the table. With luck its own exits are probed before it returns.
                if function.name == "hsa_init" {
                    site.roles |= role::LOADED | role::RETURNS;
                }
                ("entry_only", Some("its table slot is empty so far".into()))
            }
            Returns::ByUretprobe => {
                self.need(binary, plan.address, true, Site::default());
                site.roles |= role::RETURNS;
                ("full", None)
            }
            Returns::Unknown(reason) => ("entry_only", Some(reason)),
        };
        if function.name == "pthread_create" {
            site.roles |= role::SPAWNS;
        }
        if !entry.emulated {
            self.stepped.insert(index);
        }
        self.need(binary, entry.address, false, site);
        let aliases = (!plan.aliases.is_empty())
            .then(|| format!("it also counts {}, at the same address", plan.aliases.join(", ")));
        (status, shortcoming.into_iter().chain(aliases).join("; "))
    }

    fn plan_loader(&mut self, context: &Context, binary: &Arc<Binary>) -> Result<()> {
        let present = LOADER_FUNCTIONS
            .iter()
            .filter(|name| binary.summary.exports.iter().any(|export| export == *name));
        let names = present.map(|name| (name.to_string(), 0)).collect_vec();
        for ((name, _), plan) in names.iter().zip(context.library.plans(binary, &names)?) {
            match plan {
                Some(Plan { entry: Ok(entry), .. }) if name == "__libc_start_main" => {
                    self.need(binary, entry.address, false, with_roles(role::LOADED));
                }
                Some(Plan { entry: Ok(entry), exits: Exits::Returns(exits), .. }) => {
                    self.need(binary, entry.address, false, with_roles(role::LOADING));
                    for exit in exits {
                        self.need(binary, exit, false, with_roles(role::LOADED));
                    }
                }
                // The periodic look at each process finds new code too, only later.
                _ => {}
            }
        }
        Ok(())
    }

    /// One instruction can serve twice, as the entry and the exit of a function that only returns.
    fn need(&mut self, binary: &Arc<Binary>, address: u64, uretprobe: bool, site: Site) {
        let Some(offset) = binary.offset_of(address) else { return };
        let binary = self.first_seen_as(binary);
        let need =
            self.needs.entry((binary.id, offset, uretprobe)).or_insert(Need { binary, site });
        let roles = need.site.roles | site.roles;
        if site.roles & (role::ENTRY | role::PLAIN_ENTRY) != 0 {
            need.site = site;
        }
        need.site.roles = roles;
    }

    /// Two containers of one image see a file under two numbers. Probing both would count twice.
    fn first_seen_as(&mut self, binary: &Arc<Binary>) -> Arc<Binary> {
        if !self.same_as.contains_key(&binary.id) {
            let alike = |other: &Binary| {
                (other.identity.size, other.identity.changed)
                    == (binary.identity.size, binary.identity.changed)
            };
            let same = self
                .same_as
                .values()
                .find(|other| alike(other) && is_same_file(&other.file, &binary.file));
            self.same_as.insert(binary.id, same.unwrap_or(binary).clone());
        }
        self.same_as[&binary.id].clone()
    }
}

fn with_roles(roles: u8) -> Site {
    Site { roles, ..Site::default() }
}
