//! From what a user asks for, such as `mutex:lock,unlock`, to a filter.

use anyhow::{Result, anyhow, ensure};
use itertools::Itertools;
use rocprofsys_common::filter::{Filter, MAX_DOMAINS, domain};

use super::{Catalog, DEFAULT_WITHOUT_FUNCTIONS};
use crate::refusal::Refusal;

#[derive(Clone, Debug)]
pub struct Selection {
    pub filter: Filter,
    /// Whether these are the defaults, which the budget may trim, or what the user named.
    pub is_default: bool,
}

impl Selection {
    /// Parses `NAME[:OP,OP]` items. None selects the defaults.
    pub fn parse(catalog: &mut Catalog, items: &[String]) -> Result<Self> {
        Self::parse_items(catalog, items)
            .map_err(|error| Refusal::Invalid(error.to_string()).into())
    }

    fn parse_items(catalog: &mut Catalog, items: &[String]) -> Result<Self> {
        let mut filter = Filter::new(catalog.domains.len() as u32);
        if items.is_empty() {
            DEFAULT_WITHOUT_FUNCTIONS.iter().try_for_each(|&id| filter.add_domain(id))?;
            for function in catalog.functions.iter().filter(|function| function.default) {
                filter.add_domain(function.domain_id)?;
                if catalog.functions_of(function.domain_id).any(|other| !other.default) {
                    filter.add_operation(function.domain_id, function.opcode)?;
                }
            }
        }
        let items = items.iter().flat_map(|item| match item.split_once(':') {
            Some((name, operations)) => vec![(name, Some(operations))],
            None => item.split(',').map(|name| (name, None)).collect(),
        });
        let items: Vec<_> = items
            .map(|(name, ops)| anyhow::Ok((catalog.find_domain(name.trim())?, ops)))
            .try_collect()?;
        for &(id, operations) in &items {
            filter.add_domain(id)?;
            for operation in operations.iter().flat_map(|operations| operations.split(',')) {
                let opcode = catalog.find_operation(id, operation.trim())?;
                if !items.contains(&(id, None)) {
                    filter.add_operation(id, opcode)?;
                }
            }
        }
        Ok(Self { filter, is_default: items.is_empty() })
    }

    /// Adds what a session needs beside its named domains. A lock's waits come from the scheduler.
    pub fn complete(mut self, causal: bool, progress: &[u32]) -> Result<Self> {
        let filter = &mut self.filter;
        if causal {
            filter.add_domain(domain::SCHED)?;
            filter.add_domain(domain::SAMPLE)?;
        }
        if (domain::MUTEX..=domain::COND).chain([domain::SCHED]).any(|id| filter.has_domain(id)) {
            filter.add_domain(domain::WAIT)?;
        }
        for &opcode in progress {
            if !filter.passes(domain::MARKER, opcode) {
                filter.add_domain(domain::MARKER)?;
                filter.add_operation(domain::MARKER, opcode)?;
            }
        }
        Ok(self)
    }

    pub fn needs_uprobes(&self) -> bool {
        let from_the_kernel = domain::WAIT..=domain::SAMPLE;
        (1..=MAX_DOMAINS).any(|id| self.filter.has_domain(id) && !from_the_kernel.contains(&id))
    }

    pub fn names(&self, catalog: &Catalog) -> Vec<String> {
        let selected = (1..=catalog.domains.len() as u32).filter(|&id| self.filter.has_domain(id));
        selected.map(|id| catalog.domain_name(id).into()).collect()
    }
}

impl Catalog {
    fn find_domain(&self, name: &str) -> Result<u32> {
        if let Ok(id) = name.parse() {
            return Ok(id);
        }
        self.domain_id(name).ok_or_else(|| {
            let hint = suggestion(name, self.domains.iter().map(|domain| domain.name.as_str()));
            anyhow!("kind not found: no domain is named {name:?}.{hint}")
        })
    }

    /// An operation is an opcode, a function's name, or the end of just one name in the domain.
    fn find_operation(&mut self, id: u32, name: &str) -> Result<u32> {
        if let Ok(opcode) = name.parse() {
            return Ok(opcode);
        }
        let suffix = format!("_{}", name.to_lowercase());
        let exact = self.functions_of(id).find(|function| function.name.eq_ignore_ascii_case(name));
        let ending = self.functions_of(id).filter(|function| function.name.ends_with(&suffix));
        if let Some(function) = exact.or(ending.exactly_one().ok()) {
            return Ok(function.opcode);
        }
        let by_pattern_only =
            id > domain::SAMPLE && self.domains[id as usize - 1].symbols.is_match(name);
        ensure!(
            by_pattern_only,
            "operation not found: domain {} has no {name:?}.{}",
            self.domain_name(id),
            suggestion(name, self.functions_of(id).map(|function| function.name.as_str()))
        );
        let index = self.intern(id, name)?;
        Ok(self.functions[index].opcode)
    }
}

fn suggestion<'a>(typed: &str, known: impl Iterator<Item = &'a str>) -> String {
    let likeness = |name: &str| {
        let last_word = name.rsplit('_').next().unwrap_or(name);
        strsim::jaro_winkler(typed, name).max(strsim::jaro_winkler(typed, last_word) - 0.05)
    };
    let close = known.map(|name| (likeness(name), name)).filter(|(likeness, _)| *likeness > 0.7);
    let best = close.min_by(|a, b| b.0.total_cmp(&a.0));
    let guess = best.map(|(_, name)| format!(" Did you mean {name}?")).unwrap_or_default();
    format!("{guess} `rocprofsysctl domains` lists them.")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(items: &[&str]) -> Result<Filter> {
        let items = items.iter().map(ToString::to_string).collect_vec();
        Ok(Selection::parse(&mut Catalog::new(&[])?, &items)?.complete(false, &[])?.filter)
    }

    #[test]
    fn an_operation_may_be_a_name_an_ending_or_an_opcode() {
        let by_name = parse(&["mutex:pthread_mutex_unlock"]).unwrap();
        assert!(by_name.passes(domain::MUTEX, 1) && !by_name.passes(domain::MUTEX, 0));
        assert!(by_name.has_domain(domain::WAIT) && !by_name.has_domain(domain::THREAD));
        assert_eq!(parse(&["Mutex: Unlock"]).unwrap(), by_name);
        assert_eq!(parse(&["2:1"]).unwrap(), by_name);
    }

    #[test]
    fn naming_a_whole_domain_outweighs_naming_its_operations() {
        assert_eq!(
            parse(&["mutex:lock", "numa,mutex"]).unwrap(),
            parse(&["numa", "mutex"]).unwrap()
        );
    }

    #[test]
    fn mistakes_get_their_error_and_a_suggestion() {
        for (item, expected) in [
            ("mutx", "Did you mean mutex?"),
            ("mutex:trylok", "Did you mean pthread_mutex_trylock?"),
            ("0", "kind not found"),
            ("99:512", "kind not found"),
            ("mutex:512", "operation not found"),
            ("mutex:", "operation not found"),
        ] {
            let error = parse(&[item]).unwrap_err().to_string();
            assert!(error.contains(expected), "{item}: {error}");
        }
    }
}
