//! Keeping the kernel's uprobes equal to what the planner needs, in every process.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Weak};

use anyhow::{Context as _, Result};
use itertools::Itertools;
use rocprofsys_common::site::{self, MAX_GROUPS, SITES_PER_GROUP, Site, URETPROBE_COOKIE};

use super::planner::{Key, Need, Planner};
use crate::probe::uprobes::{Anchor, Group};
use crate::probe::{Probes, janitor, now};
use crate::target::Space;

struct Attached {
    group: Arc<Group>,
    /// Its part of the table of sites. Uretprobes have none.
    index: Option<u32>,
    sites: HashMap<Key, Site>,
    /// Ids and names.
    files: BTreeMap<u64, String>,
}

#[derive(Default)]
pub struct Attacher {
    /// By a number that is never reused.
    groups: BTreeMap<u64, Attached>,
    next_number: u64,
    pub last_detach: u64,
    /// Who last had each part of the table. A group's probes still read it until it has closed.
    tenants: HashMap<u32, Weak<Group>>,
}

/// One process's hold on the groups.
#[derive(Default)]
pub struct Anchors {
    held: HashMap<u64, Held>,
    inherited: HashSet<u64>,
}

struct Held {
    /// `None` if the kernel refused.
    anchor: Option<Anchor>,
    /// New tasks of the anchoring thread inherit it from this time.
    since: u64,
}

pub struct Lacking {
    number: u64,
    /// Those of the group's files that the process maps.
    files: Vec<String>,
}

impl Anchors {
    /// What a child that the anchoring thread forked at `time` has had from its start.
    pub fn for_child(&self, time: u64) -> Self {
        let earlier =
            self.held.iter().filter(|(_, held)| held.anchor.is_some() && held.since < time);
        Self { inherited: earlier.map(|(&number, _)| number).collect(), ..Self::default() }
    }

    pub fn held_since(&self) -> Option<u64> {
        self.held.values().map(|held| held.since).min()
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty() && self.inherited.is_empty()
    }

    pub fn has_inherited(&self) -> bool {
        !self.inherited.is_empty()
    }

    pub fn distrust_inherited(&mut self) {
        self.inherited.clear();
    }
}

impl Attacher {
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    /// Whether it should let go of the files that no process maps any more.
    pub fn needs_pruning(&self) -> bool {
        self.groups.len() > MAX_GROUPS as usize * 3 / 4
            || self.groups.values().any(|attached| attached.group.has_a_writer_waiting())
    }

    /// Switches off the groups that hold a site no longer needed, or a file that someone is waiting
    /// to write. They close once every process has been through [`release`](Self::release).
    pub fn prune(&mut self, probes: &Probes, needs: &BTreeMap<Key, Need>) -> Result<()> {
        let outdated = self.groups.extract_if(.., |_, attached| {
            attached.group.has_a_writer_waiting()
                || !attached.sites.keys().all(|key| needs.contains_key(key))
        });
        for (_, mut attached) in outdated {
            attached.write_sites(probes, |_, site| Site { roles: 0, ..site })?;
            self.last_detach = now();
            janitor::drop_later(attached);
        }
        Ok(())
    }

    /// Takes the breakpoints of groups that have gone out of a process.
    pub fn release(&self, anchors: &mut Anchors) {
        janitor::drop_later(
            anchors.held.extract_if(|number, _| !self.groups.contains_key(number)).collect_vec(),
        );
    }

    /// Defines groups for the new needs, and brings the others' sites up to date.
    pub fn reconcile(&mut self, probes: &Probes, needs: &BTreeMap<Key, Need>) -> Result<()> {
        for attached in self.groups.values_mut() {
            attached
                .write_sites(probes, |key, old| needs.get(key).map_or(old, |need| need.site))?;
        }
        // Sites at the same offset in their pages go to different groups.
        let is_new =
            |key: &&Key| !self.groups.values().any(|attached| attached.sites.contains_key(key));
        let mut taken: HashMap<(bool, u64), usize> = HashMap::new();
        let batches = needs.keys().filter(is_new).into_group_map_by(|&&(_, offset, uretprobe)| {
            let earlier =
                taken.entry((uretprobe, offset % u64::from(SITES_PER_GROUP))).or_default();
            (uretprobe, std::mem::replace(earlier, *earlier + 1))
        });
        for ((uretprobe, _), keys) in batches {
            let index = if uretprobe { None } else { Some(self.free_index()?) };
            let sites = keys.iter().map(|key| (&needs[key].binary.file, key.1));
            let group = Group::new(sites, uretprobe, index.map_or(URETPROBE_COOKIE, u64::from))?;
            self.tenants.extend(index.map(|index| (index, Arc::downgrade(&group))));
            let files = keys.iter().map(|key| (key.0, needs[key].binary.name.clone())).collect();
            let mut attached = Attached {
                group,
                index,
                files,
                sites: keys.iter().map(|&&key| (key, Site::default())).collect(),
            };
            attached.write_sites(probes, |key, _| needs[key].site)?;
            self.groups.insert(self.next_number, attached);
            self.next_number += 1;
        }
        Ok(())
    }

    fn free_index(&self) -> Result<u32> {
        let mut indices = (0..MAX_GROUPS).map(|step| (self.next_number as u32 + step) % MAX_GROUPS);
        let free = indices
            .find(|index| self.tenants.get(index).is_none_or(|group| group.strong_count() == 0));
        free.with_context(|| format!("the session already has {MAX_GROUPS} groups of probes"))
    }

    /// The groups that concern the space and that the process does not hold.
    pub fn lacking(&self, planner: &Planner, anchors: &Anchors, space: &Space) -> Vec<Lacking> {
        let mapped: HashSet<_> =
            space.modules.iter().map(|module| planner.file_id(&module.binary)).collect();
        let unheld = self.groups.iter().filter(|(number, _)| !anchors.held.contains_key(number));
        let lacking = unheld.map(|(&number, attached)| {
            let files = attached.files.iter().filter(|(id, _)| mapped.contains(id));
            Lacking { number, files: files.map(|(_, name)| name.clone()).collect() }
        });
        lacking.filter(|group| !group.files.is_empty()).collect()
    }

    /// Puts groups into a process. Gives the files whose probes it did not have until now, and the
    /// last failure, which is not tried again.
    pub fn anchor(
        &self,
        probes: &Probes,
        anchors: &mut Anchors,
        tid: u32,
        lacking: &[Lacking],
    ) -> (Vec<String>, Result<()>) {
        let mut late = BTreeSet::new();
        let mut outcome = Ok(());
        for Lacking { number, files } in lacking {
            let anchor = probes.anchor(&self.groups[number].group, tid);
            let anchor = anchor.map_err(|error| outcome = Err(error)).ok();
            anchors.held.insert(*number, Held { anchor, since: now() });
            if !anchors.inherited.contains(number) {
                late.extend(files.iter().cloned());
            }
        }
        (late.into_iter().collect(), outcome)
    }
}

impl Attached {
    fn write_sites(&mut self, probes: &Probes, wanted: impl Fn(&Key, Site) -> Site) -> Result<()> {
        let Some(index) = self.index else { return Ok(()) };
        for (key, site) in &mut self.sites {
            let wanted = wanted(key, *site);
            if wanted != *site {
                probes.set_site(site::index(index, key.1), wanted)?;
                *site = wanted;
            }
        }
        Ok(())
    }
}
