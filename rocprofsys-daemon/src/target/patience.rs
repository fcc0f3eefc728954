//! Giving up on a read of a target that does not return.
//!
//! Reading a process's memory, mappings or files waits for its locks and its file systems, which a
//! hung driver, a dead NFS server or a user's FUSE server can hold for ever. Only death ends such
//! a wait, so it is made on a thread that can be left behind.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, TryRecvError, channel};
use std::time::Duration;

use anyhow::{Result, anyhow};
use parking_lot::Mutex;

/// For the files of `/proc`, which otherwise answer in milliseconds.
pub const USUAL: Duration = Duration::from_secs(3);

type Reader = Sender<Box<dyn FnOnce() + Send>>;

static IDLE: Mutex<Vec<Reader>> = Mutex::new(Vec::new());
/// What has not answered. Each channel closes when its read does return.
static SILENT: Mutex<BTreeMap<String, Receiver<()>>> = Mutex::new(BTreeMap::new());

#[derive(Debug, thiserror::Error)]
#[error("{0} does not answer; a driver or a file system may be hung")]
pub struct Silent(String);

/// `source` names what is read. While one read of it is outstanding past its time, others fail at
/// once, so a silent source costs one wait and one thread.
pub fn within<T: Send + 'static>(
    limit: Duration,
    source: String,
    read: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if is_silent(&source) {
        return Err(Silent(source).into());
    }
    let reader = IDLE.lock().pop().map_or_else(start_reader, Ok)?;
    let (answer, answered) = channel();
    let (reading, outstanding) = channel();
    let job = move || {
        let _reading: Sender<()> = reading;
        let _ = answer.send(read());
    };
    reader.send(Box::new(job)).map_err(|_| anyhow!("the reader of {source} has gone"))?;
    match answered.recv_timeout(limit) {
        Ok(outcome) => {
            IDLE.lock().push(reader);
            outcome
        }
        Err(RecvTimeoutError::Timeout) => {
            SILENT.lock().insert(source.clone(), outstanding);
            Err(Silent(source).into())
        }
        Err(RecvTimeoutError::Disconnected) => Err(anyhow!("the reader of {source} panicked")),
    }
}

fn is_silent(source: &str) -> bool {
    let mut silent = SILENT.lock();
    silent.retain(|_, outstanding| outstanding.try_recv() == Err(TryRecvError::Empty));
    silent.contains_key(source)
}

fn start_reader() -> std::io::Result<Reader> {
    let (reader, jobs): (Reader, _) = channel();
    let work = move || jobs.into_iter().for_each(|job| job());
    std::thread::Builder::new().name("reader".into()).spawn(work).map(|_| reader)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_source_is_not_read_again_until_it_answers() {
        let read = |source: &str| within(USUAL, source.into(), || Ok(7));
        let (release, held) = channel::<()>();
        let stuck = within(Duration::from_millis(1), "a".into(), move || Ok(held.recv()));
        assert!(stuck.unwrap_err().is::<Silent>());
        assert!(read("a").unwrap_err().is::<Silent>());
        assert_eq!(read("b").unwrap(), 7);
        drop(release);
        let mut retries = (0..1000).inspect(|_| std::thread::sleep(Duration::from_millis(5)));
        assert!(retries.any(|_| read("a").is_ok()));
    }
}
