//! Progress bars. They go to standard error, and only if that is a terminal.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub fn bar(activity: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} [{bar:40}] {percent}%, {elapsed}")
        .expect("a valid template");
    ProgressBar::new(1)
        .with_style(style.progress_chars("=> "))
        .with_message(activity)
        .with_finish(ProgressFinish::AndClear)
}

/// For [`Recording::on_progress`](crate::recording::Recording::on_progress).
pub fn of_reading() -> impl Fn(usize, usize) {
    let bar = bar("reading");
    move |done, all| {
        bar.set_length(all as u64);
        bar.set_position(done as u64);
    }
}

/// Shows a timed session passing. It never returns: race it against what is awaited.
pub async fn show_time(duration: Option<Duration>) -> std::convert::Infallible {
    if let Some(duration) = duration {
        let bar = bar("tracing");
        let start = Instant::now();
        bar.set_length(duration.as_millis() as u64);
        while start.elapsed() < duration {
            bar.set_position(start.elapsed().as_millis() as u64);
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
    std::future::pending().await
}
