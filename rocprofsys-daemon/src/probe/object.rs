//! Loading the BPF object, and its programs as they are needed.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use aya::maps::Map;
use aya::programs::{BtfTracePoint, Program, ProgramError};
use aya::{Btf, Ebpf, EbpfLoader};
use aya_obj::btf::BtfKind;
use parking_lot::Mutex;
use zerocopy::{FromBytes, IntoBytes};

use super::layout::{self, BTF_PATH};

pub static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/probes.o"));
/// The maps that the dispatcher and every session have in common.
const SHARED_MAPS: [&str; 4] = ["MEMBERS", "ON_SWITCH", "ON_WAKING", "PENDING"];

/// Of the rings in bytes, and of the tables in entries.
pub struct Sizes {
    pub events: u32,
    pub notices: u32,
    pub stacks: u32,
    pub threads: u32,
    pub sites: u32,
    pub in_flight: u32,
    pub lock_totals: u32,
}

impl Sizes {
    pub const SMALLEST: Self = Self {
        events: 4096,
        notices: 4096,
        stacks: 4096,
        threads: 1,
        sites: 1,
        in_flight: 1,
        lock_totals: 1,
    };
}

/// Lets aya read and write a record from `rocprofsys_common`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Plain<T>(pub T);

// SAFETY: `FromBytes` and `IntoBytes` promise that any bytes are valid and that none is padding.
unsafe impl<T: FromBytes + IntoBytes + Copy + 'static> aya::Pod for Plain<T> {}

/// What depends only on the running kernel. Parsing its BTF is most of a first session's start-up.
pub struct Kernel {
    pub btf: Btf,
    loader: Mutex<EbpfLoader<'static>>,
}

impl Kernel {
    pub fn get() -> Result<&'static Self> {
        static KERNEL: OnceLock<Result<Kernel, String>> = OnceLock::new();
        let read = || {
            let needed = "Linux 5.15 or later, built with CONFIG_DEBUG_INFO_BTF, is needed";
            Self::read().map_err(|error| format!("cannot use {BTF_PATH}: {error:#}. {needed}"))
        };
        KERNEL.get_or_init(read).as_ref().map_err(|error| anyhow!("{error}"))
    }

    fn read() -> Result<Self> {
        let btf = std::thread::spawn(Btf::from_sys_fs);
        let mut loader = EbpfLoader::new();
        // The object has no relocations, so the loader's own copy of the BTF is not needed.
        loader.btf(None);
        let layout = layout::read()?;
        let btf = btf.join().map_err(|_| anyhow!("it does not parse"))??;
        loader.override_global("LAYOUT", &*Box::leak(Box::new(Plain(layout))), true);
        // Two more parsed copies of the BTF have come and gone on this thread, and malloc would
        // keep their memory.
        // SAFETY: the call has no preconditions.
        unsafe { libc::malloc_trim(0) };
        Ok(Self { btf, loader: Mutex::new(loader) })
    }

    pub fn has_function(&self, name: &str) -> bool {
        self.btf.id_by_type_name_kind(name, BtfKind::Func).is_ok()
    }

    /// Creates a set of maps. Those shared are pinned in `pins` by the first load, and reused.
    pub fn load(&self, pins: &OwnedFd, sizes: &Sizes) -> Result<Ebpf> {
        let mut loader = self.loader.lock();
        for name in SHARED_MAPS {
            loader.map_pin_path(
                name,
                std::path::PathBuf::from(format!("/proc/self/fd/{}/{name}", pins.as_raw_fd())),
            );
        }
        loader
            .map_max_entries("EVENTS", sizes.events)
            .map_max_entries("NOTICES", sizes.notices)
            .map_max_entries("STACKS", sizes.stacks)
            .map_max_entries("THREADS", sizes.threads)
            .map_max_entries("SITES", sizes.sites)
            .map_max_entries("IN_FLIGHT", sizes.in_flight)
            .map_max_entries("LOCK_TOTALS", sizes.lock_totals);
        loader.load(OBJECT).context("cannot create the BPF maps")
    }
}

pub fn take_map<T: TryFrom<Map, Error = aya::maps::MapError>>(
    ebpf: &mut Ebpf,
    name: &str,
) -> Result<T> {
    Ok(ebpf.take_map(name).with_context(|| format!("the object has no map {name}"))?.try_into()?)
}

pub fn program<'a, T>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut T>
where
    &'a mut T: TryFrom<&'a mut Program, Error = ProgramError>,
{
    Ok(ebpf
        .program_mut(name)
        .with_context(|| format!("the object has no program {name}"))?
        .try_into()?)
}

/// A tracepoint program, verified on first use.
pub fn tracepoint<'a>(
    ebpf: &'a mut Ebpf,
    name: &str,
    tracepoint: &str,
) -> Result<&'a mut BtfTracePoint> {
    let program: &mut BtfTracePoint = program(ebpf, name)?;
    if program.fd().is_err() {
        let loaded = program.load(tracepoint, &Kernel::get()?.btf);
        loaded.with_context(|| format!("the kernel refused the {tracepoint} probe"))?;
    }
    Ok(program)
}

/// How often the kernel skipped one of the programs because another was running on its CPU.
pub fn skipped_runs(ebpf: &Ebpf) -> u64 {
    let of_program = |(_, program): (_, &Program)| {
        let descriptor = program.fd().ok()?.as_fd().as_raw_fd();
        let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{descriptor}")).ok()?;
        let count = info.lines().find_map(|line| line.strip_prefix("recursion_misses:"))?;
        count.trim().parse::<u64>().ok()
    };
    ebpf.programs().filter_map(of_program).sum()
}

#[cfg(test)]
mod tests {
    use aya_obj::generated::bpf_insn;
    use aya_obj::{Object, ProgramSection};

    use super::*;

    /// From Linux 6.13 a frame of over 48 bytes gets a per-CPU stack, which two preempted uprobe
    /// programs would share, unless the program holds a tail call.
    fn could_get_a_private_stack(code: &[bpf_insn]) -> bool {
        const CALL: u8 = 0x85;
        const TAIL_CALL: i32 = 12;
        const FRAME_POINTER: u8 = 10;
        let has_tail_call =
            code.iter().any(|i| i.code == CALL && i.src_reg() == 0 && i.imm == TAIL_CALL);
        let may_have_a_frame =
            |i: &bpf_insn| i.code == CALL || [i.src_reg(), i.dst_reg()].contains(&FRAME_POINTER);
        !has_tail_call && code.iter().any(may_have_a_frame)
    }

    #[test]
    fn no_uprobe_program_can_get_a_private_stack() {
        let object = Object::parse(OBJECT).unwrap();
        let code =
            |name: &str| &object.functions[&object.programs[name].function_key()].instructions;
        let is_uprobe = |section: &_| {
            matches!(section, ProgramSection::UProbe { .. } | ProgramSection::URetProbe { .. })
        };
        let uprobes: Vec<_> =
            object.programs.iter().filter(|(_, program)| is_uprobe(&program.section)).collect();
        assert!(uprobes.iter().any(|(name, _)| *name == "on_site"));
        for (name, _) in uprobes {
            assert!(!could_get_a_private_stack(code(name)), "{name} needs a tail call");
        }
        assert!(could_get_a_private_stack(code("list_tasks")), "the check passes anything");
    }
}
