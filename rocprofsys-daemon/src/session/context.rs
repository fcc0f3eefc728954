//! What a session's workers share, and how they report to the recording.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use rocprofsys_common::access::Client;
use rocprofsys_common::filter::domain;
use rocprofsys_proto::{Coverage, Facts, Function, Gap, Origin, Selected};

use super::budget::Meter;
use super::members::Members;
use super::namer::{Question, Questions, Wanted};
use super::watchers::Watchers;
use crate::catalog::{Catalog, Selection};
use crate::config::Config;
use crate::probe::{Probes, now};
use crate::recording::Event;
use crate::target::Library;
use crate::text::printable;

const MAX_GAPS: usize = 10_000;
const MAX_NOTES: usize = 1_000;

pub struct Context {
    pub origin: Origin,
    pub client: Client,
    pub config: Arc<Config>,
    pub library: Arc<Library>,
    pub catalog: Arc<Mutex<Catalog>>,
    /// The functions whose first argument is a lock.
    pub lock_functions: Range<u16>,
    pub members: Members,
    /// Not yet written.
    pub facts: Mutex<Facts>,
    pub questions: Mutex<Questions>,
    /// Unwound CPU samples, as events, on their way to the recorder.
    pub samples: Mutex<Vec<u64>>,
    pub meter: Mutex<Meter>,
    pub watchers: Watchers,
    pub probes: Probes,
    said: Mutex<Said>,
}

/// What the recording already has.
#[derive(Default)]
struct Said {
    notes: HashSet<String>,
    coverage: HashMap<String, Coverage>,
    gaps: usize,
    domains: Vec<String>,
}

impl Context {
    pub fn new(
        origin: Origin,
        client: Client,
        config: Arc<Config>,
        library: Arc<Library>,
        catalog: Catalog,
        probes: Probes,
    ) -> Self {
        let first_of = |id| {
            catalog.functions().iter().take_while(|function| function.domain_id < id).count() as u16
        };
        let lock_functions = first_of(domain::MUTEX)..first_of(domain::NUMA);

        Self {
            origin,
            client,
            config,
            library,
            catalog: Arc::new(Mutex::new(catalog)),
            lock_functions,
            members: Default::default(),
            facts: Default::default(),
            questions: Default::default(),
            samples: Default::default(),
            meter: Default::default(),
            watchers: Default::default(),
            probes,
            said: Default::default(),
        }
    }

    /// Says, once, that something was not measured.
    pub fn note(&self, text: String) {
        let mut said = self.said.lock();
        let text = if said.notes.len() < MAX_NOTES {
            text
        } else {
            format!("There were more than {MAX_NOTES} such notes.")
        };
        if said.notes.insert(text.clone()) {
            tracing::info!(session = self.origin.session, "{}", printable(&text));
            self.facts.lock().notes.insert(text.clone(), text);
        }
    }

    /// Lets the session go on without a feature that failed, and says what that costs.
    pub fn optional(&self, cost: &str, outcome: Result<()>) -> bool {
        outcome.map_err(|error| self.note(format!("{cost}: {error:#}."))).is_ok()
    }

    pub fn gap(&self, pid: u32, start_ns: u64, end_ns: Option<u64>, reason: String) {
        let gaps = {
            let mut said = self.said.lock();
            said.gaps += 1;
            said.gaps
        };
        match gaps.checked_sub(MAX_GAPS + 1) {
            None => self.facts.lock().gaps.push(Gap { pid, start_ns, end_ns, reason }),
            Some(more) => {
                let note = format!("{} more gaps are not listed.", more + 1);
                self.facts.lock().notes.insert("gaps".into(), note);
            }
        }
    }

    pub fn cover(&self, index: u16, function: &Function, coverage: Coverage) {
        let key = format!("{} {}", coverage.function, coverage.library);
        if self.said.lock().coverage.insert(key.clone(), coverage.clone()).as_ref()
            != Some(&coverage)
        {
            let mut facts = self.facts.lock();
            facts.functions.insert(index.into(), function.clone());
            facts.coverage.insert(key, coverage);
        }
    }

    pub fn is_covered(&self, function: &str) -> bool {
        self.said
            .lock()
            .coverage
            .values()
            .any(|coverage| coverage.function == function && coverage.status != "none")
    }

    pub fn record_selection(&self, selection: &Selection) {
        let catalog = self.catalog.lock();
        let domains = selection.names(&catalog);
        self.said.lock().domains = domains.clone();
        let selected = (0..)
            .zip(catalog.functions())
            .filter(|(_, f)| selection.filter.passes(f.domain_id, f.opcode));
        let mut facts = self.facts.lock();
        facts.functions.extend(selected.map(|(index, function)| (index, function.clone())));
        facts.selections.push(Selected { time: now(), domains });
    }

    pub fn domains(&self) -> Vec<String> {
        self.said.lock().domains.clone()
    }

    pub fn want(&self, pid: u32, time: u64, address: u64, wanted: Wanted) {
        if address != 0 {
            self.questions.lock().addresses.push(Question { pid, time, address, wanted });
        }
    }

    /// A probe cannot fault a page in, and a string constant may never have been read.
    pub fn want_text(&self, call: Event) {
        let function = usize::from(call.header.code);
        let position = self
            .catalog
            .lock()
            .functions()
            .get(function)
            .and_then(|f| f.parameters.iter().position(|p| p.r#type == "text"));
        if let Some(position) = position {
            self.want(call.header.pid, call.header.time, call.argument(position), Wanted::Text);
        }
    }
}
