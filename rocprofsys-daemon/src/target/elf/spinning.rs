//! Spin loops and spin locks. The kernel sees neither, so only the code can show them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic};
use object::{Object, ObjectSymbol, RelocationTarget};

use super::Elf;
use super::flow::Flow;

/// Stands above a frame that is in a spin loop.
pub const SPIN_FRAME: &str = "[spin]";
/// Stands above a frame that has taken a pthread spin lock and not yet released it.
pub const HOLDING_FRAME: &str = "[holding a spin lock]";
const STUB_BYTES: u64 = 16;

pub struct Spinning {
    /// For each of the two functions: its own address, or the slots that its callers go through.
    lock: Vec<u64>,
    unlock: Vec<u64>,
    /// By function, the instructions between the two.
    held: RefCell<HashMap<u64, Vec<Range<u64>>>>,
}

impl Spinning {
    pub fn new(elf: &Elf) -> Self {
        let [lock, unlock] =
            ["pthread_spin_lock", "pthread_spin_unlock"].map(|name| ways_to(elf, name));
        Self { lock, unlock, held: RefCell::default() }
    }

    /// The frame that should stand above the code at this address, if any.
    pub fn frame_at(&self, elf: &Elf, address: u64) -> Option<&'static str> {
        let function = elf.extent(address)?;
        if is_by_a_pause(elf, &function, address) {
            return Some(SPIN_FRAME);
        }
        let mut held = self.held.borrow_mut();
        let held = held.entry(function.start).or_insert_with(|| self.held_in(elf, function));
        held.iter().any(|instruction| instruction.contains(&address)).then_some(HOLDING_FRAME)
    }

    fn held_in(&self, elf: &Elf, function: Range<u64>) -> Vec<Range<u64>> {
        let may_lock = !self.lock.is_empty() && !self.unlock.is_empty();
        let Some(Ok(flow)) = may_lock.then(|| Flow::decode(elf, function)) else {
            return Vec::new();
        };
        let branches_to = |ways| {
            let goes_there = move |branch: &&Instruction| leads_to(elf, branch, ways);
            flow.instructions.values().filter(goes_there)
        };
        let locks = branches_to(&self.lock).filter(|branch| branch.mnemonic() == Mnemonic::Call);
        let unlocks = branches_to(&self.unlock).map(Instruction::ip);
        let held = flow.reach(locks.map(Instruction::next_ip), unlocks);
        held.into_iter().map(|instruction| instruction.ip()..instruction.next_ip()).collect()
    }
}

/// A spin loop is a few instructions around a `pause`, where its samples mostly fall.
fn is_by_a_pause(elf: &Elf, function: &Range<u64>, address: u64) -> bool {
    const PAUSE: [u8; 2] = [0xf3, 0x90];
    let start = address.saturating_sub(10).max(function.start);
    let end = address.saturating_add(4).min(function.end);
    let near = elf.bytes(start, end.saturating_sub(start));
    near.is_some_and(|bytes| bytes.windows(2).any(|pair| pair == PAUSE))
}

fn ways_to(elf: &Elf, name: &str) -> Vec<u64> {
    let imported = elf.file.dynamic_symbols().find(|s| s.is_undefined() && s.name() == Ok(name));
    let Some(imported) = imported else {
        return Vec::from_iter(elf.file.symbol_by_name(name).map(|linked_in| linked_in.address()));
    };
    let relocations = elf.file.dynamic_relocations().into_iter().flatten();
    relocations
        .filter(|(_, relocation)| relocation.target() == RelocationTarget::Symbol(imported.index()))
        .map(|(slot, _)| slot)
        .collect()
}

/// Whether a call or jump goes to one of `ways`: straight, through a slot, or by a linkage stub.
fn leads_to(elf: &Elf, branch: &Instruction, ways: &[u64]) -> bool {
    let uses_slot = |branch: &Instruction| {
        branch.is_ip_rel_memory_operand() && ways.contains(&branch.ip_rel_memory_address())
    };
    let target = branch.near_branch_target();
    let stub = || {
        let code =
            Decoder::with_ip(64, elf.bytes(target, STUB_BYTES)?, target, DecoderOptions::NONE);
        code.into_iter().find(|first| first.mnemonic() != Mnemonic::Endbr64)
    };
    matches!(branch.mnemonic(), Mnemonic::Call | Mnemonic::Jmp)
        && (ways.contains(&target) || uses_slot(branch) || stub().as_ref().is_some_and(uses_slot))
}
