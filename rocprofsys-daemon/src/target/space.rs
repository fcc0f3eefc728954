//! The code that a process has mapped at one moment.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use rustix::io::Errno;

use super::elf::{Exits, Mapped};
use super::files::{self, Identity, Located};
use super::library::unique_id;
use super::names::InFile;
use super::{Binary, Library, Process, Silent};
use crate::catalog::is_hsa_wait;

#[derive(Clone)]
pub struct Module {
    pub binary: Arc<Binary>,
    pub mapped: Mapped,
    /// The kernel sets no probe in a shared or writable mapping, and says nothing.
    pub probeable: bool,
    /// Device and inode as the maps file gives them, to know the module again cheaply.
    source: ((i32, i32), u64),
}

#[derive(Default)]
pub struct Space {
    pub id: u64,
    /// In address order.
    pub modules: Vec<Module>,
    /// Files that could not be read, each with the reason.
    pub unreadable: Vec<(String, String)>,
}

impl Space {
    /// Reads the process's mappings, and opens the files that `earlier` does not have.
    pub fn read(process: &Process, library: &Library, earlier: &Self) -> Result<Self> {
        let mut space = Self { id: unique_id(), ..Self::default() };
        for map in process.maps()?.iter().filter(|map| map.perms.contains(MMPermissions::EXECUTE)) {
            let name = match &map.pathname {
                MMapPath::Path(path) => path.file_name().unwrap_or_default().to_string_lossy(),
                MMapPath::Vdso => "[vdso]".into(),
                _ => continue,
            };
            let name = name.trim_end_matches(" (deleted)");
            if space.modules.last().is_some_and(|module| module.holds(map)) {
                continue;
            }
            let known =
                earlier.module_at(map.address.0).filter(|module| module.holds(map)).cloned();
            let failed = earlier.unreadable.iter().find(|(unreadable, _)| unreadable == name);
            match (known, failed) {
                (Some(module), _) => space.modules.push(module),
                (None, Some(failed)) => space.unreadable.push(failed.clone()),
                (None, None) => match Module::open(process, library, map, name) {
                    Ok(module) => space.modules.push(module),
                    // The mapping changed or the thread exited meanwhile; the next read will tell.
                    Err(error)
                        if matches!(error.downcast_ref(), Some(&(Errno::NOENT | Errno::SRCH))) => {}
                    Err(error) if error.is::<Silent>() => return Err(error),
                    Err(error) => space.unreadable.push((name.into(), format!("{error:#}"))),
                },
            }
        }
        ensure!(process.is_traceable(), "the process has exited or can no longer be traced");
        space.name_hsa_waits(process, library);
        Ok(space)
    }

    /// The module whose code or data holds an address.
    pub fn module_at(&self, address: u64) -> Option<&Module> {
        let following =
            self.modules.partition_point(|module| module.mapped.addresses.start <= address);
        self.modules[..following].last().filter(|module| module.mapped.addresses.contains(&address))
    }

    /// The file that holds an address, and the address in that file's own terms.
    pub fn locate(&self, address: u64) -> InFile {
        self.module_at(address)
            .map(|module| (module.binary.clone(), address.wrapping_sub(module.mapped.bias)))
    }

    pub fn has(&self, property: impl Fn(&super::elf::Summary) -> bool) -> bool {
        self.modules.iter().any(|module| property(&module.binary.summary))
    }

    /// The function that a forwarder of `module` now jumps to, once its table has been filled.
    pub fn follow(&self, process: &Process, module: &Module, table: u64, slot: u64) -> InFile {
        let table = process.read_word(table.wrapping_add(module.mapped.bias))?;
        self.locate(process.read_word(table.checked_add(slot)?)?)
    }

    /// An HSA wait runs in an unexported function, which its export has jumped to. Names those,
    /// so that a stack shows the wait.
    fn name_hsa_waits(&self, process: &Process, library: &Library) {
        for module in &self.modules {
            let waits = module.binary.summary.exports.iter().filter(|name| is_hsa_wait(name));
            let waits: Vec<_> = waits.map(|name| (name.clone(), 6)).collect();
            for ((name, _), plan) in
                waits.iter().zip(library.plans(&module.binary, &waits).unwrap_or_default())
            {
                if let Some(Exits::Forwarded { table, slot }) = plan.map(|plan| plan.exits)
                    && let Some((binary, address)) = self.follow(process, module, table, slot)
                {
                    binary.table_names.lock().insert(address, name.clone());
                }
            }
        }
    }
}

impl Module {
    fn open(process: &Process, library: &Library, map: &MemoryMap, name: &str) -> Result<Self> {
        let binary = binary_behind(process, library, map, name)?;
        let segments = &binary.summary.segments;
        let page = |address: u64| address & !4095;
        let segment = segments.iter().rfind(|s| {
            (page(s.offsets.start)..s.offsets.end).contains(&map.offset) && s.executable
        });
        let segment = segment.context("it is not mapped as a program or library")?;
        let own_start =
            segment.addresses.start.wrapping_sub(segment.offsets.start).wrapping_add(map.offset);
        let bias = map.address.0.wrapping_sub(own_start);
        let start = segments.iter().map(|segment| page(segment.addresses.start)).min().unwrap_or(0);
        let end = segments.iter().map(|segment| segment.addresses.end).max().unwrap_or(0);
        Ok(Self {
            mapped: Mapped {
                file: binary.id,
                addresses: start.wrapping_add(bias)..end.wrapping_add(bias),
                bias,
            },
            probeable: map.pathname != MMapPath::Vdso
                && !map.perms.intersects(MMPermissions::WRITE | MMPermissions::SHARED),
            source: (map.dev, map.inode),
            binary,
        })
    }

    fn holds(&self, map: &MemoryMap) -> bool {
        self.source == (map.dev, map.inode) && self.mapped.addresses.contains(&map.address.0)
    }
}

fn binary_behind(
    process: &Process,
    library: &Library,
    map: &MemoryMap,
    name: &str,
) -> Result<Arc<Binary>> {
    if map.pathname == MMapPath::Vdso {
        let file = files::vdso()?;
        return library.get_or_add(name, Identity::of(&file)?, || Ok(file), |_| None);
    }
    let located = Located::mapped(process, map.address)?;
    library.get_or_add(
        name,
        located.identity()?,
        || located.open(process, &library.limits),
        |build_id| files::debug_file(process, build_id, &library.limits),
    )
}
