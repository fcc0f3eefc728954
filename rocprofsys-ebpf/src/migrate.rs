//! Pages that the kernel really moved. The tracepoint fires in the mover and names no nodes.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use rocprofsys_common::event::kind;
use rocprofsys_common::filter::domain;

use crate::kernel::{Thread, argument, layout, now};
use crate::session::Session;

#[btf_tracepoint(function = "mm_migrate_pages")]
pub fn on_migrate(context: BtfTracePointContext) -> u32 {
    record(context.as_ptr());
    0
}

#[inline(always)]
fn record(context: *mut core::ffi::c_void) -> Option<()> {
    let (session, thread) = (Session::get()?, Thread::current());
    if !session.0.filter.has_domain(domain::MIGRATE) || !session.traces(thread) {
        return None;
    }
    // The verifier needs a constant index. Kernels have the reason at one of these two.
    let reason = match layout!(migrate_reason) {
        6 => argument::<u64>(context, 6) as u16,
        _ => argument::<u32>(context, 7) as u16,
    };
    let draft = session.begin::<[u64; 2]>(thread, now(), kind::MIGRATION, reason)?;
    draft.event.body = [argument(context, 0), argument(context, 1)];
    draft.submit();
    Some(())
}
