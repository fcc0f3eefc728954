//! The Python frames of a running CPython, read by py-spy without pausing it.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::Process;
use super::helper::{Helper, PythonThread, Request, Role};
use crate::config::Limits;

pub struct Interpreter {
    process: Arc<Process>,
    helper: Helper,
    gil_holder_only: bool,
}

impl Interpreter {
    pub fn open(process: Arc<Process>, limits: &Limits, gil_holder_only: bool) -> Result<Self> {
        let [uid, gid] =
            ["Uid", "Gid"].map(|field| process.status_field(field).context("the process is gone"));
        let helper = Helper::spawn(Role::Python { uid: uid? as u32, gid: gid? as u32 }, limits)?;
        Ok(Self { process, helper, gil_holder_only })
    }

    pub fn threads(&mut self) -> Result<Vec<PythonThread>> {
        let request =
            Request::Python { pid: self.process.pid, gil_holder_only: self.gil_holder_only };
        let threads = self.helper.ask(&request, &[])?;
        // The helper goes by pid, so what it read counts only if this is still the same process.
        ensure!(self.process.runs_the_same_program(), "the process is gone");
        Ok(threads)
    }
}
