//! The domain and opcode filter. A session's filter lives in a BPF map; each watcher has its own.

use crate::record;

pub const MAX_DOMAINS: u32 = 64;
pub const MAX_OPCODES: u32 = 512;

/// The built-in domains. Ids are only ever appended; 0 is no domain.
pub mod domain {
    pub const THREAD: u32 = 1;
    pub const MUTEX: u32 = 2;
    pub const RWLOCK: u32 = 3;
    pub const SPIN: u32 = 4;
    pub const BARRIER: u32 = 5;
    pub const COND: u32 = 6;
    pub const NUMA: u32 = 7;
    pub const HSA_CORE: u32 = 8;
    pub const HSA_AMD_EXT: u32 = 9;
    pub const HSA_IMAGE: u32 = 10;
    pub const HSA_FINALIZE: u32 = 11;
    pub const MARKER: u32 = 12;
    pub const WAIT: u32 = 13;
    pub const MIGRATE: u32 = 14;
    pub const SCHED: u32 = 15;
    pub const SAMPLE: u32 = 16;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FilterError {
    KindNotFound,
    OperationNotFound,
}

impl core::fmt::Display for FilterError {
    fn fmt(&self, f: &mut core::fmt::Formatter) -> core::fmt::Result {
        match self {
            Self::KindNotFound => write!(f, "kind not found: no domain has that id"),
            Self::OperationNotFound => {
                write!(f, "operation not found: opcodes are below {MAX_OPCODES}")
            }
        }
    }
}

impl core::error::Error for FilterError {}

record! {
    /// Domain `k` uses bit and index `k - 1`.
    pub struct Filter {
        known_domains: u64,
        enabled: u64,
        /// Domains with a non-empty operation set. An empty set means every operation.
        narrowed: u64,
        operations: [[u64; MAX_OPCODES as usize / 64]; MAX_DOMAINS as usize],
    }
}

impl Filter {
    /// A filter that passes nothing and accepts the domain ids `1..=known_domains`.
    pub fn new(known_domains: u32) -> Self {
        let known_domains = known_domains.min(MAX_DOMAINS).into();
        Self { known_domains, ..zerocopy::FromZeros::new_zeroed() }
    }

    pub fn add_domain(&mut self, domain: u32) -> Result<(), FilterError> {
        self.enabled |= 1 << self.index(domain)?;
        Ok(())
    }

    /// Narrows a domain to the operations added. It does not enable the domain.
    pub fn add_operation(&mut self, domain: u32, opcode: u32) -> Result<(), FilterError> {
        let index = self.index(domain)?;
        let word = self.operations[index].get_mut(opcode as usize / 64);
        *word.ok_or(FilterError::OperationNotFound)? |= 1 << (opcode % 64);
        self.narrowed |= 1 << index;
        Ok(())
    }

    #[inline(always)]
    pub fn has_domain(&self, domain: u32) -> bool {
        let index = domain.wrapping_sub(1);
        index < MAX_DOMAINS && self.enabled >> index & 1 != 0
    }

    #[inline(always)]
    pub fn passes(&self, domain: u32, opcode: u32) -> bool {
        if !self.has_domain(domain) {
            return false;
        }
        // The remainders change nothing; they show the BPF verifier the bounds.
        let index = core::hint::black_box(domain as usize - 1) % MAX_DOMAINS as usize;
        let word = core::hint::black_box(opcode as usize / 64) % (MAX_OPCODES as usize / 64);
        self.narrowed >> index & 1 == 0
            || opcode < MAX_OPCODES && self.operations[index][word] >> (opcode % 64) & 1 != 0
    }

    fn index(&self, domain: u32) -> Result<usize, FilterError> {
        let known = (1..=self.known_domains).contains(&domain.into());
        if known { Ok(domain as usize - 1) } else { Err(FilterError::KindNotFound) }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::collection::btree_set;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_kind_is_checked_before_the_operation() {
        let mut filter = Filter::new(16);
        assert_eq!(filter.add_domain(0), Err(FilterError::KindNotFound));
        assert_eq!(filter.add_domain(17), Err(FilterError::KindNotFound));
        assert_eq!(filter.add_operation(17, 512), Err(FilterError::KindNotFound));
        assert_eq!(filter.add_operation(16, 512), Err(FilterError::OperationNotFound));
        assert_eq!(filter, Filter::new(16), "a refusal changes nothing");
        assert_eq!(filter.add_operation(16, 511), Ok(()));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::with_cases(16)
        })]

        #[test]
        fn agrees_with_a_model_made_of_sets(
            domains in btree_set(1..=64u32, 0..40),
            operations in btree_set((1..=64u32, 0..512u32), 0..60),
        ) {
            let mut filter = Filter::new(64);
            domains.iter().try_for_each(|&domain| filter.add_domain(domain))?;
            operations.iter().try_for_each(|&(domain, op)| filter.add_operation(domain, op))?;
            let narrowed: BTreeSet<_> = operations.iter().map(|&(domain, _)| domain).collect();
            for (domain, op) in (0..=65).flat_map(|domain| (0..=513).map(move |op| (domain, op))) {
                let selected = !narrowed.contains(&domain) || operations.contains(&(domain, op));
                prop_assert_eq!(filter.passes(domain, op), domains.contains(&domain) && selected);
            }
        }
    }
}
