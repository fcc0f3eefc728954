//! One watcher's stream: the session's events, through the watcher's own filter.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use rocprofsys_proto::{Function, WatchBatch};

use super::service::Stream;
use crate::analysis::describe::{Glossary, Narrator, kernel_domain};
use crate::catalog::Selection;
use crate::recording::{Event, events_in};
use crate::refusal::refuse;
use crate::session::Context;
use crate::session::watchers::{MAX_WATCHERS, Wants};

/// A live event comes before its addresses have names.
struct Live {
    started: u64,
    functions: Vec<Function>,
}

impl Glossary for Live {
    fn started(&self) -> u64 {
        self.started
    }

    fn function(&self, code: u16) -> Option<&Function> {
        self.functions.get(usize::from(code))
    }

    fn name(&self, _: u32, _: u64) -> Option<&str> {
        None
    }
}

pub fn stream(context: &Context, domains: &[String]) -> Result<Stream<WatchBatch>> {
    let catalog = context.catalog.clone();
    let filter = (!domains.is_empty())
        .then(|| Selection::parse(&mut catalog.lock(), domains))
        .transpose()?
        .map(|selection| selection.filter);
    let wants: Wants = Arc::new(move |event: Event| match (&filter, kernel_domain(event)) {
        (None, _) => true,
        (Some(filter), Some((domain, _))) => filter.has_domain(domain),
        (Some(filter), None) => catalog
            .lock()
            .functions()
            .get(usize::from(event.header.code))
            .is_some_and(|f| filter.passes(f.domain_id, f.opcode)),
    });
    let Some(mut subscription) = context.watchers.subscribe(wants.clone()) else {
        refuse!(OverLimit, "the session has ended, or already has {MAX_WATCHERS} watchers");
    };
    let catalog = context.catalog.clone();
    let mut live = Live { started: context.origin.started, functions: Vec::new() };
    let (sender, receiver) = tokio::sync::mpsc::channel(2);
    tokio::spawn(async move {
        let mut narrator = Narrator::default();
        let mut told_lost = 0;
        loop {
            let raw = tokio::select! {
                raw = subscription.batches.recv() => raw,
                () = sender.closed() => return,
            };
            let dropped = subscription.dropped.swap(0, Ordering::Relaxed);
            let lost = subscription.lost.load(Ordering::Relaxed);
            let mut batch = WatchBatch { events: Vec::new(), dropped, lost };
            let known = live.functions.len();
            live.functions.extend_from_slice(&catalog.lock().functions()[known..]);
            for event in events_in(raw.as_deref().map_or(&[], Vec::as_slice)) {
                narrator.tell(&live, event, &*wants, |described| batch.events.push(described));
            }
            let is_news = !batch.events.is_empty()
                || dropped > 0
                || std::mem::replace(&mut told_lost, lost) != lost;
            if is_news && sender.send(Ok(batch)).await.is_err() || raw.is_none() {
                return;
            }
        }
    });
    Ok(receiver.into())
}
