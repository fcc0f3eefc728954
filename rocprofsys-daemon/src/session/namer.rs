//! The worker that puts names to addresses, so that a recording needs no files beside it.

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;
use rocprofsys_proto::{Name, PythonShare};

use super::Context;
use crate::analysis::primitive::GIL_VARIABLE;
use crate::probe::now;
use crate::target::names::{InFile, Names};
use crate::target::python::Interpreter;
use crate::text::from_c_string;

/// The other workers have done with an exited process well within this time.
const EXITED_GRACE: u64 = 3_000_000_000;
const MAX_INTERPRETERS: usize = 16;
const MAX_TEXTS: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    Variable,
    Function,
    /// A return address.
    Caller,
    /// A string that was not paged in when the probe looked.
    Text,
}

pub struct Question {
    pub pid: u32,
    pub time: u64,
    pub address: u64,
    pub wanted: Wanted,
}

#[derive(Default)]
pub struct Questions {
    pub locations: Vec<(u32, InFile)>,
    pub addresses: Vec<Question>,
}

#[derive(Default)]
pub struct Namer {
    /// The processes whose GIL has been waited for. `None` once reading one has failed.
    interpreters: BTreeMap<u32, Option<Interpreter>>,
    gil_holders: HashMap<PythonShare, u64>,
    texts: HashSet<(u32, u64)>,
}

impl Namer {
    pub fn step(&mut self, context: &Context) {
        let start = now();
        let Questions { locations, addresses } = std::mem::take(&mut *context.questions.lock());
        let mut names = Names::new(&context.library);
        let (ids, places): (Vec<_>, Vec<_>) = locations.into_iter().unzip();
        let found = names.of_code(&places);
        context.facts.lock().locations.extend(ids.into_iter().zip(found));

        for pid in addresses.iter().map(|question| question.pid).unique() {
            let _ = context.members.refresh(pid, &context.library, false);
        }
        let (texts, addresses): (Vec<_>, Vec<_>) =
            addresses.into_iter().partition(|question| question.wanted == Wanted::Text);
        let located = addresses.iter().filter_map(|question| {
            let address = question.address - u64::from(question.wanted == Wanted::Caller);
            Some((
                question,
                Some(context.members.space_at(question.pid, question.time).locate(address)?),
            ))
        });
        let (data, code): (Vec<_>, Vec<_>) =
            located.partition(|(question, _)| question.wanted == Wanted::Variable);
        let (data, code): ((Vec<_>, Vec<_>), (Vec<_>, Vec<_>)) =
            (data.into_iter().unzip(), code.into_iter().unzip());
        let name = |question: &Question, symbol| Name {
            pid: question.pid,
            address: question.address,
            symbol,
            ..Name::default()
        };

        let variables = data.0.into_iter().zip(names.of_data(&data.1));
        let mut found = variables
            .filter_map(|(question, found)| {
                found.map(|(symbol, offset)| Name { offset, ..name(question, symbol) })
            })
            .collect_vec();
        for gil in found.iter().filter(|variable| variable.symbol == GIL_VARIABLE) {
            if self.interpreters.len() < MAX_INTERPRETERS {
                self.interpreters.entry(gil.pid).or_insert_with(|| {
                    Interpreter::open(
                        context.members.process(gil.pid)?,
                        &context.config.limits,
                        true,
                    )
                    .ok()
                });
            }
        }
        for (question, mut location) in code.0.into_iter().zip(names.of_code(&code.1)) {
            let frame = if question.wanted == Wanted::Caller {
                location.frames.drain(..).next()
            } else {
                location.frames.pop()
            };
            found.extend(
                frame.map(|frame| Name { source: frame.source, ..name(question, frame.function) }),
            );
        }
        for question in &texts {
            if self.texts.len() < MAX_TEXTS && self.texts.insert((question.pid, question.address)) {
                let process = context.members.process(question.pid);
                let bytes = process.and_then(|process| process.read(question.address, 255));
                found.extend(bytes.map(|bytes| name(question, from_c_string(&bytes))));
            }
        }
        context.facts.lock().names.extend(found);
        names.failures.into_iter().for_each(|failure| context.note(failure));
        context.members.forget_exited_before(start.saturating_sub(EXITED_GRACE));
    }

    /// The native stack of a GIL's holder shows only the interpreter, so ask what Python it runs.
    pub fn sample_gil_holders(&mut self, context: &Context) {
        self.interpreters.retain(|&pid, _| context.members.process(pid).is_some());
        for (&pid, slot) in &mut self.interpreters {
            match slot.as_mut().map(Interpreter::threads) {
                Some(Ok(holders)) => {
                    for holder in holders {
                        let (stack, sources) = holder.frames.into_iter().unzip();
                        let share = PythonShare {
                            pid,
                            handle: holder.handle,
                            thread: holder.name,
                            stack,
                            sources,
                            samples: 0,
                        };
                        *self.gil_holders.entry(share).or_default() += 1;
                    }
                }
                Some(Err(error)) if error.is::<crate::target::helper::Broken>() => *slot = None,
                _ => {}
            }
        }
        let shares =
            self.gil_holders.drain().map(|(share, samples)| PythonShare { samples, ..share });
        context.facts.lock().gil_holders.extend(shares);
    }
}
