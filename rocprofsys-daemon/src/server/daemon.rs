//! The daemon's state: its sessions, and each user's share of it.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs::File;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rocprofsys_common::access::Client;
use rocprofsys_proto::target::Kind;
use rocprofsys_proto::{self as proto, Inspection, Report, StartRequest, Target};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::Semaphore;

use crate::analysis;
use crate::config::Config;
use crate::probe::{janitor, uprobes};
use crate::recording::Recording;
use crate::refusal::refuse;
use crate::session::monitor::Monitor;
use crate::session::store::{Store, Stored};
use crate::session::{Requester, Session, inspect};
use crate::target::{Library, Selector};
use crate::text::printable;

/// More of a user's requests wait their turn, so that one user cannot take every thread.
const REQUESTS_AT_ONCE: usize = 4;
const FETCHES_AT_ONCE: usize = 8;
const CONNECTIONS: usize = 128;
/// After this long without use, a user's helpers and open files are let go.
const IDLE: Duration = Duration::from_secs(30);
const MINUTE: Duration = Duration::from_secs(60);

/// Who is asking.
#[derive(Clone, Copy)]
pub struct Peer {
    pub client: Client,
    /// For a client on this host.
    pub pid: Option<u32>,
    pub may_trace: bool,
}

#[derive(Clone)]
pub struct Allowances {
    pub turns: Arc<Semaphore>,
    pub fetches: Arc<Semaphore>,
    /// On the Unix socket.
    pub connections: Arc<Semaphore>,
}

struct User {
    library: Option<Arc<Library>>,
    spare_probes: Weak<inspect::SpareProbes>,
    attaches: VecDeque<Instant>,
    last_attach: Instant,
    allowances: Allowances,
    /// Held through a start, so that the count of sessions cannot be outrun.
    starting: Arc<Mutex<()>>,
}

pub struct Daemon {
    config: Mutex<Arc<Config>>,
    store: Arc<Store>,
    sessions: Mutex<BTreeMap<u64, Weak<Session>>>,
    users: Mutex<HashMap<u32, User>>,
    started: Instant,
}

impl Daemon {
    pub fn new(config: Config) -> Result<Arc<Self>> {
        let store = Arc::new(Store::open(&config.state_dir)?);
        // A session holds descriptors for each of its processes and files.
        let files = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
        if let Err(error) = uprobes::sweep() {
            tracing::warn!("cannot look for uprobes left by an earlier daemon: {error:#}");
        }
        Ok(Arc::new(Self {
            config: Mutex::new(Arc::new(config)),
            store,
            sessions: Default::default(),
            users: Default::default(),
            started: Instant::now(),
        }))
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.lock().clone()
    }

    /// Sessions that are running keep the settings that they began with.
    pub fn reconfigure(&self, config: Config) {
        *self.config.lock() = Arc::new(config);
        self.users.lock().values_mut().for_each(|user| user.library = None);
    }

    fn with_user<T>(&self, client: Client, act: impl FnOnce(&mut User) -> T) -> T {
        let new = || User {
            library: None,
            spare_probes: Weak::new(),
            attaches: VecDeque::new(),
            last_attach: Instant::now(),
            allowances: Allowances {
                turns: Semaphore::new(REQUESTS_AT_ONCE).into(),
                fetches: Semaphore::new(FETCHES_AT_ONCE).into(),
                connections: Semaphore::new(CONNECTIONS).into(),
            },
            starting: Arc::default(),
        };
        act(self.users.lock().entry(client.uid).or_insert_with(new))
    }

    pub fn allowances(&self, client: Client) -> Allowances {
        self.with_user(client, |user| user.allowances.clone())
    }

    pub fn release_idle_helpers(&self) {
        for user in self.users.lock().values_mut().filter(|user| user.last_attach.elapsed() > IDLE)
        {
            user.library.take_if(|library| Arc::strong_count(library) == 1);
        }
    }

    /// Counts one attach against the client's rate.
    pub fn admit(&self, client: Client) -> Result<Requester> {
        let config = self.config();
        let most = config.limits.attaches_per_minute;
        self.with_user(client, |user| {
            user.attaches.retain(|attach| attach.elapsed() < MINUTE);
            if user.attaches.len() >= most {
                refuse!(
                    OverLimit,
                    "you have attached {most} times in a minute (limits.attaches_per_minute); \
                     wait a little"
                );
            }
            user.last_attach = Instant::now();
            user.attaches.push_back(user.last_attach);
            let library = match &mut user.library {
                Some(library) => library,
                none => none.insert(Arc::new(Library::new(&config)?)),
            };
            Ok(Requester { client, library: library.clone(), config })
        })
    }

    pub fn start_monitor(&self) -> Result<Arc<Monitor>> {
        let requester = self.admit(Client::ROOT)?;
        let root = self.config().host.cgroup_root.clone();
        let selectors = requester
            .config
            .monitor
            .cgroups
            .iter()
            .map(|path| Selector::new(Kind::Cgroup(path.clone()), Client::ROOT, None, &root));
        Monitor::start(requester.clone(), selectors.collect::<Result<_>>()?)
            .context("cannot start the monitor")
    }

    fn selector(&self, peer: Peer, target: Option<Target>) -> Result<Selector> {
        if !peer.may_trace {
            refuse!(Denied, "your certificate is an observer's, which may not trace");
        }
        let Some(kind) = target.and_then(|target| target.kind) else {
            refuse!(Invalid, "name a target: a pid, cgroup, job or uid, or all")
        };
        Selector::new(kind, peer.client, peer.pid, &self.config().host.cgroup_root)
    }

    pub fn start(&self, peer: Peer, mut request: StartRequest) -> Result<u64> {
        let selector = self.selector(peer, request.target.take())?;
        let starting = self.with_user(peer.client, |user| user.starting.clone());
        let _starting = starting.lock();
        let most = self.config().limits.sessions_per_user;
        let is_theirs = |session: &&Arc<Session>| session.context.client.uid == peer.client.uid;
        if self.running().iter().filter(is_theirs).count() >= most {
            refuse!(
                OverLimit,
                "you already have {most} sessions running (limits.sessions_per_user); stop one \
                 first"
            );
        }
        let session =
            Session::start(self.admit(peer.client)?, self.store.clone(), selector, request)?;
        tracing::info!(
            session = session.id(),
            uid = peer.client.uid,
            "tracing {}",
            printable(&session.context.origin.target)
        );
        self.sessions.lock().insert(session.id(), Arc::downgrade(&session));
        Ok(session.id())
    }

    pub fn inspect(&self, peer: Peer, target: Target) -> Result<Inspection> {
        let selector = self.selector(peer, Some(target))?;
        let spare = self.with_user(peer.client, |user| {
            let spare = user.spare_probes.upgrade().unwrap_or_default();
            user.spare_probes = Arc::downgrade(&spare);
            spare
        });
        inspect::target(&self.admit(peer.client)?, &spare, &selector)
    }

    pub fn running(&self) -> Vec<Arc<Session>> {
        let mut sessions = self.sessions.lock();
        sessions.retain(|_, session| session.strong_count() > 0);
        sessions.values().filter_map(Weak::upgrade).filter(|session| !session.has_ended()).collect()
    }

    /// A session of the client's that is running, or is just now finishing its recording.
    fn live(&self, client: Client, id: u64) -> Option<Arc<Session>> {
        self.sessions
            .lock()
            .get(&id)?
            .upgrade()
            .filter(|session| client.may_read(session.context.client.uid))
    }

    pub fn session(&self, client: Client, id: u64) -> Result<Arc<Session>> {
        match self.live(client, id).filter(|session| !session.has_ended()) {
            Some(session) => Ok(session),
            None => refuse!(
                WrongState,
                "session {} has ended; `rocprofsysctl report {id}` shows it",
                self.store.find(client, id)?.session
            ),
        }
    }

    pub fn stop(&self, client: Client, id: u64) -> Result<Report> {
        if let Some(session) = self.live(client, id) {
            session.stop("it was stopped");
        }
        self.report(client, id)
    }

    pub fn report(&self, client: Client, id: u64) -> Result<Report> {
        let (recording, running) = self.recording(client, id)?;
        Ok(analysis::report(&recording, running))
    }

    /// The recording as of now, and whether its session still runs.
    pub fn recording(&self, client: Client, id: u64) -> Result<(Recording, bool)> {
        let running = self.checkpoint(client, id)?;
        Ok((self.store.read(client, id)?, running))
    }

    pub fn file(&self, client: Client, id: u64) -> Result<File> {
        self.checkpoint(client, id)?;
        self.store.file(client, id)
    }

    fn checkpoint(&self, client: Client, id: u64) -> Result<bool> {
        let Some(session) = self.live(client, id) else { return Ok(false) };
        session
            .checkpoint()
            .context("cannot bring the recording up to date; `stop` still gives a report")?;
        Ok(!session.has_ended())
    }

    pub fn list(&self, client: Client) -> Vec<proto::Session> {
        self.store.list(client).iter().map(|stored| self.describe(client, stored)).collect()
    }

    pub fn describe_running(&self, client: Client, id: u64) -> Result<proto::Session> {
        Ok(self.describe(client, &self.store.find(client, id)?))
    }

    fn describe(&self, client: Client, stored: &Stored) -> proto::Session {
        let live = self.live(client, stored.session);
        let origin = match &live {
            Some(session) => Ok(session.context.origin.clone()),
            None => File::open(&stored.path)
                .or_else(|_| self.store.file(client, stored.session))
                .and_then(Recording::origin_of),
        };
        let running = live.as_ref().filter(|session| !session.has_ended());
        let state = match &origin {
            Err(_) => "unreadable",
            _ if running.is_some() => "running",
            _ if stored.finished || live.is_some() => "stopped",
            _ => "interrupted",
        };
        let proto::Origin { target, started_unix_ns, .. } = origin.unwrap_or_default();
        let domains = running.map(|session| session.context.domains()).unwrap_or_default();
        proto::Session {
            session: stored.session,
            uid: stored.uid,
            target,
            state: state.into(),
            started_unix_ns,
            domains,
            bytes: stored.bytes,
        }
    }

    pub fn delete(&self, client: Client, id: u64) -> Result<()> {
        if self.checkpoint(client, id)? {
            refuse!(WrongState, "session {id} is still running; `rocprofsysctl stop {id}` first");
        }
        self.store.delete(&self.store.find(client, id)?)
    }

    pub fn status(&self, client: Client) -> proto::Status {
        let config = self.config();
        proto::Status {
            version: env!("CARGO_PKG_VERSION").into(),
            host: config.host.name(),
            pid: std::process::id(),
            uptime_ns: self.started.elapsed().as_nanos() as u64,
            running_sessions: self
                .running()
                .iter()
                .filter(|session| client.may_read(session.context.client.uid))
                .count() as u32,
            stored_bytes: self.store.list(client).iter().map(|stored| stored.bytes).sum(),
            user_cap_bytes: config.limits.recordings_per_user.0,
        }
    }

    /// Finishes every recording, and returns once no probe is left.
    pub fn shut_down(&self) {
        let sessions = Vec::from_iter(self.sessions.lock().values().filter_map(Weak::upgrade));
        sessions.iter().for_each(|session| session.stop("the daemon shut down"));
        janitor::wait_until_idle();
    }
}
