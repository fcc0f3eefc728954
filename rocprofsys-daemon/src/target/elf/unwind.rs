//! Walking copied stacks with the unwind tables, since frame pointers are usually absent.

use std::collections::HashMap;
use std::ops::Range;

use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, Module, Unwinder};
use serde::{Deserialize, Serialize};

use super::{Elf, section};

const MAX_FRAMES: usize = 128;
const MAX_CACHED_SPACES: usize = 64;

/// Where a file lies in a process.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Mapped {
    pub file: u64,
    pub addresses: Range<u64>,
    /// What was added to the file's own addresses.
    pub bias: u64,
}

/// Registers, and the memory from the stack pointer up.
#[derive(Deserialize, Serialize)]
pub struct StackBytes {
    pub ip: u64,
    pub sp: u64,
    pub bp: u64,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Unwinders {
    by_space: HashMap<u64, UnwinderX86_64<&'static [u8]>>,
    cache: CacheX86_64,
}

impl Unwinders {
    /// For each stack, an address inside each frame's current instruction, innermost first.
    pub fn unwind<'a>(
        &mut self,
        space: u64,
        files: impl Iterator<Item = (&'a Mapped, &'a Elf)>,
        stacks: &[StackBytes],
    ) -> Vec<Vec<u64>> {
        if self.by_space.len() > MAX_CACHED_SPACES {
            self.by_space.clear();
        }
        let unwinder = self.by_space.entry(space).or_insert_with(|| {
            let mut unwinder = UnwinderX86_64::new();
            files.for_each(|(mapped, elf)| unwinder.add_module(module(mapped, elf)));
            unwinder
        });
        let walk = |&StackBytes { ip, sp, bp, ref bytes }: &StackBytes| {
            let mut read = |address: u64| {
                let word =
                    bytes.get(address.wrapping_sub(sp) as usize..).and_then(<[u8]>::first_chunk);
                word.map(|word| u64::from_le_bytes(*word)).ok_or(())
            };
            let mut frames = unwinder.iter_frames(
                ip,
                UnwindRegsX86_64::new(ip, sp, bp),
                &mut self.cache,
                &mut read,
            );
            let frames = std::iter::from_fn(|| frames.next().ok().flatten());
            frames.map(|frame| frame.address_for_lookup()).take(MAX_FRAMES).collect()
        };
        stacks.iter().map(walk).collect()
    }
}

fn module(mapped: &Mapped, elf: &Elf) -> Module<&'static [u8]> {
    let [(eh_frame_svma, eh_frame), (eh_frame_hdr_svma, eh_frame_hdr), (text_svma, _)] =
        [".eh_frame", ".eh_frame_hdr", ".text"].map(|name| match section(&elf.file, name) {
            (_, []) => (None, None),
            (address, bytes) => {
                (Some(address..address.saturating_add(bytes.len() as u64)), Some(bytes))
            }
        });
    let base_svma = mapped.addresses.start.wrapping_sub(mapped.bias);
    let sections = ExplicitModuleSectionInfo {
        base_svma,
        text_svma,
        eh_frame_svma,
        eh_frame,
        eh_frame_hdr_svma,
        eh_frame_hdr,
        ..Default::default()
    };
    Module::new(String::new(), mapped.addresses.clone(), mapped.addresses.start, sections)
}
