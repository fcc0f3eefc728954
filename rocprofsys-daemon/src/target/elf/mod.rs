//! Reading a target's ELF files. They are untrusted, so this runs only in a
//! [helper](super::helper).

mod flow;
mod sites;
mod spinning;
mod symbols;
mod unwind;

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, EndianSlice, LittleEndian, UnwindSection,
};
use object::read::elf::{ElfFile64, ElfSymbol64};
use object::{Endianness, Object, ObjectSection, ObjectSegment, ObjectSymbol, SymbolKind};
use serde::{Deserialize, Serialize};
pub use sites::{EntrySite, Exits, Plan};
pub use spinning::{HOLDING_FRAME, SPIN_FRAME};
pub use symbols::{SourceFrame, Symbols};
pub use unwind::{Mapped, StackBytes, Unwinders};

type Slice = EndianSlice<'static, LittleEndian>;
type Symbol<'file> = ElfSymbol64<'static, 'file, Endianness>;

/// What the daemon keeps about every mapped file.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Summary {
    pub segments: Vec<Segment>,
    pub build_id: Vec<u8>,
    /// Functions that match the catalogue's patterns.
    pub exports: Vec<String>,
    /// A C library or static program, as opposed to a forwarder or an interposer, whose calls
    /// would be counted a second time in the real one.
    pub implements_pthreads: bool,
    pub is_glibc: bool,
    pub is_python: bool,
    /// Where glibc's thread descriptor keeps the start routine.
    pub start_routine_offset: Option<u64>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Segment {
    pub addresses: Range<u64>,
    pub offsets: Range<u64>,
    pub executable: bool,
}

pub struct Elf {
    file: ElfFile64<'static, Endianness>,
    eh_frame: EhFrame<Slice>,
    eh_frame_hdr: Option<gimli::ParsedEhFrameHdr<Slice>>,
    bases: BaseAddresses,
}

impl Elf {
    pub fn parse(data: &'static [u8]) -> Result<Self> {
        let file = ElfFile64::parse(data).context("it is not a 64-bit ELF file")?;
        ensure!(file.architecture() == object::Architecture::X86_64, "it is not x86-64 code");
        let [frames, header, text] =
            [".eh_frame", ".eh_frame_hdr", ".text"].map(|name| section(&file, name));
        let bases = BaseAddresses::default()
            .set_eh_frame(frames.0)
            .set_eh_frame_hdr(header.0)
            .set_text(text.0);
        let eh_frame_hdr = EhFrameHdr::new(header.1, LittleEndian).parse(&bases, 8).ok();
        Ok(Self { file, eh_frame: EhFrame::new(frames.1, LittleEndian), eh_frame_hdr, bases })
    }

    pub fn summary(&self, patterns: &globset::GlobSet) -> Summary {
        let names = self.functions(self.is_program()).map(|(name, _)| name);
        let mut exports: Vec<String> =
            names.filter(|name| patterns.is_match(name)).map(Into::into).collect();
        exports.sort_unstable();
        exports.dedup();
        let has_threads = exports.iter().any(|name| name.starts_with("pthread_"));
        let thread_symbol = |name| has_threads.then(|| self.symbol(name)).flatten();
        let descriptor = thread_symbol("_thread_db_pthread_start_routine");
        let descriptor = descriptor.and_then(|symbol| self.bytes(symbol.address(), 12));
        let is_static = self.file.dynamic_symbols().all(|symbol| !symbol.is_undefined());
        Summary {
            segments: self.segments().collect(),
            build_id: self.file.build_id().ok().flatten().unwrap_or_default().into(),
            implements_pthreads: is_static || thread_symbol("pthread_getconcurrency").is_some(),
            is_glibc: ["gnu_get_libc_version", "_nl_global_locale"]
                .into_iter()
                .any(|n| thread_symbol(n).is_some()),
            is_python: self
                .file
                .dynamic_symbols()
                .any(|s| s.is_definition() && s.name() == Ok("_PyRuntime")),
            start_routine_offset: descriptor
                .and_then(|words| Some(u32::from_le_bytes(*words.last_chunk()?).into())),
            exports,
        }
    }

    /// A program may have the traced libraries linked in, under names that it does not export.
    fn is_program(&self) -> bool {
        self.file.entry() != 0
            && (self.file.section_by_name(".interp").is_some()
                || self.file.symbol_by_name("_start").is_some())
    }

    /// Defined functions. Of a versioned name, only the default version: older ones call it.
    fn functions(&self, unexported: bool) -> impl Iterator<Item = (&'static str, Symbol<'_>)> {
        let endian = self.file.endian();
        let versions =
            self.file.elf_section_table().versions(endian, self.file.data()).ok().flatten();
        let is_default = move |symbol: &Symbol| {
            versions
                .as_ref()
                .is_none_or(|table| !table.version_index(endian, symbol.index()).is_hidden())
        };
        let exported = self.file.dynamic_symbols().filter(is_default);
        let symbols = exported.chain(self.file.symbols().take_while(move |_| unexported));
        symbols
            .filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.is_definition())
            .filter_map(|symbol| Some((symbol.name().ok()?, symbol)))
    }

    fn symbol(&self, name: &str) -> Option<Symbol<'_>> {
        let mut symbols = self.file.dynamic_symbols().chain(self.file.symbols());
        symbols.find(|symbol| symbol.is_definition() && symbol.name() == Ok(name))
    }

    fn segments(&self) -> impl Iterator<Item = Segment> {
        self.file.segments().map(|segment| {
            let address = segment.address();
            let (offset, size) = segment.file_range();
            Segment {
                addresses: address..address.saturating_add(segment.size()),
                offsets: offset..offset.saturating_add(size),
                executable: segment.permissions().executable(),
            }
        })
    }

    fn bytes(&self, address: u64, size: u64) -> Option<&'static [u8]> {
        self.file.segments().find_map(|segment| segment.data_range(address, size).ok()?)
    }

    fn frame_entry(&self, address: u64) -> Option<gimli::FrameDescriptionEntry<Slice>> {
        let Self { eh_frame, bases, .. } = self;
        match self.eh_frame_hdr.as_ref().and_then(|header| header.table()) {
            Some(table) => {
                table.fde_for_address(eh_frame, bases, address, EhFrame::cie_from_offset)
            }
            None => eh_frame.fde_for_address(bases, address, EhFrame::cie_from_offset),
        }
        .ok()
    }

    /// The function around an address, which the unwind tables know even in a stripped file.
    fn extent(&self, address: u64) -> Option<Range<u64>> {
        self.frame_entry(address).map(|entry| entry.initial_address()..entry.end_address())
    }

    /// Whether the function has something on the stack at this instruction.
    fn has_frame_at(&self, address: u64) -> bool {
        let mut context = gimli::UnwindContext::new();
        let Some(entry) = self.frame_entry(address) else { return false };
        let row = entry.unwind_info_for_address(&self.eh_frame, &self.bases, &mut context, address);
        row.is_ok_and(|row| matches!(row.cfa(), CfaRule::RegisterAndOffset { offset: 9.., .. }))
    }
}

/// A section's address and bytes, or nothing at 0.
fn section(file: &ElfFile64<'static, Endianness>, name: &str) -> (u64, &'static [u8]) {
    let found = file.section_by_name(name);
    found.map_or((0, &[]), |section| (section.address(), section.data().unwrap_or_default()))
}
