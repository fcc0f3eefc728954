//! What can be traced: domains, their functions, and how each function's arguments are read.

mod selection;
pub mod values;

use std::sync::LazyLock;

use anyhow::{Result, ensure};
use globset::{Glob, GlobSet, GlobSetBuilder};
use rocprofsys_common::control::MAX_FUNCTIONS;
use rocprofsys_common::filter::{MAX_DOMAINS, MAX_OPCODES, domain};
use rocprofsys_proto::{self as proto, Function, Parameter};
pub use selection::Selection;

use crate::config::CustomDomain;

/// In the order of their ids: name, description, and patterns for exports that the table lacks.
const BUILT_IN: [(&str, &str, &[&str]); domain::SAMPLE as usize] = [
    ("thread", "thread creation, joins, exits, names and affinity", &[]),
    ("mutex", "every pthread mutex call", &[]),
    ("rwlock", "every pthread read-write lock call", &[]),
    ("spin", "every pthread spin lock call", &[]),
    ("barrier", "every pthread barrier wait", &[]),
    ("cond", "every pthread condition wait and signal", &[]),
    ("numa", "libnuma allocation, binding and migration calls", &[]),
    ("hsa_core", "the HSA core API", &["hsa_*"]),
    ("hsa_amd_ext", "AMD's HSA extensions", &["hsa_amd_*", "hsa_ven_amd_*"]),
    ("hsa_image", "the HSA image extension", &["hsa_ext_image_*", "hsa_ext_sampler_*"]),
    ("hsa_finalize", "the HSA finalizer extension", &["hsa_ext_program_*"]),
    ("marker", "roctx and rocprofsys markers, and --progress functions", &[]),
    ("wait", "each sleep, what it waited for and who ended it", &[]),
    ("migrate", "pages that really moved", &[]),
    ("sched", "every spell off the CPU, for timelines and causal analysis", &[]),
    ("sample", "CPU stack samples", &[]),
];
/// Calls after which a process may have new code. Debuggers keep their own breakpoint at the
/// loader's `_dl_debug_state`, and two at one address can corrupt it, so that is left alone.
pub const LOADER_FUNCTIONS: [&str; 3] = ["dlopen", "dlmopen", "__libc_start_main"];
const DEFAULT_WITHOUT_FUNCTIONS: [u32; 2] = [domain::WAIT, domain::MIGRATE];

static FUNCTIONS: LazyLock<Vec<Function>> = LazyLock::new(|| {
    let mut functions: Vec<Function> = Vec::new();
    for section in include_str!("functions.txt").split("\n[").skip(1) {
        let (name, lines) = section.split_once("]\n").expect("a section has a name");
        let id = BUILT_IN.iter().position(|(known, ..)| *known == name).expect("a known domain");
        functions.extend(lines.lines().zip(0..).map(|(line, opcode)| Function {
            domain: name.into(),
            domain_id: id as u32 + 1,
            opcode,
            ..parse(line).unwrap_or_else(|| panic!("malformed catalogue line: {line}"))
        }));
    }
    functions
});

fn parse(line: &str) -> Option<Function> {
    let (name, rest) = line.trim_start_matches("* ").split_once('(')?;
    let (parameters, result) = rest.split_once(')')?;
    let typed = parameters.split_terminator(", ").map(|parameter| parameter.split_once(": "));
    let typed: Vec<_> = typed.collect::<Option<_>>()?;
    let parameter = |&(name, kind): &(&str, &str)| {
        let (kind, length) = kind.trim_end_matches(']').split_once('[').unwrap_or((kind, name));
        let length = typed.iter().position(|(name, _)| *name == length)? as u32;
        Some(Parameter { name: name.into(), r#type: kind.into(), length })
    };
    Some(Function {
        name: name.into(),
        parameters: typed.iter().map(parameter).collect::<Option<_>>()?,
        result: result.trim_start_matches(" -> ").into(),
        default: line.starts_with('*'),
        ..Function::default()
    })
}

pub fn is_pthread(domain_id: u32) -> bool {
    (domain::THREAD..=domain::COND).contains(&domain_id)
}

pub fn is_hsa(domain_id: u32) -> bool {
    (domain::HSA_CORE..=domain::HSA_FINALIZE).contains(&domain_id)
}

/// Whether a function blocks until an HSA signal changes.
pub fn is_hsa_wait(function: &str) -> bool {
    ["hsa_signal_wait_", "hsa_amd_signal_wait_", "hsa_signal_group_wait_"]
        .iter()
        .any(|prefix| function.starts_with(prefix))
}

pub fn globs(patterns: &[impl AsRef<str>]) -> Result<GlobSet, globset::Error> {
    let mut set = GlobSetBuilder::new();
    for pattern in patterns {
        set.add(Glob::new(pattern.as_ref())?);
    }
    set.build()
}

#[derive(Clone)]
struct Domain {
    name: String,
    description: String,
    patterns: Vec<String>,
    symbols: GlobSet,
    libraries: GlobSet,
}

/// Each session has its own copy, which grows with the exports that its patterns find. So one
/// user's symbols never show in another's.
#[derive(Clone)]
pub struct Catalog {
    domains: Vec<Domain>,
    functions: Vec<Function>,
}

impl Catalog {
    pub fn new(custom: &[CustomDomain]) -> Result<Self> {
        let built_in = BUILT_IN.map(|(name, description, patterns)| CustomDomain {
            name: name.into(),
            description: description.into(),
            libraries: vec!["*".into()],
            symbols: patterns.iter().map(ToString::to_string).collect(),
        });
        let mut catalog = Self { domains: Vec::new(), functions: FUNCTIONS.clone() };
        for CustomDomain { name, description, libraries, symbols } in built_in.iter().chain(custom)
        {
            let plain = name.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'_'));
            ensure!(plain && !name.is_empty(), "domain name {name:?} must be of a-z, 0-9 and _");
            ensure!(catalog.domain_id(name).is_none(), "domain `{name}` is defined twice");
            catalog.domains.push(Domain {
                name: name.clone(),
                description: description.clone(),
                patterns: symbols.clone(),
                symbols: globs(symbols)?,
                libraries: globs(libraries)?,
            });
        }
        let most = MAX_DOMAINS - domain::SAMPLE;
        ensure!(custom.len() as u32 <= most, "at most {most} domains can be added");
        Ok(catalog)
    }

    pub fn functions(&self) -> &[Function] {
        &self.functions
    }

    /// Names and patterns that between them match every export that could be traced.
    pub fn symbol_patterns(&self) -> Vec<String> {
        let names = self.functions.iter().filter(|function| !is_hsa(function.domain_id));
        let patterns = self.domains.iter().flat_map(|domain| &domain.patterns);
        names
            .map(|function| &function.name)
            .chain(patterns)
            .cloned()
            .chain(LOADER_FUNCTIONS.map(Into::into))
            .collect()
    }

    /// The domain of an export of `library`. The later of two domains has the narrower pattern.
    pub fn domain_of(&self, symbol: &str, library: &str) -> Option<u32> {
        if let Some(listed) = FUNCTIONS.iter().find(|function| function.name == symbol) {
            return Some(listed.domain_id);
        }
        let has =
            |domain: &Domain| domain.symbols.is_match(symbol) && domain.libraries.is_match(library);
        self.domains.iter().rposition(has).map(|index| index as u32 + 1)
    }

    /// The index of a function, which is added if the table lacks it.
    pub fn intern(&mut self, domain_id: u32, name: &str) -> Result<usize> {
        let in_domain = |function: &Function| function.domain_id == domain_id;
        if let Some(index) = self.functions.iter().position(|f| in_domain(f) && f.name == name) {
            return Ok(index);
        }
        let domain = self.domain_name(domain_id).to_owned();
        ensure!(
            self.functions.len() < MAX_FUNCTIONS,
            "a session has at most {MAX_FUNCTIONS} functions"
        );
        // All that follow the last opcode share it, and are selected together or not at all.
        let opcode =
            (self.functions.iter().filter(|f| in_domain(f)).count() as u32).min(MAX_OPCODES - 1);
        let result = if domain_id == domain::MARKER { "" } else { "int" };
        let name = name.into();
        let result = result.into();
        self.functions.push(Function {
            domain,
            domain_id,
            opcode,
            name,
            result,
            ..Function::default()
        });
        Ok(self.functions.len() - 1)
    }

    pub fn describe(&self) -> proto::Domains {
        let describe = |(domain, id): (&Domain, u32)| {
            let operations: Vec<_> = self
                .functions_of(id)
                .map(|f| proto::Operation {
                    opcode: f.opcode,
                    name: f.name.clone(),
                    default: f.default,
                })
                .collect();
            proto::Domain {
                id,
                name: domain.name.clone(),
                description: domain.description.clone(),
                default: DEFAULT_WITHOUT_FUNCTIONS.contains(&id)
                    || operations.iter().any(|op| op.default),
                operations,
                patterns: domain.patterns.clone(),
            }
        };
        proto::Domains { domains: self.domains.iter().zip(1..).map(describe).collect() }
    }

    fn functions_of(&self, domain_id: u32) -> impl Iterator<Item = &Function> {
        self.functions.iter().filter(move |function| function.domain_id == domain_id)
    }

    fn domain_id(&self, name: &str) -> Option<u32> {
        let index = self.domains.iter().position(|domain| domain.name.eq_ignore_ascii_case(name));
        index.map(|index| index as u32 + 1)
    }

    pub fn domain_name(&self, id: u32) -> &str {
        &self.domains[id as usize - 1].name
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;
    use rocprofsys_common::event::MAX_ARGUMENTS;

    use super::*;

    #[test]
    fn every_line_of_the_table_fits_a_probe() {
        assert!(FUNCTIONS.iter().map(|function| &function.name).all_unique());
        for function in FUNCTIONS.iter() {
            assert!(function.parameters.len() <= MAX_ARGUMENTS, "{}", function.name);
            assert!(values::inputs(function).count() <= 2, "{}", function.name);
            for kind in function.parameters.iter().map(|parameter| &parameter.r#type) {
                assert!(values::TYPES.contains(&kind.as_str()), "{}: {kind}", function.name);
            }
        }
    }

    #[test]
    fn an_export_that_the_table_lacks_goes_to_the_narrowest_domain() {
        let catalog = Catalog::new(&[]).unwrap();
        assert_eq!(catalog.domain_of("hsa_amd_new_call", "x.so"), Some(domain::HSA_AMD_EXT));
        assert_eq!(catalog.domain_of("hsa_new_call", "x.so"), Some(domain::HSA_CORE));
        assert_eq!(catalog.domain_of("malloc", "x.so"), None);
    }
}
