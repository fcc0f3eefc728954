//! Closing probes off the request path, since each close may wait for RCU.

use std::sync::LazyLock;
use std::sync::mpsc::{Sender, channel};

static QUEUE: LazyLock<Sender<Box<dyn Send>>> = LazyLock::new(|| {
    let (sender, receiver) = channel();
    std::thread::spawn(move || receiver.into_iter().for_each(drop));
    sender
});

pub fn drop_later(things: impl Send + 'static) {
    // The receiver never ends.
    let _ = QUEUE.send(Box::new(things));
}

/// Returns once all that was handed over has been closed.
pub fn wait_until_idle() {
    let (marker, dropped) = channel::<()>();
    drop_later(marker);
    let _ = dropped.recv();
}
