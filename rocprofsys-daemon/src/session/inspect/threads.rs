//! What each thread is doing, from its registers and its stacks.

use std::collections::HashMap;

use itertools::Itertools;
use rocprofsys_common::task::{STOPPED_OR_TRACED, Task, state};
use rocprofsys_proto::{Location, ThreadState, WaitsOn};

use super::owners::Owners;
use super::subjects::{Samples, Subjects};
use crate::analysis::primitive::{self, Primitive};
use crate::target::names::Names;
use crate::target::python::Interpreter;
use crate::text::{from_c_string, hex};

/// A thread counts as polling if this share of its samples find it so.
const POLLING_PERCENT: usize = 80;

#[derive(Clone, Default)]
struct Stack {
    functions: Vec<String>,
    sources: Vec<String>,
}

/// One state for each task, in their order.
pub fn describe(subjects: &mut Subjects, tasks: &[Task], samples: &Samples) -> Vec<ThreadState> {
    subjects.open(tasks);
    let in_place = subjects.read_stacks(tasks);
    let stacks_of = |task: &Task| match samples.get(&task.tid).filter(|_| task.kernel_state == 0) {
        Some(sampled) => sampled.as_slice(),
        None => in_place.get(&task.tid).map_or(&[][..], std::slice::from_ref),
    };

    let mut names = Names::new(&subjects.requester.library);
    let code = tasks
        .iter()
        .flat_map(|task| stacks_of(task).iter().flatten().map(|&address| (task.pid, address)))
        .unique()
        .collect_vec();
    let in_files = code.iter().map(|&(pid, address)| subjects.locate(pid, address)).collect_vec();
    let locations: HashMap<_, _> = code.into_iter().zip(names.of_code(&in_files)).collect();
    let futexes = tasks.iter().map(|task| subjects.locate(task.pid, task.syscall.awaited_futex()?));
    let variables = names.of_data(&futexes.collect_vec());

    let mut owners = Owners::new(tasks, subjects);
    let describe = |(task, variable): (&Task, _)| {
        let stacks = stacks_of(task).iter().map(|addresses| {
            flatten(addresses.iter().map(|&address| &locations[&(task.pid, address)]))
        });
        let mut thread = describe_thread(task, stacks.collect());
        if thread.state == "blocked" {
            thread.waits_on = futex_wait(task, &thread.stack, variable, &mut owners);
        }
        thread
    };
    let threads = tasks.iter().zip(variables).map(describe).collect();
    subjects.not_measured.extend(names.failures);
    threads
}

fn flatten<'a>(locations: impl Iterator<Item = &'a Location>) -> Stack {
    let frames = locations.flat_map(|location| &location.frames);
    let (functions, sources) =
        frames.map(|frame| (frame.function.clone(), frame.source.clone())).unzip();
    Stack { functions, sources }
}

/// Shows the stack that most of the samples agree on.
fn describe_thread(task: &Task, mut stacks: Vec<Stack>) -> ThreadState {
    let polls = stacks.iter().filter_map(|stack| primitive::polled(&stack.functions)).counts();
    let is_usual = |count: usize| count * 100 >= stacks.len() * POLLING_PERCENT;
    let polled = polls.into_iter().find(|&(_, count)| is_usual(count)).map(|(kind, _)| kind);
    stacks.retain(|stack| polled.is_none() || primitive::polled(&stack.functions) == polled);
    let counts = stacks.iter().counts_by(|stack| &stack.functions);
    let usual = stacks.iter().max_by_key(|stack| counts[&stack.functions]);
    let Stack { functions, sources } = usual.cloned().unwrap_or_default();

    let state = match task.syscall.state(task.kernel_state) {
        _ if task.kernel_state & STOPPED_OR_TRACED != 0 => "stopped",
        state::RUNNABLE if polled.is_some() => "spinning",
        state::RUNNABLE => "running",
        state::FUTEX | state::LOCK => "blocked",
        state::GPU => "gpu",
        state::IO => "io",
        _ => "sleeping",
    };
    ThreadState {
        tid: task.tid,
        pid: task.pid,
        name: from_c_string(&task.name),
        state: state.into(),
        stack: functions,
        sources,
        waits_on: polled.map(|kind| WaitsOn { kind: kind.name().into(), ..WaitsOn::default() }),
        ..ThreadState::default()
    }
}

/// `variable` is the one that holds the futex, and the offset into it.
fn futex_wait(
    task: &Task,
    stack: &[String],
    variable: Option<(String, u64)>,
    owners: &mut Owners,
) -> Option<WaitsOn> {
    let futex = task.syscall.awaited_futex()?;
    let lock_shaped = task.syscall.state(task.kernel_state) == state::LOCK;
    let symbol = variable.as_ref().map_or("", |(symbol, _)| symbol);
    let kind = Primitive::of(stack, lock_shaped, symbol);
    let name = variable.map(|(symbol, offset)| kind.variable(&symbol, offset, futex));
    let (owner_tid, owner_gone) = owners.of(task, kind, stack);
    Some(WaitsOn {
        kind: kind.name().into(),
        address: hex(kind.object(futex)),
        name: name.unwrap_or_default(),
        owner_tid,
        owner_gone: owner_gone.into(),
        timed: task.syscall.has_futex_timeout(),
        // glibc joins through a shared futex, which only the thread's exit wakes.
        shared: !task.syscall.is_private_futex() && kind != Primitive::Join,
    })
}

pub fn add_python_frames(subjects: &mut Subjects, tasks: &[Task], threads: &mut [ThreadState]) {
    let limits = &subjects.requester.config.limits;
    let positions: HashMap<_, _> =
        tasks.iter().map(|task| (task.pid, task.handle)).zip(0..).collect();
    for (&pid, subject) in &subjects.by_pid {
        if !subject.space.has(|file| file.is_python) {
            continue;
        }
        let interpreter = Interpreter::open(subject.process.clone(), limits, false);
        let found = interpreter.and_then(|mut python| python.threads()).unwrap_or_else(|error| {
            subjects.not_measured.push(format!("Process {pid} has no Python frames: {error:#}."));
            Vec::new()
        });
        for python in found {
            let Some(&position) = positions.get(&(pid, python.handle)) else { continue };
            let thread: &mut ThreadState = &mut threads[position];
            (thread.python_stack, thread.python_sources) = python.frames.into_iter().unzip();
            if !python.name.is_empty() {
                thread.name = python.name;
            }
        }
    }
}
