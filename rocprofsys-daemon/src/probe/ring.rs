//! Reading a ring buffer, and sleeping until it is worth reading.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};

pub struct Ring(pub(super) RingBuf<MapData>);

impl Ring {
    /// Passes on records until none is left or `most` have been read. True if none is left.
    pub fn drain(&mut self, most: usize, mut take: impl FnMut(&[u8])) -> bool {
        (0..most).any(|_| self.0.next().map(|record| take(&record)).is_none())
    }
}

/// Wakes a worker when a probe asks for it, when another thread rings, or after a time.
pub struct Doorbell {
    epoll: OwnedFd,
    button: OwnedFd,
}

impl Doorbell {
    pub fn new(ring: Option<&Ring>) -> Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let button = eventfd(0, EventfdFlags::CLOEXEC)?;
        // Edge-triggered: a ring is readable whenever it holds anything, which is nearly always.
        for source in ring.map(|ring| ring.0.as_fd()).into_iter().chain([button.as_fd()]) {
            epoll::add(&epoll, source, EventData::new_u64(0), EventFlags::IN | EventFlags::ET)?;
        }
        Ok(Self { epoll, button })
    }

    pub fn ring(&self) {
        let _ = rustix::io::write(&self.button, &1u64.to_ne_bytes());
    }

    pub fn wait(&self, most: Duration) {
        let mut events = [std::mem::MaybeUninit::uninit(); 2];
        // An interruption only brings the next round forward.
        let _ = epoll::wait(&self.epoll, &mut events, Timespec::try_from(most).ok().as_ref());
    }
}
