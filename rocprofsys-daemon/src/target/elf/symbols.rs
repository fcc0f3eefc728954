//! Names, files and lines for addresses.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::HashMap;
use std::ops::Range;

use gimli::{EndianSlice, LittleEndian};
use itertools::Itertools;
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};
use serde::{Deserialize, Serialize};

use super::flow::Flow;
use super::spinning::Spinning;
use super::{Elf, Slice};

/// Functions that say what a thread waits for. They often end in a jump to an unexported one.
const WAITING_PREFIXES: [&str; 4] = ["pthread_", "sem_", "GOMP_", "omp_"];

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SourceFrame {
    /// Absent in a stripped file.
    pub function: Option<String>,
    pub start: u64,
    /// `file:line`, or empty.
    pub source: String,
}

struct Entry {
    extent: Range<u64>,
    name: &'static str,
}

/// A file, its separate debug file, and tables that are built on first use.
pub struct Symbols {
    pub elf: Elf,
    debug: Option<Elf>,
    table: OnceCell<Vec<Entry>>,
    jumped_to: OnceCell<HashMap<u64, &'static str>>,
    lines: OnceCell<Option<addr2line::Context<Slice>>>,
    spinning: OnceCell<Spinning>,
}

impl Symbols {
    pub fn new(elf: Elf, debug: Option<Elf>) -> Self {
        let debug = debug.filter(|debug| debug.file.build_id().ok() == elf.file.build_id().ok());
        Self {
            elf,
            debug,
            table: OnceCell::new(),
            jumped_to: OnceCell::new(),
            lines: OnceCell::new(),
            spinning: OnceCell::new(),
        }
    }

    /// The symbol around an address, and the offset into it.
    pub fn symbol(&self, address: u64) -> Option<(String, u64)> {
        let table = self.table.get_or_init(|| self.read_table());
        let entry = table[..table.partition_point(|entry| entry.extent.start <= address)].last()?;
        entry
            .extent
            .contains(&address)
            .then(|| (readable(entry.name), address - entry.extent.start))
    }

    /// The functions at a code address, innermost first: those inlined, then the real one.
    pub fn frames(&self, address: u64, with_lines: bool) -> Vec<SourceFrame> {
        let symbol = self.symbol(address);
        let start = match &symbol {
            Some((_, offset)) => address - offset,
            None => self.elf.extent(address).map_or(address, |extent| extent.start),
        };
        let mut frames = if with_lines { self.debug_frames(address, start) } else { Vec::new() };
        let source = frames.pop().map(|frame| frame.source).unwrap_or_default();
        let function = symbol.map(|(name, _)| name).or_else(|| {
            self.jumped_to.get_or_init(|| self.read_jumps()).get(&start).map(ToString::to_string)
        });
        frames.push(SourceFrame { function, start, source });
        let spinning = self.spinning.get_or_init(|| Spinning::new(&self.elf));
        if let Some(name) = spinning.frame_at(&self.elf, address) {
            let source = frames[0].source.clone();
            frames.insert(0, SourceFrame { function: Some(name.into()), start, source });
        }
        frames
    }

    fn debug_frames(&self, address: u64, start: u64) -> Vec<SourceFrame> {
        let lines = self.lines.get_or_init(|| self.read_lines()).as_ref();
        let Some(mut found) =
            lines.and_then(|lines| lines.find_frames(address).skip_all_loads().ok())
        else {
            return Vec::new();
        };
        let frames = std::iter::from_fn(|| found.next().ok().flatten());
        let describe = |frame: addr2line::Frame<Slice>| {
            let location =
                frame.location.and_then(|location| Some((location.file?, location.line?)));
            SourceFrame {
                function: frame
                    .function
                    .and_then(|function| Some(readable(&function.raw_name().ok()?))),
                start,
                source: location.map(|(file, line)| format!("{file}:{line}")).unwrap_or_default(),
            }
        };
        frames.map(describe).collect()
    }

    fn read_lines(&self) -> Option<addr2line::Context<Slice>> {
        let file = &self.debug.as_ref().unwrap_or(&self.elf).file;
        let load = |id: gimli::SectionId| {
            // Location lists are the largest part of the debug data, and no name needs them.
            let needed =
                !id.name().starts_with(".debug_loc") && !id.name().starts_with(".debug_mac");
            let section = file.section_by_name(id.name()).filter(|_| needed);
            let bytes: &[u8] =
                match section.map(|section| section.uncompressed_data()).transpose()? {
                    Some(Cow::Borrowed(bytes)) => bytes,
                    Some(Cow::Owned(bytes)) => bytes.leak(),
                    None => &[],
                };
            Ok::<_, object::Error>(EndianSlice::new(bytes, LittleEndian))
        };
        addr2line::Context::from_dwarf(gimli::Dwarf::load(load).ok()?).ok()
    }

    /// Of several names for one address, the one that a programmer would have written.
    fn read_table(&self) -> Vec<Entry> {
        let debug = self.debug.iter().flat_map(|debug| debug.file.symbols());
        let symbols = self.elf.file.dynamic_symbols().chain(self.elf.file.symbols()).chain(debug);
        let named = symbols
            .filter(|symbol| {
                matches!(symbol.kind(), SymbolKind::Text | SymbolKind::Data)
                    && symbol.size() > 0
                    && symbol.address() > 0
            })
            .filter_map(|symbol| {
                let extent = symbol.address()..symbol.address().checked_add(symbol.size())?;
                Some(Entry { extent, name: symbol.name().ok()?.split('@').next()? })
            });
        let mut table = named.collect_vec();
        table.sort_unstable_by_key(|entry| {
            (entry.extent.start, entry.name.starts_with('_'), entry.name.len())
        });
        table.dedup_by_key(|entry| entry.extent.start);
        table
    }

    /// Names unexported functions after the waiting functions that jump to them.
    fn read_jumps(&self) -> HashMap<u64, &'static str> {
        let waiting = self
            .elf
            .functions(false)
            .filter(|(name, _)| WAITING_PREFIXES.iter().any(|p| name.starts_with(p)));
        let mut names = HashMap::new();
        for (name, symbol) in waiting.sorted_by_key(|(name, _)| name.len()) {
            let flow = self
                .elf
                .extent(symbol.address())
                .and_then(|extent| Flow::decode(&self.elf, extent).ok());
            for part in flow.iter().flat_map(|flow| &flow.parts) {
                names.entry(part.start).or_insert(name);
            }
        }
        names
    }
}

/// A demangled name, without parameters or a hash.
pub fn readable(name: &str) -> String {
    if let Ok(rust) = rustc_demangle::try_demangle(name) {
        return format!("{rust:#}");
    }
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let cpp = name
        .starts_with("_Z")
        .then(|| cpp_demangle::Symbol::new(name).ok()?.demangle_with_options(&options).ok());
    cpp.flatten().unwrap_or_else(|| name.into())
}
