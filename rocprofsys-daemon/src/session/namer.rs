//! The worker that puts names to addresses, so that a recording needs no files beside it.

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;
use rocprofsys_proto::{Location, Name, PythonShare};

use super::Context;
use crate::analysis::primitive::GIL_VARIABLE;
use crate::probe::now;
use crate::target::elf::{HOLDING_FRAME, SPIN_FRAME};
use crate::target::helper::Broken;
use crate::target::names::{InFile, Names};
use crate::target::python::Interpreter;
use crate::text::from_c_string;

/// The other workers have done with an exited process well within this time.
const EXITED_GRACE: u64 = 3_000_000_000;
const MAX_INTERPRETERS: usize = 16;
const MAX_TEXTS: usize = 1 << 16;
const MAX_TEXT_BYTES: usize = 255;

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

impl Question {
    /// A return address lies just past its call.
    fn locate(&self, context: &Context) -> InFile {
        let address = self.address - u64::from(self.wanted == Wanted::Caller);
        context.members.space_at(self.pid, self.time).locate(address)
    }

    fn answer(&self, symbol: String) -> Name {
        Name { pid: self.pid, address: self.address, symbol, ..Name::default() }
    }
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
        let asking = |kinds: &[Wanted]| {
            addresses.iter().filter(|question| kinds.contains(&question.wanted)).collect_vec()
        };
        let mut found = variables(context, &mut names, &asking(&[Wanted::Variable]));
        for gil in found.iter().filter(|variable| variable.symbol == GIL_VARIABLE) {
            self.open_interpreter(context, gil.pid);
        }
        found.extend(functions(context, &mut names, &asking(&[Wanted::Function, Wanted::Caller])));
        found.extend(asking(&[Wanted::Text]).into_iter().filter_map(|own| self.text(context, own)));
        context.facts.lock().names.extend(found);
        names.failures.into_iter().for_each(|failure| context.note(failure));
        context.members.forget_exited_before(start.saturating_sub(EXITED_GRACE));
    }

    fn text(&mut self, context: &Context, question: &Question) -> Option<Name> {
        if self.texts.len() >= MAX_TEXTS || !self.texts.insert((question.pid, question.address)) {
            return None;
        }
        let bytes =
            context.members.process(question.pid)?.read(question.address, MAX_TEXT_BYTES)?;
        Some(question.answer(from_c_string(&bytes)))
    }

    fn open_interpreter(&mut self, context: &Context, pid: u32) {
        if self.interpreters.len() < MAX_INTERPRETERS {
            let open = || {
                Interpreter::open(context.members.process(pid)?, &context.config.limits, true).ok()
            };
            self.interpreters.entry(pid).or_insert_with(open);
        }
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
                Some(Err(error)) if error.is::<Broken>() => *slot = None,
                _ => {}
            }
        }
        let shares =
            self.gil_holders.drain().map(|(share, samples)| PythonShare { samples, ..share });
        context.facts.lock().gil_holders.extend(shares);
    }
}

fn variables(context: &Context, names: &mut Names, questions: &[&Question]) -> Vec<Name> {
    let found = names.of_data(&questions.iter().map(|own| own.locate(context)).collect_vec());
    let answer = |(question, found): (&&Question, Option<_>)| {
        found.map(|(symbol, offset)| Name { offset, ..question.answer(symbol) })
    };
    questions.iter().zip(found).filter_map(answer).collect()
}

/// A caller is named by its innermost inlined function, and a start routine by the real one.
fn functions(context: &Context, names: &mut Names, questions: &[&Question]) -> Vec<Name> {
    let located = questions.iter().map(|own| (own, own.locate(context)));
    let (questions, places): (Vec<_>, Vec<_>) =
        located.filter(|(_, place)| place.is_some()).unzip();
    let answer = |(question, location): (&&Question, Location)| {
        let frames = location.frames.into_iter();
        let mut frames =
            frames.filter(|own| ![SPIN_FRAME, HOLDING_FRAME].contains(&&*own.function));
        let frame =
            if question.wanted == Wanted::Caller { frames.next() } else { frames.next_back() }?;
        Some(Name { source: frame.source, ..question.answer(frame.function) })
    };
    questions.into_iter().zip(names.of_code(&places)).filter_map(answer).collect()
}
