//! What a uprobe does at one instruction.
//!
//! Sites attach in groups that share one cookie, so a site is found by its group and by its
//! offset in the page. That offset is the same in every process, wherever the file is mapped, so
//! a probe works in a child or after `exec` before the daemon has seen the new address space.

use crate::record;

pub const MAX_GROUPS: u32 = 64;
pub const SITES_PER_GROUP: u32 = 4096;
/// The cookie of the group of uretprobes, which fire at the caller and have no site.
pub const URETPROBE_COOKIE: u64 = u64::MAX;

#[inline(always)]
pub fn index(group: u32, address: u64) -> u32 {
    group * SITES_PER_GROUP + (address % SITES_PER_GROUP as u64) as u32
}

/// Bits of [`Site::roles`].
pub mod role {
    /// Record the first argument and nothing else.
    pub const PLAIN_ENTRY: u8 = 1;
    pub const ENTRY: u8 = 2;
    /// With `ENTRY`: the exits are probed too.
    pub const RETURNS: u8 = 4;
    /// With `ENTRY`: the third argument is the start routine of the thread made next.
    pub const SPAWNS: u8 = 8;
    pub const EXIT: u8 = 16;
    /// The target is about to load libraries.
    pub const LOADING: u8 = 32;
    pub const LOADED: u8 = 64;
}

/// Values of [`Capture::shape`].
pub mod shape {
    pub const NONE: u8 = 0;
    pub const TEXT: u8 = 1;
    pub const WORD: u8 = 2;
    /// The start of a runtime object that a handle points at.
    pub const OBJECT: u8 = 3;
    /// A kernel node mask, whose length argument is one more than its bits.
    pub const NODE_MASK: u8 = 4;
    /// libnuma's `struct bitmask`.
    pub const BITMASK: u8 = 5;
    pub const BYTES: u8 = 6;
    pub const INTS: u8 = 7;
}

record! {
    /// Memory to copy through a pointer argument.
    #[derive(Default)]
    pub struct Capture {
        pub shape: u8,
        /// The pointer's argument index, and above it that of the length.
        arguments: u8,
    }

    #[derive(Default)]
    pub struct Site {
        pub roles: u8,
        pub domain: u8,
        pub opcode: u16,
        pub function: u16,
        /// How far the stack pointer has dropped between the function's entry and this site.
        pub frame_bytes: u16,
        pub arguments: u16,
        pub inputs: [Capture; 2],
        pub output: Capture,
    }
}

impl Capture {
    pub fn new(shape: u8, pointer: usize, length: usize) -> Self {
        Self { shape, arguments: (length << 4 | pointer) as u8 }
    }

    #[inline(always)]
    pub fn pointer(self) -> usize {
        usize::from(self.arguments & 15)
    }

    #[inline(always)]
    pub fn length(self) -> usize {
        usize::from(self.arguments >> 4)
    }

    /// The size of the memory, given the value of its length argument.
    #[inline(always)]
    pub fn bytes(self, length: u64) -> u64 {
        match self.shape {
            shape::WORD => 8,
            shape::OBJECT => 64,
            shape::NODE_MASK => length.saturating_add(6) / 8,
            shape::BITMASK => length.saturating_add(7) / 8,
            shape::BYTES => length,
            shape::INTS => length.min(u32::MAX as u64) * 4,
            _ => 0,
        }
    }
}
