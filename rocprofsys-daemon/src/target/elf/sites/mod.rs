//! Choosing the instructions to probe.
//!
//! The kernel emulates jumps and pushes, and single-steps other instructions at many times the
//! cost. It silently ignores a probe on some, and mishandles others, so only a short list is used.

use std::collections::HashMap;

use iced_x86::{
    Code, EncodingKind, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    OpKind, Register,
};
use itertools::Itertools;
use object::ObjectSymbol;
use serde::{Deserialize, Serialize};

use super::flow::Flow;
use super::symbols::readable;
use super::{Elf, Symbol};

const ARGUMENT_REGISTERS: [Register; 6] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];
const MAX_CANDIDATES: usize = 48;
const MAX_EXITS: usize = 64;

/// How to probe one function. Addresses are the file's own.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Plan {
    pub address: u64,
    /// Other functions at the same address.
    pub aliases: Vec<String>,
    pub entry: Result<EntrySite, String>,
    pub exits: Exits,
    /// What an unstripped ROCr will put in the function's table slot. Recent releases fill the
    /// table only inside `hsa_init`.
    pub implementation: Option<u64>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct EntrySite {
    pub address: u64,
    /// How far the stack pointer has dropped by then.
    pub frame_bytes: u16,
    pub emulated: bool,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub enum Exits {
    Returns(Vec<u64>),
    /// These returns, and on some other path a jump to unknown code.
    Partial(Vec<u64>),
    /// It jumps through a slot of the table that the variable at `table` points at.
    Forwarded {
        table: u64,
        slot: u64,
    },
    Unknown(String),
}

impl Elf {
    /// Plans each named function, keeping the given number of its arguments intact. A name may be
    /// a demangled one without its parameters.
    pub fn plans(&self, wanted: &[(String, usize)]) -> Vec<Option<Plan>> {
        let functions = Functions(self.functions(true).collect());
        let by_name: HashMap<_, _> =
            functions.0.iter().rev().map(|(name, own)| (*name, own)).collect();
        let plan = |(name, arguments): &(String, usize)| {
            let symbol =
                by_name.get(name.as_str()).copied().or_else(|| functions.demangling_to(name))?;
            let address = symbol.address();
            let end = self.extent(address).map(|extent| extent.end);
            let flow =
                Flow::decode(self, address..end.unwrap_or(address.saturating_add(symbol.size())));
            let entry =
                flow.as_ref().map_err(Clone::clone).and_then(|flow| entry_site(flow, *arguments));
            let exits = flow.map_or_else(Exits::Unknown, |flow| exits(&flow));
            let implementation = match exits {
                Exits::Forwarded { .. } => functions.rocr_implementation(name),
                _ => None,
            };
            Some(Plan {
                address,
                aliases: functions.aliases(name, address),
                entry,
                exits,
                implementation,
            })
        };
        wanted.iter().map(plan).collect()
    }

    /// The exits of the function that a table slot points at. The slot is the target's word for
    /// it, so it counts only if the unwind tables start a function there.
    pub fn exits_at(&self, address: u64) -> Exits {
        match self.extent(address).filter(|extent| extent.start == address) {
            Some(extent) => {
                Flow::decode(self, extent).map_or_else(Exits::Unknown, |flow| exits(&flow))
            }
            None => Exits::Unknown("its table slot does not point at a function".into()),
        }
    }
}

struct Functions<'file>(Vec<(&'static str, Symbol<'file>)>);

impl<'file> Functions<'file> {
    fn demangling_to(&self, name: &str) -> Option<&Symbol<'file>> {
        let last_word = name.rsplit(':').next()?;
        let is_it = |mangled: &str| mangled.contains(last_word) && readable(mangled) == name;
        self.0.iter().find(|(mangled, _)| is_it(mangled)).map(|(_, symbol)| symbol)
    }

    /// The other public names at an address.
    fn aliases(&self, name: &str, address: u64) -> Vec<String> {
        let here = self.0.iter().filter(|(_, symbol)| symbol.address() == address);
        let others = here.filter(|(other, _)| !other.contains(name) && !other.starts_with('_'));
        others.map(|(other, _)| other.to_string()).sorted().dedup().collect()
    }

    fn rocr_implementation(&self, name: &str) -> Option<u64> {
        ["HSA", "AMD"].iter().find_map(|space| {
            let mangled = format!("_ZN4rocr3{space}{}{name}E", name.len());
            let is_it = |other: &str| other.starts_with(&mangled) && !other.contains('.');
            self.0.iter().find(|(other, _)| is_it(other)).map(|(_, symbol)| symbol.address())
        })
    }
}

fn entry_site(flow: &Flow, arguments: usize) -> Result<EntrySite, String> {
    let first = |is_allowed: fn(&Instruction) -> bool, emulated| {
        let candidates = flow.instructions.range(flow.parts[0].clone()).take(MAX_CANDIDATES);
        candidates.filter(|(_, instruction)| is_allowed(instruction)).find_map(
            |(&address, instruction)| {
                Some(EntrySite {
                    address,
                    frame_bytes: passed_once(flow, instruction, arguments)?,
                    emulated,
                })
            },
        )
    };
    first(is_emulated, true)
        .or_else(|| first(is_steppable, false))
        .ok_or("no instruction near its entry is safe to probe".into())
}

/// If every call passes `site` exactly once with its arguments intact, the stack's drop there.
fn passed_once(flow: &Flow, site: &Instruction, arguments: usize) -> Option<u16> {
    let before = flow.reach([flow.entry()].into_iter(), Some(site.ip()));
    let straight = before.iter().all(|instruction| instruction.flow_control() == FlowControl::Next);
    let mut factory = InstructionInfoFactory::new();
    let mut frame_bytes = 0u16;
    for instruction in &before {
        use FlowControl::{ConditionalBranch, Next, UnconditionalBranch};
        let stays =
            matches!(instruction.flow_control(), Next | ConditionalBranch | UnconditionalBranch);
        if !stays
            || flow.escapes.contains(&instruction.ip())
            || flow.successors(instruction).next().is_none()
        {
            return None;
        }
        let used = factory.info(instruction).used_registers().iter();
        let written =
            used.filter(|used| !matches!(used.access(), OpAccess::Read | OpAccess::CondRead));
        for register in written.map(|used| used.register().full_register()) {
            let lowers_stack =
                matches!(instruction.code(), Code::Sub_rm64_imm8 | Code::Sub_rm64_imm32);
            if register == Register::RSP && straight && lowers_stack {
                frame_bytes = frame_bytes.checked_add(instruction.immediate(1).try_into().ok()?)?;
            } else if register == Register::RSP
                || ARGUMENT_REGISTERS.iter().take(arguments).any(|&r| r == register)
            {
                return None;
            }
        }
    }
    let reached = site.ip() == flow.entry()
        || before.iter().any(|i| flow.successors(i).any(|next| next == site.ip()));
    let repeats =
        || flow.reach(flow.successors(site), None).iter().any(|later| later.ip() == site.ip());
    (reached && !repeats()).then_some(frame_bytes)
}

fn exits(flow: &Flow) -> Exits {
    let returns: Vec<_> =
        flow.instructions.values().filter(|i| i.flow_control() == FlowControl::Return).collect();
    let addresses = returns.iter().map(|ret| ret.ip()).collect();
    if returns.is_empty() {
        forwarding(flow).unwrap_or(Exits::Unknown("it ends in a jump to other code".into()))
    } else if returns.len() > MAX_EXITS || !returns.iter().all(|ret| is_steppable(ret)) {
        Exits::Unknown("its returns cannot be probed".into())
    } else if flow.escapes.is_empty() {
        Exits::Returns(addresses)
    } else {
        Exits::Partial(addresses)
    }
}

/// Recognises `load table; jump *slot(table)`, with or without a second load before the jump.
fn forwarding(flow: &Flow) -> Option<Exits> {
    // For each register, the displacements of the loads that led to its value.
    let mut loads: HashMap<Register, Vec<u64>> = HashMap::new();
    let mut factory = InstructionInfoFactory::new();
    for instruction in
        flow.instructions.range(flow.parts[0].clone()).map(|(_, instruction)| instruction)
    {
        let from_memory = match instruction.memory_base() {
            _ if instruction.memory_index() != Register::None => None,
            Register::RIP => Some(Vec::new()),
            base => loads.get(&base).cloned(),
        };
        let from_memory =
            from_memory.map(|chain| [chain, vec![instruction.memory_displacement64()]].concat());
        if instruction.flow_control() == FlowControl::Call {
            loads.clear();
        } else if instruction.flow_control() != FlowControl::Next {
            let target = from_memory.or_else(|| loads.remove(&instruction.op0_register()))?;
            let (Code::Jmp_rm64, &[table, slot]) = (instruction.code(), &target[..]) else {
                return None;
            };
            return Some(Exits::Forwarded { table, slot });
        }
        for used in factory
            .info(instruction)
            .used_registers()
            .iter()
            .filter(|used| used.access() != OpAccess::Read)
        {
            loads.remove(&used.register().full_register());
        }
        if let (Code::Mov_r64_rm64, OpKind::Memory, Some(chain)) =
            (instruction.code(), instruction.op1_kind(), from_memory)
        {
            loads.insert(instruction.op0_register(), chain);
        }
    }
    None
}

/// Calls are emulated too, but left alone: the emulation must not miss a shadow stack.
fn is_emulated(instruction: &Instruction) -> bool {
    let unprefixed = match instruction.code() {
        Code::Push_r64 if instruction.op0_register() == Register::RSP => return false,
        Code::Push_r64 => 1 + usize::from(instruction.op0_register() >= Register::R8),
        Code::Jmp_rel32_64 => 5,
        code if code.is_jmp_short() || code.is_jcc_short() => 2,
        code if code.is_jcc_near() => 6,
        _ => return false,
    };
    instruction.len() == unprefixed
}

fn is_steppable(instruction: &Instruction) -> bool {
    use Mnemonic::{Add, And, Cmp, Endbr64, Lea, Mov, Movsx, Movsxd, Movzx, Or, Sub, Test, Xor};
    let listed = matches!(
        instruction.mnemonic(),
        Add | And | Cmp | Endbr64 | Lea | Mov | Movsx | Movsxd | Movzx | Or | Sub | Test | Xor
    );
    let plain_operand = |index| {
        instruction.op_kind(index) != OpKind::Register || instruction.op_register(index).is_gpr()
    };
    (listed || instruction.code() == Code::Retnq)
        && instruction.encoding() == EncodingKind::Legacy
        && !instruction.has_lock_prefix()
        && matches!(instruction.segment_prefix(), Register::None | Register::FS | Register::GS)
        && (0..instruction.op_count()).all(plain_operand)
}

#[cfg(test)]
mod tests;
