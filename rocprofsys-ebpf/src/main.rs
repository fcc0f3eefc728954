//! The probes. They filter, count and copy; the daemon interprets.
//!
//! Uprobe programs can be preempted, so nothing here uses per-CPU scratch space: records are
//! built in their ring reservation and counters are atomic.
#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "the BPF target has atomics only as intrinsics")]

mod calls;
mod dispatch;
mod kernel;
mod lifecycle;
mod migrate;
mod session;
mod stacks;
mod waits;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects a program that can reach this loop.
    loop {}
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "license")]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
