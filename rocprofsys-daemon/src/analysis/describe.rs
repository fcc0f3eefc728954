//! Events as people and scripts read them.

use rocprofsys_common::event::{INPUT_WORDS, flag, kind};
use rocprofsys_common::filter::domain;
use rocprofsys_common::task::state;
use rocprofsys_proto::{self as proto, Argument, Function};

use super::index::Index;
use super::pairing::Pairing;
use crate::catalog::values;
use crate::recording::Event;
use crate::text::hex;

/// What describing an event needs: from a recording, or from a session that is still running.
pub trait Glossary {
    fn started(&self) -> u64;
    fn function(&self, code: u16) -> Option<&Function>;
    /// The symbol or string at an address.
    fn name(&self, pid: u32, address: u64) -> Option<&str>;
}

impl Glossary for Index<'_> {
    fn started(&self) -> u64 {
        self.origin.started
    }

    fn function(&self, code: u16) -> Option<&Function> {
        self.function(code)
    }

    fn name(&self, pid: u32, address: u64) -> Option<&str> {
        self.name(pid, address).map(|name| name.symbol.as_str())
    }
}

/// The domain of an event that is not of a function.
pub fn kernel_domain(event: Event) -> Option<(u32, &'static str)> {
    match (event.header.kind, u32::from(event.header.code)) {
        (kind::WAIT, state::FUTEX | state::LOCK | state::GPU) => Some((domain::WAIT, "wait")),
        (kind::WAIT, _) => Some((domain::SCHED, "sched")),
        (kind::MIGRATION, _) => Some((domain::MIGRATE, "migrate")),
        (kind::SAMPLE, _) => Some((domain::SAMPLE, "sample")),
        _ => None,
    }
}

pub fn state_name(state: u32) -> &'static str {
    const NAMES: [&str; state::COUNT] =
        ["running", "runnable", "futex", "gpu", "io", "sleep", "futex"];
    NAMES.get(state as usize).unwrap_or(&"")
}

pub fn migration_reason(code: u16) -> &'static str {
    let reasons = [
        "compaction",
        "memory_failure",
        "memory_hotplug",
        "syscall",
        "mbind",
        "numa_balancing",
        "contig_range",
        "longterm_pin",
        "demotion",
    ];
    reasons.get(usize::from(code)).unwrap_or(&"other")
}

/// The memory that a probe copied for one of a call's parameters, unless it could not be read.
pub fn input<'a>(function: &Function, call: Event<'a>, parameter: usize) -> Option<&'a [u64]> {
    let slot = values::inputs(function).position(|capture| capture.pointer() == parameter)?;
    let memory = call
        .memory()
        .get(slot * INPUT_WORDS..)
        .filter(|_| call.header.flags & flag::UNREADABLE << slot == 0)?;
    if function.parameters[parameter].r#type == "text" {
        Some(memory)
    } else {
        memory.get(..INPUT_WORDS)
    }
}

/// One argument as text. Output arguments need the return.
pub fn argument(
    glossary: &impl Glossary,
    function: &Function,
    call: Event,
    returned: Option<Event>,
    index: usize,
) -> String {
    let Some(parameter) = function.parameters.get(index) else { return String::new() };
    let kind = parameter.r#type.as_str();
    let value = call.argument(index);
    let length = call.argument(parameter.length as usize);
    let name = || glossary.name(call.header.pid, value).map(String::from);
    let is_output = values::output(function).is_some_and(|capture| capture.pointer() == index);
    let output = returned.filter(|done| {
        is_output
            && done.header.flags & flag::UNREADABLE == 0
            && !has_failed(function, done.word(1))
    });
    match input(function, call, index).or(output.map(Event::memory)) {
        _ if index >= 6 && call.header.flags & flag::NO_STACK != 0 => values::UNREADABLE.into(),
        Some(memory) if value != 0 => values::pointed(kind, value, length, memory),
        _ if kind == "text" && value != 0 => name().unwrap_or(values::UNREADABLE.into()),
        _ if ["nodes", "bitmask", "cpus", "ints"].contains(&kind) && value != 0 => {
            values::UNREADABLE.into()
        }
        _ if kind == "code" => name().unwrap_or(hex(value)),
        _ if is_output => "?".into(),
        _ => values::scalar(kind, value),
    }
}

pub fn has_failed(function: &Function, result: u64) -> bool {
    match function.result.as_str() {
        "status" => values::is_hsa_error(result),
        "errno" => result as i32 != 0,
        "int" | "long" if function.domain_id == domain::NUMA => (result as i32) < 0,
        "hex" if function.domain_id == domain::NUMA => result == 0,
        _ => false,
    }
}

/// A call, with its result if it has returned.
pub fn call(
    glossary: &impl Glossary,
    call: Event,
    returned: Option<Event>,
    depth: u32,
) -> proto::Event {
    let mut described = proto::Event { kind: "call".into(), depth, ..common(glossary, call) };
    if let Some(function) = glossary.function(call.header.code) {
        described.domain = function.domain.clone();
        described.function = function.name.clone();
        let parameters = function.parameters.iter().enumerate();
        described.arguments = parameters
            .map(|(index, p)| Argument {
                name: p.name.clone(),
                value: argument(glossary, function, call, returned, index),
            })
            .collect();
        described.result = returned.map(|done| values::scalar(&function.result, done.word(1)));
        described.duration_ns =
            returned.map(|done| done.header.time.saturating_sub(call.header.time));
    }
    described
}

fn common(glossary: &impl Glossary, event: Event) -> proto::Event {
    let header = event.header;
    proto::Event {
        time_ns: header.time.saturating_sub(glossary.started()),
        pid: header.pid,
        tid: header.tid,
        ..Default::default()
    }
}

/// Describes a stream of events in order. A return repeats its call's arguments.
#[derive(Default)]
pub struct Narrator(Pairing);

impl Narrator {
    /// `wanted` saves describing an event that will not be shown; all must be fed, for the nesting.
    pub fn tell(
        &mut self,
        glossary: &impl Glossary,
        event: Event,
        wanted: impl Fn(Event) -> bool,
        mut emit: impl FnMut(proto::Event),
    ) {
        if event.is_call() {
            let depth = self.0.call(event);
            if wanted(event) {
                emit(call(glossary, event, None, depth));
            }
        } else if event.header.kind == kind::RETURN {
            for open in self.0.returned(event).filter(|open| wanted(open.event())) {
                let time_ns = event.header.time.saturating_sub(glossary.started());
                emit(proto::Event {
                    kind: "return".into(),
                    time_ns,
                    ..call(glossary, open.event(), Some(event), open.depth)
                });
            }
        } else if wanted(event) {
            from_kernel(glossary, event).into_iter().for_each(emit);
        }
    }
}

fn from_kernel(glossary: &impl Glossary, event: Event) -> Option<proto::Event> {
    let (_, domain) = kernel_domain(event)?;
    let argument = |name: &str, value: String| Argument { name: name.into(), value };
    let word = |name, index| argument(name, event.word(index).to_string());
    let code = event.header.code;
    let (kind, function, arguments) = match event.wait() {
        Some(wait) => {
            let futex = (wait.address != 0).then(|| argument("address", hex(wait.address)));
            let waker = (wait.waker != 0).then(|| argument("waker", wait.waker.to_string()));
            ("wait", state_name(code.into()), futex.into_iter().chain(waker).collect())
        }
        None if event.header.kind == kind::SAMPLE => ("sample", "", vec![word("stack", 0)]),
        None => ("migration", migration_reason(code), vec![word("pages", 0), word("failed", 1)]),
    };
    Some(proto::Event {
        kind: kind.into(),
        domain: domain.into(),
        function: function.into(),
        arguments,
        duration_ns: event.wait().map(|wait| wait.duration),
        ..common(glossary, event)
    })
}
