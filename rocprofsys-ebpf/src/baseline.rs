//! A uprobe program that does nothing, against which the benchmark measures the real one.

use aya_ebpf::macros::uprobe;
use aya_ebpf::programs::ProbeContext;

#[uprobe]
pub fn empty_site(_: ProbeContext) -> u32 {
    0
}
