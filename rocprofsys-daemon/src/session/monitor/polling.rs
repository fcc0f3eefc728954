//! Telling spinning from work, from a few CPU samples a second.

use std::collections::HashMap;

use crate::analysis::primitive::{Primitive, polled};
use crate::target::names::Names;
use crate::target::{Library, Space};

const MAX_REMEMBERED: usize = 1 << 16;

/// What the code at each address of each file polls for, if anything.
#[derive(Default)]
pub struct Pollers(HashMap<(u64, u64), Option<Primitive>>);

impl Pollers {
    /// An HSA wait outweighs the spin loop inside it.
    pub fn of_stack(
        &mut self,
        library: &Library,
        space: &Space,
        stack: &[u64],
    ) -> Option<Primitive> {
        if self.0.len() > MAX_REMEMBERED {
            self.0.clear();
        }
        let polls = stack.iter().filter_map(|&address| {
            let (binary, address) = space.locate(address)?;
            *self.0.entry((binary.id, address)).or_insert_with(|| {
                let location =
                    Names::without_lines(library).of_code(&[Some((binary, address))]).pop()?;
                polled(&Vec::from_iter(location.frames.into_iter().map(|frame| frame.function)))
            })
        });
        polls.min_by_key(|&kind| kind != Primitive::HsaSignal)
    }
}
