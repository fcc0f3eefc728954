//! What both binaries do around their work.

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use itertools::Itertools;

use crate::text::printable;

/// Tells the user something on standard error, if anyone is still reading it.
pub fn say(text: &str) {
    let _ = writeln!(std::io::stderr(), "{}", text.lines().map(printable).join("\n"));
}

/// Runs `work` on the main thread, which `ptrace` needs, and turns its outcome into an exit code.
pub fn main(work: impl AsyncFnOnce() -> anyhow::Result<u8>) -> ExitCode {
    crate::target::helper::serve_if_asked();
    let outcome = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()
        .map_err(Into::into)
        .and_then(|runtime| {
            let outcome = runtime.block_on(work());
            // A stalled client must not hold up the exit.
            runtime.shutdown_background();
            outcome
        });
    match outcome {
        Ok(code) => code.into(),
        Err(error)
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            say(&format!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
