//! Finding the kernel's struct offsets in its BTF.

use anyhow::{Context, Result, bail};
use btf_rs::{Btf, Type};
use rocprofsys_common::kernel::{ABSENT, Layout};

pub const BTF_PATH: &str = "/sys/kernel/btf/vmlinux";

pub fn read() -> Result<Layout> {
    let btf = Btf::from_file(BTF_PATH)?;
    let at =
        |path: &str| offset(&btf, path).with_context(|| format!("this kernel has no field {path}"));
    let exec_state = at("task_struct.exec_state").ok();
    Ok(Layout {
        task_state: at("task_struct.__state")?,
        task_flags: at("task_struct.flags")?,
        task_tid: at("task_struct.pid")?,
        task_pid: at("task_struct.tgid")?,
        task_parent: at("task_struct.real_parent")?,
        task_name: at("task_struct.comm")?,
        task_cpu: at("task_struct.thread_info.cpu").or_else(|_| at("task_struct.cpu"))?,
        task_started: at("task_struct.start_time")?,
        task_cpu_ns: at("task_struct.se.sum_exec_runtime")?,
        task_sleeps: at("task_struct.nvcsw")?,
        task_handle: at("task_struct.thread.fsbase")?,
        task_seccomp_mode: at("task_struct.seccomp.mode").unwrap_or(ABSENT),
        task_ids: at("task_struct.thread_pid")?,
        task_signal: at("task_struct.signal")?,
        task_cred: at("task_struct.real_cred")?,
        task_mm: at("task_struct.mm")?,
        task_exec_state: exec_state.unwrap_or(ABSENT),
        dumpable: at(if exec_state.is_some() {
            "task_exec_state.dumpable"
        } else {
            "mm_struct.flags"
        })?,
        mm_code: [at("mm_struct.start_code")?, at("mm_struct.end_code")?],
        signal_live_threads: at("signal_struct.live")?,
        ids_level: at("pid.level")?,
        ids_numbers: at("pid.numbers")?,
        cred_uids: [at("cred.uid")?, at("cred.euid")?, at("cred.suid")?],
        cred_gids: [at("cred.gid")?, at("cred.egid")?, at("cred.sgid")?],
        cred_capabilities: at("cred.cap_permitted")?,
        cred_namespace: at("cred.user_ns")?,
        namespace_level: at("user_namespace.level")?,
        namespace_owner: at("user_namespace.owner")?,
        migrate_reason: last_argument(&btf, "btf_trace_mm_migrate_pages").unwrap_or(ABSENT),
    })
}

/// The byte offset of a path such as `task_struct.se.sum_exec_runtime`.
fn offset(btf: &Btf, path: &str) -> Option<u32> {
    let mut names = path.split('.');
    let types = btf.resolve_types_by_name(names.next()?).ok()?;
    let outer = types.into_iter().find(|found| matches!(found, Type::Struct(_)))?;
    let (bits, _) = names.try_fold((0, outer), |(bits, outer), name| {
        member(btf, &outer, name).map(|(more, inner)| (bits + more, inner))
    })?;
    Some(bits / 8)
}

/// A member's bit offset and type, looking inside anonymous structs and unions too.
fn member(btf: &Btf, outer: &Type, name: &str) -> Option<(u32, Type)> {
    let (Type::Struct(outer) | Type::Union(outer)) = outer else { return None };
    outer.members.iter().find_map(|field| {
        let inner = btf.resolve_chained_type(field).ok()?;
        match btf.resolve_name(field).unwrap_or_default().as_str() {
            "" => member(btf, &inner, name).map(|(bits, found)| (bits + field.bit_offset(), found)),
            own => (own == name).then_some((field.bit_offset(), inner)),
        }
    })
}

fn last_argument(btf: &Btf, tracepoint: &str) -> Result<u32> {
    for found in btf.resolve_types_by_name(tracepoint)? {
        let mut chain = btf.chained_type_iter(found.as_btf_type().context("not a typedef")?);
        if let Some(Type::FuncProto(prototype)) =
            chain.find(|link| matches!(link, Type::FuncProto(_)))
        {
            // The first parameter is the tracepoint's own, which programs do not see.
            return Ok(prototype.parameters.len() as u32 - 2);
        }
    }
    bail!("this kernel has no {tracepoint}")
}
