//! A running session: its probes, and four workers that turn what they see into a recording.
//!
//! Each worker has its own thread, so that slow symbols never delay a probe and neither delays
//! the events.

mod attacher;
mod budget;
mod context;
mod enrol;
mod follower;
pub mod inspect;
mod members;
pub mod monitor;
mod namer;
mod pace;
mod planner;
mod recorder;
pub mod store;
mod threads;
mod unwinder;
pub mod watchers;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use budget::Budget;
pub use context::Context;
use follower::Follower;
use namer::Namer;
use parking_lot::Mutex;
use recorder::Recorder;
use rocprofsys_common::access::Client;
use rocprofsys_common::filter::{Filter, domain};
use rocprofsys_common::task::{Task, state};
use rocprofsys_proto::{Inspection, Origin, StartRequest};
use store::Store;
use unwinder::Unwinder;

use crate::agent;
use crate::catalog::{Catalog, Selection};
use crate::config::Config;
use crate::probe::{Doorbell, Probes, Purpose, now};
use crate::refusal::refuse;
use crate::target::{Library, Selector, give_way, usable_cpus};

/// How often threads are listed and the recording is brought up to date, in nanoseconds.
const TICK: u64 = 400_000_000;
/// Over all of this daemon's sessions.
pub static LOST_EVENTS: AtomicU64 = AtomicU64::new(0);
/// Each wake-up of a worker may take a CPU from the target. A ring that fills wakes its own early.
const PAUSE: Duration = Duration::from_millis(100);
const UNWINDER_PAUSE: Duration = Duration::from_millis(200);
const STUCK: Duration = Duration::from_secs(5);
const MAX_PROGRESS_POINTS: usize = 16;

/// Who asks, and the daemon's resources for them.
#[derive(Clone)]
pub struct Requester {
    pub client: Client,
    pub config: Arc<Config>,
    pub library: Arc<Library>,
}

struct Worker<T> {
    state: Mutex<T>,
    doorbell: Doorbell,
}

impl<T> Worker<T> {
    fn new(state: T, doorbell: Doorbell) -> Self {
        Self { state: Mutex::new(state), doorbell }
    }
}

pub struct Session {
    follower: Worker<Follower>,
    recorder: Worker<Recorder>,
    unwinder: Worker<Unwinder>,
    namer: Worker<Namer>,
    pub context: Context,
    store: Arc<Store>,
    causal: bool,
    progress: Vec<u32>,
    deadline: u64,
    ended: AtomicBool,
    /// Held while the workers are being brought up to date, one after another.
    settling: Mutex<()>,
}

impl Session {
    /// Returns once the probes are live.
    pub fn start(
        requester: Requester,
        store: Arc<Store>,
        selector: Selector,
        request: StartRequest,
    ) -> Result<Arc<Self>> {
        let Requester { client, config, library } = requester;
        let mut catalog = Catalog::new(&config.domains)?;
        let progress = validate(&request, &mut catalog)?;
        let selection = Selection::parse(&mut catalog, &request.domains)?
            .complete(request.causal, &progress)?;
        store.check_room(client.uid, config.limits.recordings_per_user)?;

        let purpose = Purpose::Session {
            ring_bytes: config.session.ring.0 as u32,
            threads: config.limits.threads_per_session,
            samples: selection.filter.has_domain(domain::SAMPLE),
        };
        let (probes, rings) = Probes::load(client, purpose)?;
        let started = now();
        let enrolled = enrol::target(&probes, &selector)?;
        if enrolled.tasks.len() > config.limits.threads_per_session as usize {
            refuse!(
                OverLimit,
                "{selector} has {} threads, more than limits.threads_per_session",
                enrolled.tasks.len()
            );
        }
        let percent = request.budget_percent.unwrap_or(config.session.budget_percent);
        let binds_named = request.budget_percent.is_some() || selector.is_whole_host();
        let mut origin = Origin {
            budget_percent: (selection.is_default || binds_named).then_some(percent),
            cpus: usable_cpus(enrolled.tasks.iter().map(|task| task.tid)),
            ..origin(&config, client, &selector, &request, started)?
        };
        let (writer, user_bytes) = store.create(&mut origin)?;
        let duration = request.duration_ns.unwrap_or(config.session.duration.as_nanos() as u64);
        let context = Context::new(origin, client, config, library, catalog, probes);
        if enrolled.denied > 0 {
            context.note(format!(
                "{} of the target's processes are not yours to trace.",
                enrolled.denied
            ));
        }
        let [notices, events, stacks] =
            [&rings.notices, &rings.events, &rings.stacks].map(|ring| Doorbell::new(Some(ring)));
        let follower = Follower::new(
            &context,
            rings.notices,
            selector,
            selection,
            request.progress.clone(),
            Budget::new(percent, binds_named),
        );
        let session = Arc::new(Self {
            follower: Worker::new(follower, notices?),
            recorder: Worker::new(Recorder::new(rings.events, writer, user_bytes), events?),
            unwinder: Worker::new(Unwinder::new(rings.stacks), stacks?),
            namer: Worker::new(Namer::default(), Doorbell::new(None)?),
            context,
            store,
            causal: request.causal,
            progress,
            deadline: started.saturating_add(duration),
            ended: AtomicBool::new(false),
            settling: Mutex::new(()),
        });
        session.begin(&request).inspect_err(|_| session.abandon())?;
        Ok(session)
    }

    fn begin(self: &Arc<Self>, request: &StartRequest) -> Result<()> {
        self.spawn(
            "recorder",
            |session| &session.recorder,
            |recorder, context| recorder.step(context).map(|()| PAUSE),
        )?;
        self.follower.state.lock().select(&self.context, None)?;
        if let Some(missing) =
            request.progress.iter().find(|name| !request.launched && !self.context.is_covered(name))
        {
            refuse!(
                NotFound,
                "the target has no function {missing:?} that can be probed; it may be inlined or \
                 stripped"
            );
        }
        self.spawn("follower", |session| &session.follower, Follower::step)?;
        self.spawn(
            "unwinder",
            |session| &session.unwinder,
            |unwinder, context| {
                unwinder.step(context);
                Ok(UNWINDER_PAUSE)
            },
        )?;
        self.spawn(
            "namer",
            |session| &session.namer,
            |namer, context| {
                namer.step(context);
                namer.sample_gil_holders(context);
                Ok(PAUSE)
            },
        )
    }

    fn spawn<T: 'static>(
        self: &Arc<Self>,
        name: &str,
        worker: fn(&Self) -> &Worker<T>,
        step: fn(&mut T, &Context) -> Result<Duration>,
    ) -> Result<()> {
        let session = self.clone();
        let is_follower = name == "follower";
        let work = move || {
            let Worker { state, doorbell } = worker(&session);
            if !is_follower {
                give_way();
            }
            loop {
                let mut state = state.lock();
                if session.has_ended() {
                    return;
                }
                let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                    step(&mut state, &session.context)
                }));
                drop(state);
                let ending = is_follower.then(|| session.follower.state.lock().ending()).flatten();
                let left = Duration::from_nanos(session.deadline.saturating_sub(now()));
                match outcome.unwrap_or_else(|_| Err(anyhow::anyhow!("a worker panicked"))) {
                    Err(error) => return session.stop(&format!("it failed: {error:#}")),
                    Ok(_) if let Some(reason) = ending => return session.stop(reason),
                    Ok(_) if is_follower && left.is_zero() => {
                        return session.stop("its duration passed");
                    }
                    Ok(pause) => doorbell.wait(if is_follower { pause.min(left) } else { pause }),
                }
            }
        };
        Ok(std::thread::Builder::new().name(name.into()).spawn(work).map(drop)?)
    }

    pub fn id(&self) -> u64 {
        self.context.origin.session
    }

    pub fn has_ended(&self) -> bool {
        self.ended.load(Ordering::SeqCst)
    }

    pub fn set(&self, domains: &[String]) -> Result<()> {
        let selection = Selection::parse(&mut self.context.catalog.lock(), domains)?
            .complete(self.causal, &self.progress)?;
        self.with_follower(|follower| follower.select(&self.context, Some(selection)))?
    }

    pub fn sync(&self, last: bool) -> Result<()> {
        self.with_follower(|follower| follower.sync(&self.context, last))
    }

    fn with_follower<T>(&self, act: impl FnOnce(&mut Follower) -> T) -> Result<T> {
        let _settling = self.settling.lock();
        if self.has_ended() {
            refuse!(WrongState, "session {} has ended; start a new one", self.id());
        }
        Ok(act(&mut self.follower.state.lock()))
    }

    /// Brings the recording up to now, or waits for it to be finished.
    pub fn checkpoint(&self) -> Result<()> {
        let _settling = self.settling.lock();
        if !self.has_ended() {
            let tasks = self.follower.state.lock().refresh(&self.context)?;
            self.settle(&tasks);
            self.recorder.state.lock().flush(&self.context)?;
        }
        Ok(())
    }

    /// Ends the session and finishes its recording. The probes are detached in the background.
    pub fn stop(&self, reason: &str) {
        let _settling = self.settling.lock();
        if self.has_ended() {
            return;
        }
        let context = &self.context;
        let mut follower = self.follower.state.try_lock_for(STUCK).unwrap_or_else(|| {
            // It is waiting for one of the target's files. The target must not wait with it.
            context
                .note("The session stopped late, so its threads' last times are missing.".into());
            context.optional("The probes ran on", context.probes.silence());
            self.follower.state.lock()
        });
        self.recorder.state.lock().drain(context);
        let tasks = follower.refresh(context).map_err(|error| {
            context.note(format!("The last thread times are missing: {error:#}."))
        });
        context.optional(
            "Events may run past the end",
            context.probes.steer(|control| control.filter = Filter::new(0)),
        );
        context.optional("Waits may run past the end", context.probes.watch_scheduler(false));
        self.settle(&tasks.unwrap_or_default());
        self.end(&mut follower);
        if let skipped @ 1.. = context.probes.skipped_runs() {
            context.note(format!(
                "The kernel skipped a probe {skipped} times, because another was running."
            ));
        }
        let mut recorder = self.recorder.state.lock();
        recorder.drain(context);
        context.facts.lock().end_reason = reason.into();
        self.store.finish(self.id(), self.context.client.uid, recorder.finish(context));
        context.watchers.close();
        tracing::info!(session = self.id(), "ended: {reason}");
    }

    /// Undoes a start that failed.
    fn abandon(&self) {
        self.end(&mut self.follower.state.lock());
        let _recorder = self.recorder.state.lock();
        self.store.discard(self.id(), self.context.client.uid);
    }

    fn end(&self, follower: &mut Follower) {
        self.ended.store(true, Ordering::SeqCst);
        self.context
            .optional("The probes ran on until they were detached", self.context.probes.silence());
        follower.detach();
        self.follower.doorbell.ring();
        self.recorder.doorbell.ring();
        self.unwinder.doorbell.ring();
        self.namer.doorbell.ring();
    }

    /// Has each worker catch up with the one before it.
    fn settle(&self, tasks: &[Task]) {
        let context = &self.context;
        self.unwinder.state.lock().step(context);
        self.recorder.state.lock().drain(context);
        self.namer.state.lock().step(context);
        // A wait that began before the session has no stack, and a long one may be a hang.
        let is_stuck = |task: &Task| {
            state::is_futex(task.clock.state)
                && (task.clock.place == 0 || task.clock.since + TICK < task.time)
        };
        let wanted =
            context.domains().iter().any(|name| name == "wait") && tasks.iter().any(is_stuck);
        let snapshot = if wanted { inspect::sleepers(context) } else { Ok(Inspection::default()) };
        context.optional(
            "Waits still in progress have no stacks",
            snapshot.map(|snapshot| context.facts.lock().snapshots.push(snapshot)),
        );
    }
}

fn origin(
    config: &Config,
    client: Client,
    selector: &Selector,
    request: &StartRequest,
    started: u64,
) -> Result<Origin> {
    Ok(Origin {
        uid: client.uid,
        host: config.host.name(),
        target: selector.to_string(),
        started,
        started_unix_ns: SystemTime::UNIX_EPOCH.elapsed()?.as_nanos() as u64 - (now() - started),
        agents: agent::of_host(&config.host.sysfs, |_| false).unwrap_or_default().agents,
        launched: request.launched,
        progress: request.progress.clone(),
        sample_period_ns: 1_000_000_000 / config.session.sample_hz,
        ..Origin::default()
    })
}

/// Gives the opcodes of the progress functions.
fn validate(request: &StartRequest, catalog: &mut Catalog) -> Result<Vec<u32>> {
    if request.duration_ns == Some(0) {
        refuse!(Invalid, "the duration must be more than 0");
    }
    if request.budget_percent.is_some_and(|percent| !(percent > 0.0 && percent <= 100.0)) {
        refuse!(Invalid, "the budget must be more than 0% and at most 100%");
    }
    if request.progress.len() > MAX_PROGRESS_POINTS {
        refuse!(OverLimit, "a session takes at most {MAX_PROGRESS_POINTS} progress functions");
    }
    let opcode = |name: &String| {
        catalog.intern(domain::MARKER, name).map(|index| catalog.functions()[index].opcode)
    };
    request.progress.iter().map(opcode).collect()
}
