//! The types of arguments and results: what a probe copies for each, and how it reads as text.

use itertools::Itertools;
use rocprofsys_common::event::{INPUT_WORDS, OUTPUT_WORDS};
use rocprofsys_common::site::{Capture, shape};
use rocprofsys_proto::Function;
use zerocopy::{FromBytes, IntoBytes};

use crate::text::{from_c_string, hex, ranges};

/// `out` and `out_ints` are read at the return. `first` is an array shown by its first element.
pub const TYPES: [&str; 20] = [
    "int",
    "uint",
    "long",
    "size",
    "bool",
    "hex",
    "code",
    "timeout",
    "policy",
    "condition",
    "wait_state",
    "text",
    "agent",
    "first",
    "nodes",
    "bitmask",
    "cpus",
    "ints",
    "out",
    "out_ints",
];
pub const UNREADABLE: &str = "<not in memory>";

fn captures(function: &Function, shape_of: fn(&str) -> u8) -> impl Iterator<Item = Capture> {
    let parameters = function.parameters.iter().enumerate();
    parameters
        .map(move |(index, p)| Capture::new(shape_of(&p.r#type), index, p.length as usize))
        .filter(|capture| capture.shape != shape::NONE)
}

/// The memory to copy at a function's entry.
pub fn inputs(function: &Function) -> impl Iterator<Item = Capture> {
    captures(function, |kind| match kind {
        "text" => shape::TEXT,
        "first" => shape::WORD,
        "agent" => shape::OBJECT,
        "nodes" => shape::NODE_MASK,
        "bitmask" => shape::BITMASK,
        "cpus" => shape::BYTES,
        "ints" => shape::INTS,
        _ => shape::NONE,
    })
}

/// The memory to copy at its return.
pub fn output(function: &Function) -> Option<Capture> {
    let shape_of = |kind: &str| match kind {
        "out" => shape::WORD,
        "out_ints" => shape::INTS,
        _ => shape::NONE,
    };
    captures(function, shape_of).next()
}

/// A value that is all in its register.
pub fn scalar(kind: &str, value: u64) -> String {
    let named = |names: &[&str], index: u32| {
        names.get(index as usize).map_or(index.to_string(), ToString::to_string)
    };
    match kind {
        "int" | "errno" => (value as i32).to_string(),
        "uint" => (value as u32).to_string(),
        "long" => (value as i64).to_string(),
        "timeout" if value == u64::MAX => "none".into(),
        "size" | "timeout" => value.to_string(),
        "bool" => (value as u8 != 0).to_string(),
        "condition" => named(&["EQ", "NE", "LT", "GTE"], value as u32),
        "wait_state" => named(&["BLOCKED", "ACTIVE"], value as u32),
        "policy" => {
            let modes = [
                "DEFAULT",
                "PREFERRED",
                "BIND",
                "INTERLEAVE",
                "LOCAL",
                "PREFERRED_MANY",
                "WEIGHTED_INTERLEAVE",
            ];
            let flags = [
                (15, "|MPOL_F_STATIC_NODES"),
                (14, "|MPOL_F_RELATIVE_NODES"),
                (13, "|MPOL_F_NUMA_BALANCING"),
            ];
            let flags = flags.iter().filter(|(bit, _)| value >> bit & 1 != 0).map(|(_, name)| name);
            format!("MPOL_{}{}", named(&modes, value as u32 & 0x1fff), flags.format(""))
        }
        "status" => hsa_status(value as u32),
        "void" => "void".into(),
        _ => hex(value),
    }
}

/// A value that a probe copied through `pointer`. `length` is its length argument.
pub fn pointed(kind: &str, pointer: u64, length: u64, memory: &[u64]) -> String {
    match kind {
        "text" => from_c_string(memory.as_bytes()),
        "agent" => match agent(pointer, memory) {
            Some(AgentObject { id, is_gpu }) => {
                format!("agent {id} ({})", if is_gpu { "gpu" } else { "cpu" })
            }
            None => hex(pointer),
        },
        "nodes" => ranges(set_bits(memory, length.saturating_sub(1))),
        "cpus" => ranges(set_bits(memory, length.saturating_mul(8))),
        "bitmask" => ranges(set_bits(memory, u64::MAX)),
        "ints" | "out_ints" => {
            let most = if kind == "ints" { INPUT_WORDS } else { OUTPUT_WORDS } as u64 * 2;
            let runs = ints(memory, length).iter().dedup_with_count();
            let runs = runs
                .map(|(n, value)| if n > 1 { format!("{value} x{n}") } else { value.to_string() });
            format!("[{}{}]", runs.format(", "), if length > most { ", ..." } else { "" })
        }
        _ => hex(memory.first().copied().unwrap_or(0)),
    }
}

pub fn ints(memory: &[u64], count: u64) -> &[i32] {
    let all = <[i32]>::ref_from_bytes(memory.as_bytes()).unwrap_or_default();
    &all[..all.len().min(count as usize)]
}

fn set_bits(memory: &[u64], bits: u64) -> impl Iterator<Item = u32> {
    let bits = bits.min(memory.len() as u64 * 64) as u32;
    (0..bits).filter(|bit| memory[*bit as usize / 64] >> (bit % 64) & 1 != 0)
}

pub struct AgentObject {
    /// The KFD node.
    pub id: u32,
    pub is_gpu: bool,
}

/// An agent handle points at ROCr's `core::Agent`. In every release that holds its own handle,
/// then its node and its device type, so finding the handle there confirms the layout.
pub fn agent(handle: u64, object: &[u64]) -> Option<AgentObject> {
    let (_, &ids) =
        object.iter().tuple_windows().find(|&(&word, _)| word == handle && word != 0)?;
    let id = ids as u32;
    let device_type = ids >> 32;
    (id < 1 << 16 && device_type <= 1).then_some(AgentObject { id, is_gpu: device_type == 0 })
}

pub fn is_hsa_error(status: u64) -> bool {
    !matches!(status as u32, 0 | 1 | 44)
}

fn hsa_status(status: u32) -> String {
    const FROM_0X1001: &str = "INVALID_ARGUMENT INVALID_QUEUE_CREATION INVALID_ALLOCATION \
        INVALID_AGENT INVALID_REGION INVALID_SIGNAL INVALID_QUEUE OUT_OF_RESOURCES \
        INVALID_PACKET_FORMAT RESOURCE_FREE NOT_INITIALIZED REFCOUNT_OVERFLOW \
        INCOMPATIBLE_ARGUMENTS INVALID_INDEX INVALID_ISA INVALID_CODE_OBJECT INVALID_EXECUTABLE \
        FROZEN_EXECUTABLE INVALID_SYMBOL_NAME VARIABLE_ALREADY_DEFINED VARIABLE_UNDEFINED \
        EXCEPTION INVALID_ISA_NAME INVALID_CODE_SYMBOL INVALID_EXECUTABLE_SYMBOL";
    const FROM_0X1020: &str = "INVALID_FILE INVALID_CODE_OBJECT_READER INVALID_CACHE \
        INVALID_WAVEFRONT INVALID_SIGNAL_GROUP INVALID_RUNTIME_STATE FATAL";
    const FROM_40: &str =
        "INVALID_MEMORY_POOL MEMORY_APERTURE_VIOLATION ILLEGAL_INSTRUCTION MEMORY_FAULT";
    const FROM_0X3000: &str = "IMAGE_FORMAT_UNSUPPORTED IMAGE_SIZE_UNSUPPORTED \
        IMAGE_PITCH_UNSUPPORTED SAMPLER_DESCRIPTOR_UNSUPPORTED";
    let runs = [
        (0, "HSA_STATUS_", "SUCCESS INFO_BREAK"),
        (40, "HSA_STATUS_ERROR_", FROM_40),
        (44, "HSA_STATUS_", "CU_MASK_REDUCED"),
        (0x1000, "HSA_STATUS_", "ERROR"),
        (0x1001, "HSA_STATUS_ERROR_", FROM_0X1001),
        (0x1020, "HSA_STATUS_ERROR_", FROM_0X1020),
        (0x3000, "HSA_EXT_STATUS_ERROR_", FROM_0X3000),
    ];
    let name = runs.iter().find_map(|&(first, prefix, names)| {
        Some(format!("{prefix}{}", names.split(' ').nth(status.checked_sub(first)? as usize)?))
    });
    name.unwrap_or_else(|| hex(status.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statuses_have_the_names_in_the_hsa_headers() {
        assert_eq!(hsa_status(0x1008), "HSA_STATUS_ERROR_OUT_OF_RESOURCES");
        assert_eq!(hsa_status(0x1019), "HSA_STATUS_ERROR_INVALID_EXECUTABLE_SYMBOL");
        assert_eq!(hsa_status(0x1026), "HSA_STATUS_ERROR_FATAL");
        assert_eq!(hsa_status(43), "HSA_STATUS_ERROR_MEMORY_FAULT");
        assert_eq!(hsa_status(0x101a), "0x101a");
    }

    #[test]
    fn a_node_mask_has_one_bit_fewer_than_its_length() {
        assert_eq!(pointed("nodes", 1, 4, &[0b1111]), "0-2");
        assert_eq!(pointed("nodes", 1, 129, &[0b1, 0b10]), "0,65");
    }
}
