//! A session's processes and their address spaces, which all its workers consult.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use crate::target::{Library, Process, Space};

#[derive(Clone, Default)]
struct Member {
    process: Option<Arc<Process>>,
    space: Arc<Space>,
    /// The size of its code when the space was read.
    code_size: Option<u64>,
    /// The time of its last `exec`, and the space before it.
    replaced: Option<(u64, Arc<Space>)>,
    exited: Option<u64>,
}

#[derive(Default)]
pub struct Members(Mutex<HashMap<u32, Member>>);

impl Members {
    /// A child starts with its parent's code, which is all we will know if it soon exits.
    pub fn add(&self, pid: u32, parent: u32) {
        let mut members = self.0.lock();
        let space = members.get(&parent).map(|parent| parent.space.clone()).unwrap_or_default();
        members.insert(pid, Member { space, ..Member::default() });
    }

    fn change(&self, pid: u32, change: impl FnOnce(&mut Member)) {
        self.0.lock().get_mut(&pid).map(change);
    }

    pub fn set_process(&self, pid: u32, process: Option<Arc<Process>>) {
        self.change(pid, |member| (member.process, member.code_size) = (process, None));
    }

    pub fn note_exec(&self, pid: u32, time: u64) {
        self.change(pid, |member| {
            member.replaced = Some((time, std::mem::take(&mut member.space)));
            member.process = None;
        });
    }

    pub fn note_exit(&self, pid: u32, time: u64) {
        self.change(pid, |member| (member.exited, member.process) = (Some(time), None));
    }

    pub fn forget_exited_before(&self, time: u64) {
        self.0.lock().retain(|_, member| member.exited.is_none_or(|exited| exited >= time));
    }

    pub fn process(&self, pid: u32) -> Option<Arc<Process>> {
        self.0.lock().get(&pid)?.process.clone()
    }

    pub fn space_at(&self, pid: u32, time: u64) -> Arc<Space> {
        let members = self.0.lock();
        let space = members.get(&pid).map(|member| match &member.replaced {
            Some((exec, before)) if time < *exec => before,
            _ => &member.space,
        });
        space.cloned().unwrap_or_default()
    }

    /// The process's space now. Unless `reread` is set, its maps are read only if its code has
    /// changed size.
    pub fn refresh(&self, pid: u32, library: &Library, reread: bool) -> Result<Arc<Space>> {
        let known = self.0.lock().get(&pid).cloned().unwrap_or_default();
        let process = known.process.context("the process is gone")?;
        let code_size = process.code_size();
        if code_size == known.code_size && code_size.is_some() && !reread {
            return Ok(known.space);
        }
        let space = Arc::new(Space::read(&process, library, &known.space)?);
        self.change(pid, |member| {
            if member.process.as_ref().is_some_and(|current| Arc::ptr_eq(current, &process)) {
                member.space = space.clone();
                member.code_size = code_size;
            }
        });
        Ok(space)
    }
}
