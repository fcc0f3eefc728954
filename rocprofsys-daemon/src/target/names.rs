//! Names for many addresses at once, with one question to each file.

use std::sync::Arc;

use itertools::Itertools;
use rocprofsys_proto::{Frame, Location};

use super::{Binary, Library};

/// A file and an address in its own terms, or nothing for an address that no file holds.
pub type InFile = Option<(Arc<Binary>, u64)>;

/// Collects, for each file that could not be read, a sentence that says so.
pub struct Names<'a> {
    pub library: &'a Library,
    pub failures: Vec<String>,
    with_lines: bool,
}

impl<'a> Names<'a> {
    pub fn new(library: &'a Library) -> Self {
        Self { library, failures: Vec::new(), with_lines: true }
    }

    /// Leaves the debug data unread, which saves much time and memory.
    pub fn without_lines(library: &'a Library) -> Self {
        Self { with_lines: false, ..Self::new(library) }
    }

    pub fn of_code(&mut self, addresses: &[InFile]) -> Vec<Location> {
        let with_lines = self.with_lines;
        let found = self.by_file(addresses, |library, binary, addresses| {
            library.frames(binary, addresses, with_lines)
        });
        let describe = |(place, frames): (&InFile, Option<Vec<super::elf::SourceFrame>>)| {
            let unnamed = |function: String| vec![Frame { function, source: String::new() }];
            let Some((binary, address)) = place else {
                return Location { frames: unnamed("[unknown]".into()), library: String::new() };
            };
            let anonymous = |start: u64| format!("{}+{start:#x}", binary.name);
            let Some(mut frames) = frames else {
                return Location {
                    frames: unnamed(anonymous(*address)),
                    library: binary.name.clone(),
                };
            };
            if let Some(real) = frames.last_mut()
                && let Some(exported_as) = binary.table_names.lock().get(&real.start)
            {
                real.function = Some(exported_as.clone());
            }
            let frames = frames.into_iter().map(|frame| Frame {
                function: frame.function.unwrap_or_else(|| anonymous(frame.start)),
                source: frame.source,
            });
            Location { frames: frames.collect(), library: binary.name.clone() }
        };
        addresses.iter().zip(found).map(describe).collect()
    }

    /// The variable at each address, and the offset into it.
    pub fn of_data(&mut self, addresses: &[InFile]) -> Vec<Option<(String, u64)>> {
        self.by_file(addresses, Library::symbols).into_iter().map(Option::flatten).collect()
    }

    fn by_file<T>(
        &mut self,
        addresses: &[InFile],
        ask: impl Fn(&Library, &Binary, Vec<u64>) -> anyhow::Result<Vec<T>>,
    ) -> Vec<Option<T>> {
        let mut answers = Vec::from_iter(addresses.iter().map(|_| None));
        let held = addresses
            .iter()
            .enumerate()
            .filter_map(|(index, place)| Some((index, place.as_ref()?)));
        for wanted in held.into_group_map_by(|(_, (binary, _))| binary.id).into_values() {
            let binary = &wanted[0].1.0;
            match ask(
                self.library,
                binary,
                wanted.iter().map(|(_, (_, address))| *address).collect(),
            ) {
                Ok(found) => wanted
                    .iter()
                    .zip(found)
                    .for_each(|((index, _), answer)| answers[*index] = Some(answer)),
                Err(error) => {
                    self.failures.push(format!("{} has no symbols: {error:#}.", binary.name))
                }
            }
        }
        answers
    }
}
