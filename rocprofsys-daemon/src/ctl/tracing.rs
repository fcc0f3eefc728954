//! The commands that last as long as a session: `run`, `start --wait` and `watch`.

use std::ffi::OsString;
use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::Signal;
use rocprofsys_proto::target::Kind;
use rocprofsys_proto::{
    Empty, Report, Session, SessionId, StartRequest, SyncRequest, Target, WatchRequest,
};
use tokio::signal::unix::{SignalKind, signal};

use super::arguments::Options;
use super::connection::{Client, Connection, ask, explain, fetch};
use super::launch::{Launched, Stop};
use super::output::{Output, OutputFile};
use super::progress;
use crate::export::terminal;
use crate::program::say;

/// Listens from now, so that a signal cannot kill us between here and the wait.
pub fn interruption() -> Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

pub async fn run(
    mut connection: Connection,
    options: Options,
    program: &[OsString],
    user: Option<(u32, u32)>,
    output: Output,
) -> Result<u8> {
    let saved = options.output.as_deref().map(OutputFile::create).transpose()?;
    // The terminal sends Ctrl-C to the program too. We stay, to report on it.
    let _interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let launched = Launched::spawn(program, user, !output.json)?;
    let request = StartRequest {
        launched: true,
        ..options.request(Target { kind: Some(Kind::Pid(launched.pid())) })
    };
    let id = SessionId { session: ask(connection.client.start(request)).await?.session };
    let code = loop {
        let stop = launched.next_stop()?;
        if let Stop::Exited(code) = stop {
            break code;
        }
        let last = matches!(stop, Stop::Entry);
        // If the session has ended already, its report will say why. The program runs regardless.
        let _ = connection.client.sync(SyncRequest { session: id.session, last }).await;
        if last {
            launched.release()?;
            let mut exit = launched.wait();
            let mut time = std::pin::pin!(progress::show_time(options.duration));
            break loop {
                tokio::select! {
                    code = &mut exit => break code??,
                    _ = terminate.recv() => launched.signal(Signal::SIGTERM),
                    never = &mut time => match never {},
                }
            };
        }
    };
    conclude(connection, id, saved, output).await.map(|()| code)
}

pub async fn start_and_wait(
    mut connection: Connection,
    target: Target,
    options: Options,
    output: Output,
) -> Result<()> {
    let saved = options.output.as_deref().map(OutputFile::create).transpose()?;
    let interrupted = interruption()?;
    let id =
        SessionId { session: ask(connection.client.start(options.request(target))).await?.session };
    tokio::select! {
        ended = until_ended(&mut connection.client, id.session) => ended?,
        () = interrupted => {}
        never = progress::show_time(options.duration) => match never {},
    }
    conclude(connection, id, saved, output).await
}

pub async fn until_ended(client: &mut Client, session: u64) -> Result<()> {
    let is_running = |listed: &Session| listed.session == session && listed.state == "running";
    while ask(client.list(Empty {})).await?.sessions.iter().any(is_running) {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

async fn conclude(
    mut connection: Connection,
    id: SessionId,
    saved: Option<OutputFile>,
    output: Output,
) -> Result<()> {
    let report: Report = ask(connection.client.stop(id)).await?;
    let printed = output.print(&report, |report| terminal::report(report, false));
    match saved {
        Some(mut file) => {
            fetch(&mut connection.client, id.session, file.writer()).await?;
            file.finish()?;
        }
        None if connection.is_embedded() => {
            say("No daemon is running, so the recording is not kept; --output FILE saves it.")
        }
        None => {}
    }
    printed
}

/// With `--json` this too is one document, with an event on each line, closed when the stream ends.
pub async fn watch(client: &mut Client, request: WatchRequest, output: Output) -> Result<()> {
    let mut interrupted = std::pin::pin!(interruption()?);
    let mut batches = ask(client.watch(request)).await?;
    let mut out = std::io::BufWriter::new(std::io::stdout());
    let mut separator = "";
    let mut dropped = 0;
    let mut lost = 0;
    if output.json {
        write!(out, "{{\"events\":[")?;
    }
    let outcome = loop {
        out.flush()?;
        let batch = tokio::select! {
            batch = batches.message() => batch,
            () = &mut interrupted => break Ok(()),
        };
        let Ok(Some(batch)) = batch else { break batch.map(drop).map_err(explain) };
        if batch.dropped > 0 || batch.lost > lost {
            say(&format!(
                "Skipped {} events here, as this stream fell behind; the session itself \
                 has lost {}.",
                batch.dropped, batch.lost
            ));
        }
        dropped += batch.dropped;
        lost = batch.lost;
        for event in &batch.events {
            match output.json {
                true => write!(
                    out,
                    "{}\n{}",
                    std::mem::replace(&mut separator, ","),
                    serde_json::to_string(event)?
                )?,
                false => writeln!(out, "{}", terminal::event_line(event))?,
            }
        }
    };
    if output.json {
        writeln!(out, "\n],\"dropped\":{dropped},\"lost\":{lost}}}")?;
    }
    out.flush()?;
    outcome
}
