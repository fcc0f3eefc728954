//! The Rust twin of `contend.h`.

use std::hint::black_box;
use std::io::stdin;
use std::sync::{Barrier, Mutex};
use std::time::{Duration, Instant};

const ROUNDS: usize = 10;
static QUEUE_LOCK: Mutex<()> = Mutex::new(());
static TURN: Barrier = Barrier::new(2);

#[inline(never)]
fn hold_lock() {
    let guard = QUEUE_LOCK.lock();
    TURN.wait();
    std::thread::sleep(Duration::from_millis(30));
    drop(guard);
    black_box(());
}

#[inline(never)]
fn wait_for_lock() -> Duration {
    let start = Instant::now();
    let _guard = QUEUE_LOCK.lock();
    start.elapsed()
}

fn main() {
    println!("ready");
    stdin().lines().next();
    let holder = std::thread::spawn(|| {
        for _ in 0..ROUNDS {
            hold_lock();
            TURN.wait();
        }
        std::fs::read_link("/proc/thread-self").unwrap()
    });
    let waited: Duration = (0..ROUNDS).map(|_| (TURN.wait(), wait_for_lock(), TURN.wait()).1).sum();
    let (holder, ns) = (holder.join().unwrap(), waited.as_nanos());
    let (tid, lock) = (holder.file_name().unwrap().display(), &raw const QUEUE_LOCK);
    println!(r#"{{"waited_ns": {ns}, "holder": {tid}, "address": "{lock:p}"}}"#);
    stdin().lines().count();
}
