//! A function's instructions and the paths between them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Register};

const MAX_PARTS: usize = 16;
const MAX_PART_BYTES: u64 = 256 << 10;

/// Where code comes from: a file, or a test's bytes.
pub trait Code {
    fn extent(&self, address: u64) -> Option<Range<u64>>;
    fn bytes(&self, extent: &Range<u64>) -> Option<&[u8]>;
    fn has_frame_at(&self, address: u64) -> bool;
}

impl Code for super::Elf {
    fn extent(&self, address: u64) -> Option<Range<u64>> {
        self.extent(address)
    }

    fn bytes(&self, extent: &Range<u64>) -> Option<&[u8]> {
        self.bytes(extent.start, extent.end.checked_sub(extent.start)?)
    }

    fn has_frame_at(&self, address: u64) -> bool {
        self.has_frame_at(address)
    }
}

/// A function with its cold parts and all that it reaches by direct jumps.
pub struct Flow {
    /// The function's own extent comes first.
    pub parts: Vec<Range<u64>>,
    pub instructions: BTreeMap<u64, Instruction>,
    /// Jumps that lead out of the known code.
    pub escapes: BTreeSet<u64>,
    /// Code that no direct path leads to, and so may be a jump table's target.
    orphans: Vec<u64>,
}

impl Flow {
    /// Decodes forward from the start of each part, the only way to know where instructions begin.
    pub fn decode(code: &impl Code, function: Range<u64>) -> Result<Self, String> {
        let mut flow = Self {
            parts: vec![function],
            instructions: BTreeMap::new(),
            escapes: BTreeSet::new(),
            orphans: Vec::new(),
        };
        let mut targets = BTreeSet::new();
        let mut next = 0;
        while let Some(part) = flow.parts.get(next).cloned() {
            next += 1;
            let bytes = code.bytes(&part).filter(|bytes| bytes.len() as u64 <= MAX_PART_BYTES);
            let bytes = bytes.ok_or("its code is too large or lies outside the file")?;
            for instruction in Decoder::with_ip(64, bytes, part.start, DecoderOptions::NONE) {
                if instruction.is_invalid() {
                    return Err("its code does not decode".into());
                }
                if let Some(target) = jump_target(&instruction) {
                    targets.insert(target);
                    if !flow.parts.iter().any(|part| part.contains(&target)) {
                        match code.extent(target).filter(|_| flow.parts.len() < MAX_PARTS) {
                            Some(part) => flow.parts.push(part),
                            None => drop(flow.escapes.insert(instruction.ip())),
                        }
                    }
                } else if instruction.flow_control() == FlowControl::IndirectBranch {
                    // A tail call leaves no frame behind, and compilers mark jump tables `notrack`.
                    let is_table = code.has_frame_at(instruction.ip())
                        || instruction.segment_prefix() == Register::DS;
                    if !is_table || instruction.is_ip_rel_memory_operand() {
                        flow.escapes.insert(instruction.ip());
                    }
                }
                flow.instructions.insert(instruction.ip(), instruction);
            }
        }
        let in_parts = |target: &&u64| flow.parts.iter().any(|part| part.contains(target));
        if targets.iter().filter(in_parts).any(|target| !flow.instructions.contains_key(target)) {
            return Err("it jumps into the middle of an instruction".into());
        }
        let dead_ends =
            flow.instructions.values().filter(|instruction| !falls_through(instruction));
        flow.orphans =
            dead_ends.map(Instruction::next_ip).filter(|next| !targets.contains(next)).collect();
        Ok(flow)
    }

    pub fn entry(&self) -> u64 {
        self.parts[0].start
    }

    pub fn successors(&self, instruction: &Instruction) -> impl Iterator<Item = u64> {
        let is_table = instruction.flow_control() == FlowControl::IndirectBranch
            && !self.escapes.contains(&instruction.ip());
        let ends_part = self.parts.iter().any(|part| part.end == instruction.next_ip());
        let next = (falls_through(instruction) && !ends_part).then(|| instruction.next_ip());
        let cases = self.orphans.iter().copied().take_while(move |_| is_table);
        next.into_iter().chain(jump_target(instruction)).chain(cases)
    }

    /// The instructions that can run from `starts` without passing any of `barriers`.
    pub fn reach(
        &self,
        starts: impl Iterator<Item = u64>,
        barriers: impl IntoIterator<Item = u64>,
    ) -> Vec<&Instruction> {
        let mut pending = Vec::from_iter(starts);
        let mut seen = BTreeSet::from_iter(barriers);
        let mut found = Vec::new();
        while let Some(address) = pending.pop() {
            if let Some(instruction) =
                self.instructions.get(&address).filter(|_| seen.insert(address))
            {
                found.push(instruction);
                pending.extend(self.successors(instruction));
            }
        }
        found
    }
}

fn jump_target(instruction: &Instruction) -> Option<u64> {
    let jumps = matches!(
        instruction.flow_control(),
        FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch
    );
    (jumps || instruction.mnemonic() == iced_x86::Mnemonic::Xbegin)
        .then(|| instruction.near_branch_target())
}

fn falls_through(instruction: &Instruction) -> bool {
    use FlowControl::{Exception, IndirectBranch, Return, UnconditionalBranch};
    !matches!(instruction.flow_control(), UnconditionalBranch | IndirectBranch | Return | Exception)
}
