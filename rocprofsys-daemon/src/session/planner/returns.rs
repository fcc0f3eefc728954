//! Finding where a function returns, which may be in another function or file.

use std::sync::Arc;

use rocprofsys_proto::Function;

use super::Planner;
use crate::probe::uretprobes;
use crate::target::elf::{Exits, Plan};
use crate::target::names::InFile;
use crate::target::{Binary, Library};

/// It tail-calls `syscall`, whose returns are far too busy to probe.
const NEEDS_URETPROBE: &str = "migrate_pages";

/// What is known about one function's returns.
#[derive(Clone)]
pub enum Returns {
    NotWanted,
    At {
        file: Arc<Binary>,
        addresses: Vec<u64>,
        all: bool,
    },
    ByUretprobe,
    /// Its table slot is still empty.
    NotYet,
    Unknown(String),
}

impl Returns {
    fn in_file(file: &Arc<Binary>, exits: Exits) -> Self {
        match exits {
            Exits::Returns(addresses) => Self::At { file: file.clone(), addresses, all: true },
            Exits::Partial(addresses) => Self::At { file: file.clone(), addresses, all: false },
            Exits::Unknown(reason) => Self::Unknown(reason),
            Exits::Forwarded { .. } => Self::Unknown("it is forwarded twice".into()),
        }
    }
}

impl Planner {
    /// `follow` reads a table slot in the target.
    pub(super) fn returns(
        &mut self,
        library: &Library,
        function: &Function,
        plan: &Plan,
        binary: &Arc<Binary>,
        follow: impl FnOnce(u64, u64) -> InFile,
    ) -> Returns {
        match plan.exits {
            _ if function.result.is_empty() => Returns::NotWanted,
            Exits::Forwarded { table, slot } => {
                let key = (binary.id, plan.address);
                let named = plan.implementation.map(|address| (binary.clone(), address));
                if !self.forwarded.contains_key(&key)
                    && let Some((target, address)) = follow(table, slot).or(named)
                {
                    target.table_names.lock().entry(address).or_insert(function.name.clone());
                    let exits = library.exits(&target, address);
                    self.forwarded.insert(key, Returns::in_file(&target, exits));
                }
                self.forwarded.get(&key).cloned().unwrap_or(Returns::NotYet)
            }
            Exits::Unknown(_) if function.name == NEEDS_URETPROBE => self.by_uretprobe(),
            _ => Returns::in_file(binary, plan.exits.clone()),
        }
    }

    fn by_uretprobe(&self) -> Returns {
        let danger = if !self.uretprobes_allowed {
            "under the target's seccomp filter"
        } else if !uretprobes::are_safe() {
            "on this kernel, should the target install a seccomp filter"
        } else {
            return Returns::ByUretprobe;
        };
        Returns::Unknown(format!("its result needs a uretprobe, which is unsafe {danger}"))
    }
}
