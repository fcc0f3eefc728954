//! The directory of recordings. A file's name gives its session, its owner and whether it was
//! finished, so that even a damaged one is listed for the right user.

use std::collections::HashMap;
use std::fs::{self, File, OpenOptions};
use std::io::Read;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, anyhow};
use bytesize::ByteSize;
use parking_lot::Mutex;
use prost::Message;
use rocprofsys_common::access::Client;
use rocprofsys_proto::{Facts, Origin};

use crate::recording::{Recording, Writer};
use crate::refusal::refuse;

const FINISHED: &str = "recording";
const UNFINISHED: &str = "partial";

pub struct Stored {
    pub session: u64,
    pub uid: u32,
    pub finished: bool,
    pub bytes: u64,
    pub path: PathBuf,
}

pub struct Store {
    directory: PathBuf,
    state: Mutex<State>,
}

struct State {
    /// Locked against other daemons. It holds the last id, so that none is ever reused.
    lock: File,
    last_id: u64,
    user_bytes: HashMap<u32, Arc<AtomicU64>>,
    /// The ends of recordings that the disk would not take.
    unsaved: HashMap<u64, Facts>,
}

impl Store {
    pub fn open(directory: &Path) -> Result<Self> {
        let open = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
            let mut lock = OpenOptions::new()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .open(directory.join("lock"))?;
            lock.try_lock().map_err(|_| anyhow!("another rocprofsysd is using it"))?;
            let mut last_id = String::new();
            lock.read_to_string(&mut last_id)?;
            anyhow::Ok((lock, last_id.trim().parse().unwrap_or(0)))
        };
        let (lock, last_id) = open().with_context(|| {
            format!(
                "cannot keep recordings in {}; choose another with --state-dir",
                directory.display()
            )
        })?;
        let state = Mutex::new(State {
            lock,
            last_id,
            user_bytes: HashMap::new(),
            unsaved: HashMap::new(),
        });
        let store = Self { directory: directory.into(), state };
        store.state.lock().last_id =
            store.list(Client::ROOT).iter().map(|stored| stored.session).fold(last_id, u64::max);
        Ok(store)
    }

    /// What the client may see, oldest first.
    pub fn list(&self, client: Client) -> Vec<Stored> {
        // A recording that is being renamed could otherwise be missed.
        let _state = self.state.lock();
        let parse = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let (stem, ending) = name
                .split_once('.')
                .filter(|(_, ending)| [FINISHED, UNFINISHED].contains(ending))?;
            let (session, uid) = stem.split_once('-')?;
            let session = session.parse().ok()?;
            let uid = uid.parse().ok()?;
            let bytes = entry.metadata().ok()?.len();
            Some(Stored { session, uid, finished: ending == FINISHED, bytes, path: entry.path() })
        };
        let entries = fs::read_dir(&self.directory).into_iter().flatten().flatten();
        let mut stored: Vec<_> =
            entries.filter_map(parse).filter(|stored| client.may_read(stored.uid)).collect();
        stored.sort_by_key(|stored| stored.session);
        stored
    }

    /// Another user's session is not found, just as if it did not exist.
    pub fn find(&self, client: Client, session: u64) -> Result<Stored> {
        match self.list(client).into_iter().find(|stored| stored.session == session) {
            Some(stored) => Ok(stored),
            None => {
                refuse!(NotFound, "you have no session {session}; `rocprofsysctl list` shows yours")
            }
        }
    }

    pub fn file(&self, client: Client, session: u64) -> Result<File> {
        let uid = self.find(client, session)?.uid;
        let _state = self.state.lock();
        Ok(File::open(self.path(session, uid, FINISHED))
            .or_else(|_| File::open(self.path(session, uid, UNFINISHED)))?)
    }

    pub fn read(&self, client: Client, session: u64) -> Result<Recording> {
        let mut recording = Recording::read(self.file(client, session)?)
            .with_context(|| format!("cannot read session {session}"))?;
        if let Some(unsaved) = self.state.lock().unsaved.get(&session) {
            recording.facts.merge(unsaved.encode_to_vec().as_slice())?;
        }
        Ok(recording)
    }

    pub fn check_room(&self, uid: u32, cap: ByteSize) -> Result<()> {
        if self.recount(uid) >= cap.0 {
            refuse!(
                OverLimit,
                "your recordings have reached their cap of {cap}; free some with \
                 `rocprofsysctl delete ID`"
            );
        }
        Ok(())
    }

    fn recount(&self, uid: u32) -> u64 {
        let bytes = self
            .list(Client::ROOT)
            .iter()
            .filter(|stored| stored.uid == uid)
            .map(|stored| stored.bytes)
            .sum();
        self.state.lock().user_bytes.entry(uid).or_default().store(bytes, Ordering::Relaxed);
        bytes
    }

    /// Gives the session its id, a recording, and the count of its owner's bytes to add to.
    pub fn create(&self, origin: &mut Origin) -> Result<(Writer, Arc<AtomicU64>)> {
        let mut state = self.state.lock();
        state.last_id += 1;
        origin.session = state.last_id;
        let uid = origin.uid;
        let create = || {
            state.lock.write_all_at(format!("{}\n", state.last_id).as_bytes(), 0)?;
            let path = self.path(state.last_id, uid, UNFINISHED);
            // It gets its name only once it can be read, so that a crash leaves no unreadable one.
            let file = tempfile::Builder::new().prefix("starting").tempfile_in(&self.directory)?;
            let mut writer = Writer::new(file.as_file().try_clone()?)?;
            writer.write_facts(&Facts {
                origin: Some(origin.clone()),
                until: origin.started,
                ..Facts::default()
            })?;
            file.persist_noclobber(path).map(|_| writer).map_err(std::io::Error::from)
        };
        let writer = create().with_context(|| {
            format!(
                "cannot write a recording in {}; free or repair that disk",
                self.directory.display()
            )
        })?;
        Ok((writer, state.user_bytes.entry(uid).or_default().clone()))
    }

    pub fn finish(&self, session: u64, uid: u32, unsaved: Facts) {
        let mut state = self.state.lock();
        if unsaved != Facts::default() {
            state.unsaved.insert(session, unsaved);
        } else if let Err(error) =
            fs::rename(self.path(session, uid, UNFINISHED), self.path(session, uid, FINISHED))
        {
            tracing::error!(session, "cannot mark the recording as finished: {error}");
        }
    }

    pub fn discard(&self, session: u64, uid: u32) {
        let _ = fs::remove_file(self.path(session, uid, UNFINISHED));
    }

    pub fn delete(&self, stored: &Stored) -> Result<()> {
        fs::remove_file(&stored.path).context("cannot delete the recording")?;
        self.state.lock().unsaved.remove(&stored.session);
        self.recount(stored.uid);
        Ok(())
    }

    fn path(&self, session: u64, uid: u32, ending: &str) -> PathBuf {
        self.directory.join(format!("{session}-{uid}.{ending}"))
    }
}
