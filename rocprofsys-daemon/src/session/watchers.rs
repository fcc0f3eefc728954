//! Live streams of a session's events. A slow watcher loses only its own, and is told how many.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::mpsc::{Receiver, Sender, channel};

use crate::recording::{Event, events_in};

const QUEUED_BATCHES: usize = 64;
pub const MAX_WATCHERS: usize = 16;

/// Whether a watcher wants an event.
pub type Wants = Arc<dyn Fn(Event) -> bool + Send + Sync>;

struct Watcher {
    sender: Sender<Arc<Vec<u64>>>,
    wants: Wants,
    dropped: Arc<AtomicU64>,
}

pub struct Subscription {
    /// Whole batches, not yet filtered. It closes when the session ends.
    pub batches: Receiver<Arc<Vec<u64>>>,
    pub dropped: Arc<AtomicU64>,
    pub lost: Arc<AtomicU64>,
}

pub struct Watchers {
    /// `None` once the session has ended.
    all: Mutex<Option<Vec<Watcher>>>,
    lost: Arc<AtomicU64>,
}

impl Default for Watchers {
    fn default() -> Self {
        Self { all: Mutex::new(Some(Vec::new())), lost: Arc::default() }
    }
}

impl Watchers {
    pub fn subscribe(&self, wants: Wants) -> Option<Subscription> {
        let (sender, batches) = channel(QUEUED_BATCHES);
        let dropped = Arc::<AtomicU64>::default();
        let mut all = self.all.lock();
        let all = all.as_mut()?;
        all.retain(|watcher| !watcher.sender.is_closed());
        (all.len() < MAX_WATCHERS).then(|| {
            all.push(Watcher { sender, wants, dropped: dropped.clone() });
            Subscription { batches, dropped, lost: self.lost.clone() }
        })
    }

    pub fn offer(&self, batch: Vec<u64>) {
        let batch = Arc::new(batch);
        for watcher in self.all.lock().iter().flatten().filter(|_| !batch.is_empty()) {
            if let Err(TrySendError::Full(batch)) = watcher.sender.try_send(batch.clone()) {
                let wanted = events_in(&batch).filter(|&event| (watcher.wants)(event)).count();
                watcher.dropped.fetch_add(wanted as u64, Ordering::Relaxed);
            }
        }
    }

    pub fn set_lost(&self, lost: u64) {
        self.lost.store(lost, Ordering::Relaxed);
    }

    pub fn close(&self) {
        self.all.lock().take();
    }
}
