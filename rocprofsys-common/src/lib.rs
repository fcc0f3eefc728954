//! What the probes and the daemon must agree on: record layouts, map values and the rules that
//! both apply.
#![cfg_attr(not(test), no_std)]

pub mod access;
pub mod control;
pub mod event;
pub mod filter;
pub mod kernel;
pub mod site;
pub mod task;

/// Declares a struct that crosses between BPF and userspace as raw bytes. The derives refuse
/// padding, so no uninitialised byte can leave the kernel.
#[macro_export]
macro_rules! record {
    ($($item:item)*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
        #[derive(zerocopy::Immutable, zerocopy::KnownLayout)]
        $item
    )*};
}
