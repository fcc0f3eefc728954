//! Child processes that read what a target controls, so that the daemon never parses it.
//!
//! A helper is this same program, without privilege and with a memory limit. One that crashes or
//! takes too long is killed, which costs only the answer that it owed.

mod serve;

use std::io::{IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, anyhow};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use serve::{PythonThread, serve_if_asked};

use super::elf::{Mapped, StackBytes};
use crate::config::Limits;

pub const NAME: &str = "rocprofsys-helper";
const ROLE_VARIABLE: &str = "ROCPROFSYS_HELPER";
const MAX_MESSAGE_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum Role {
    /// Reads the files that it is handed, as `nobody`.
    Files,
    /// Reads an interpreter's memory, as its owner.
    Python { uid: u32, gid: u32 },
}

#[derive(Deserialize, Serialize)]
struct Setup {
    role: Role,
    memory_bytes: u64,
}

/// Files are named by the id under which they were loaded.
#[derive(Deserialize, Serialize)]
pub enum Request {
    /// Comes with the file's descriptor, and then perhaps that of its debug file.
    Load {
        file: u64,
    },
    Summary {
        file: u64,
        patterns: Vec<String>,
    },
    Plans {
        file: u64,
        functions: Vec<(String, usize)>,
    },
    Exits {
        file: u64,
        function: u64,
    },
    Frames {
        file: u64,
        addresses: Vec<u64>,
        with_lines: bool,
    },
    Symbols {
        file: u64,
        addresses: Vec<u64>,
    },
    Unwind {
        space: u64,
        files: Vec<Mapped>,
        stacks: Vec<StackBytes>,
    },
    Python {
        pid: u32,
        gil_holder_only: bool,
    },
}

pub struct Helper {
    child: Option<Child>,
    socket: UnixStream,
}

/// The helper is gone or stuck, as opposed to having answered with an error.
#[derive(Debug, thiserror::Error)]
#[error("reading it took too long, took too much memory or crashed the reader")]
pub struct Broken;

impl Helper {
    pub fn spawn(role: Role, limits: &Limits) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(limits.file_time))?;
        socket.set_write_timeout(Some(limits.file_time))?;
        let setup = serde_json::to_string(&Setup { role, memory_bytes: limits.file_memory.0 })?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0(NAME).env_clear().env(ROLE_VARIABLE, setup).process_group(0);
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { child: Some(command.spawn().context("cannot start a helper process")?), socket })
    }

    pub fn ask<T: DeserializeOwned>(
        &mut self,
        request: &Request,
        files: &[BorrowedFd],
    ) -> Result<T> {
        let exchange = send(&self.socket, request, files).and_then(|()| {
            let mut length = [0; 4];
            self.socket.read_exact(&mut length)?;
            receive::<Result<T, String>>(&self.socket, length)
        });
        exchange.map_err(|_| Broken)?.map_err(|error| anyhow!(error))
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            // A helper that is stuck in a file system may not die soon.
            std::thread::spawn(move || child.wait());
        }
    }
}

fn send(mut socket: &UnixStream, message: &impl Serialize, files: &[BorrowedFd]) -> Result<()> {
    let body = postcard::to_stdvec(message)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(files));
    let length = u32::try_from(body.len())?.to_le_bytes();
    rustix::net::sendmsg(socket, &[IoSlice::new(&length)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(socket.write_all(&body)?)
}

fn receive<T: DeserializeOwned>(mut socket: &UnixStream, length: [u8; 4]) -> Result<T> {
    let length = u32::from_le_bytes(length) as usize;
    anyhow::ensure!(length <= MAX_MESSAGE_BYTES, "the message is too large");
    let mut body = vec![0; length];
    socket.read_exact(&mut body)?;
    Ok(postcard::from_bytes(&body)?)
}
