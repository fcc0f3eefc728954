//! The helper's side: it gives up its privileges, then answers until the daemon hangs up.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use globset::GlobSet;
use py_spy::PythonSpy;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::process::{DumpableBehavior, Gid, Resource, Rlimit, Uid};
use rustix::thread::{CapabilitySet, CapabilitySets};
use serde::{Deserialize, Serialize};

use super::{ROLE_VARIABLE, Request, Role, Setup, receive, send};
use crate::target::elf::{Elf, Symbols, Unwinders};
use crate::target::give_way;

const NOBODY: u32 = 65534;

#[derive(Deserialize, Serialize)]
pub struct PythonThread {
    /// The `pthread_t`.
    pub handle: u64,
    pub name: String,
    /// Function and `file:line`, innermost first.
    pub frames: Vec<(String, String)>,
}

/// Each binary calls this first. In a helper it does not return.
pub fn serve_if_asked() {
    if let Ok(setup) = std::env::var(ROLE_VARIABLE) {
        std::process::exit(serve(&setup).is_err().into());
    }
}

fn serve(setup: &str) -> Result<()> {
    confine(&serde_json::from_str(setup)?)?;
    give_way();
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let mut state = State::default();
    loop {
        let mut length = [0; 4];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(&mut length)];
        if rustix::net::recvmsg(&socket, buffers, &mut control, RecvFlags::WAITALL)?.bytes == 0 {
            return Ok(());
        }
        let files = control.drain().flat_map(|message| match message {
            RecvAncillaryMessage::ScmRights(files) => files.collect(),
            _ => Vec::new(),
        });
        if let Err(error) = state.answer(&socket, receive(&socket, length)?, files.collect()) {
            send(&socket, &Err::<(), _>(format!("{error:#}")), &[])?;
        }
    }
}

fn confine(setup: &Setup) -> Result<()> {
    let limit = |bytes| Rlimit { current: Some(bytes), maximum: Some(bytes) };
    rustix::process::setrlimit(Resource::Data, limit(setup.memory_bytes))?;
    rustix::process::setrlimit(Resource::Core, limit(0))?;
    let (uid, gid, kept) = match setup.role {
        Role::Files => (NOBODY, NOBODY, CapabilitySet::empty()),
        // Yama lets not even a process's owner read it without this.
        Role::Python { uid, gid } => (uid, gid, CapabilitySet::SYS_PTRACE),
    };
    let uid = Uid::from_raw(uid);
    let gid = Gid::from_raw(gid);
    rustix::thread::set_keep_capabilities(true)?;
    rustix::thread::set_thread_groups(&[])?;
    rustix::thread::set_thread_res_gid(gid, gid, gid)?;
    rustix::thread::set_thread_res_uid(uid, uid, uid)?;
    let sets =
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    rustix::thread::set_capabilities(None, sets)?;
    rustix::thread::set_no_new_privs(true)?;
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(())
}

#[derive(Default)]
struct State {
    files: HashMap<u64, Symbols>,
    patterns: Option<GlobSet>,
    unwinders: Unwinders,
    interpreters: HashMap<u32, PythonSpy>,
}

impl State {
    fn answer(
        &mut self,
        socket: &UnixStream,
        request: Request,
        descriptors: Vec<OwnedFd>,
    ) -> Result<()> {
        fn reply(socket: &UnixStream, answer: impl Serialize) -> Result<()> {
            send(socket, &Ok::<_, String>(answer), &[])
        }
        let loaded = |file| self.files.get(&file).context("the file is not loaded");
        match request {
            Request::Load { file } => {
                let mut parsed = descriptors.iter().map(map);
                let symbols = Symbols::new(
                    parsed.next().context("no file came")??,
                    parsed.next().and_then(Result::ok),
                );
                self.files.insert(file, symbols);
                reply(socket, ())
            }
            Request::Summary { file, patterns } => {
                let patterns = match &mut self.patterns {
                    Some(compiled) => compiled,
                    unset => unset.insert(crate::catalog::globs(&patterns)?),
                };
                reply(socket, loaded(file)?.elf.summary(patterns))
            }
            Request::Plans { file, functions } => {
                reply(socket, loaded(file)?.elf.plans(&functions))
            }
            Request::Exits { file, function } => {
                reply(socket, loaded(file)?.elf.exits_at(function))
            }
            Request::Frames { file, addresses, with_lines } => {
                let symbols = loaded(file)?;
                reply(
                    socket,
                    Vec::from_iter(
                        addresses.iter().map(|&address| symbols.frames(address, with_lines)),
                    ),
                )
            }
            Request::Symbols { file, addresses } => {
                let symbols = loaded(file)?;
                reply(
                    socket,
                    Vec::from_iter(addresses.iter().map(|&address| symbols.symbol(address))),
                )
            }
            Request::Unwind { space, files, stacks } => {
                let files = files
                    .iter()
                    .filter_map(|mapped| Some((mapped, &self.files.get(&mapped.file)?.elf)));
                reply(socket, self.unwinders.unwind(space, files, &stacks))
            }
            Request::Python { pid, gil_holder_only } => {
                reply(socket, self.python(pid, gil_holder_only)?)
            }
        }
    }

    fn python(&mut self, pid: u32, gil_only: bool) -> Result<Vec<PythonThread>> {
        let blocking = py_spy::config::LockingStrategy::NonBlocking;
        let config =
            py_spy::Config { blocking, gil_only, collect_thread_names: true, ..Default::default() };
        let spy = match self.interpreters.entry(pid) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(PythonSpy::new(pid as i32, &config)?),
        };
        // The interpreter runs on while it is read, so a read can fail by chance.
        let traces = spy
            .get_stack_traces()
            .or_else(|_| spy.get_stack_traces())
            .or_else(|_| spy.get_stack_traces())?;
        let describe = |trace: py_spy::StackTrace| PythonThread {
            handle: trace.thread_id,
            name: trace.thread_name.unwrap_or_default(),
            frames: trace
                .frames
                .into_iter()
                .map(|f| (f.name, format!("{}:{}", f.filename, f.line)))
                .collect(),
        };
        Ok(traces.into_iter().map(describe).collect())
    }
}

/// Mappings are kept for the helper's life, which the daemon bounds.
fn map(file: &OwnedFd) -> Result<Elf> {
    // SAFETY: the file's owner may change or truncate it under us. That can give wrong answers
    // about that file or kill this process, and a helper exists so that it may.
    let mapping = unsafe { memmap2::Mmap::map(file)? };
    Elf::parse(Box::leak(Box::new(mapping)))
}
