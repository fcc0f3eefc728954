//! Text for a terminal. All of it goes through [`Page`], which keeps a target's strings inert.

pub mod causal;
mod fleet;
mod host;
mod inspection;
mod report;
mod tables;

use comfy_table::{CellAlignment, presets};
pub use fleet::fleet;
pub use host::{agents, checkup, domains, sessions, status};
pub use inspection::inspection;
use itertools::Itertools;
pub use report::{all_clear, caveats, lock_detail, report};
use rocprofsys_proto::{Event, Finding};
pub use tables::{Table, busiest, call_table, device_tables};

use crate::text::{duration, printable};

const ROWS: usize = 12;
const WIDTH: usize = 100;

/// A table's row, from anything that can be displayed.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}
pub(crate) use row;

#[derive(Default)]
pub struct Page {
    pub text: String,
    /// Whether tables show every row.
    pub full: bool,
}

impl Page {
    pub fn line(&mut self, line: impl AsRef<str>) {
        self.text += &printable(line.as_ref());
        self.text.push('\n');
    }

    pub fn heading(&mut self, heading: &str) {
        if !self.text.is_empty() {
            self.text.push('\n');
        }
        self.line(heading);
    }

    pub fn bullets(&mut self, heading: &str, items: impl IntoIterator<Item = impl AsRef<str>>) {
        for (index, item) in items.into_iter().enumerate() {
            if index == 0 {
                self.heading(heading);
            }
            let options = textwrap::Options::new(WIDTH)
                .initial_indent("  - ")
                .subsequent_indent("    ")
                .break_words(false)
                .word_splitter(textwrap::WordSplitter::NoHyphenation);
            textwrap::wrap(&printable(item.as_ref()), options)
                .iter()
                .for_each(|line| self.line(line));
        }
    }

    pub fn findings(&mut self, findings: &[Finding], if_none: &str) {
        let sentences = findings.iter().map(|finding| finding.text.as_str());
        self.bullets("Findings", sentences.chain(findings.is_empty().then_some(if_none)));
    }

    /// Nothing, if there are no rows. A column whose name starts with `>` is set to the right.
    pub fn table(
        &mut self,
        heading: &str,
        columns: &[&str],
        rows: impl IntoIterator<Item = Vec<String>>,
    ) {
        let mut table = comfy_table::Table::new();
        let mut rows = rows.into_iter();
        table
            .load_style(presets::NOTHING)
            .set_header(columns.iter().map(|name| name.trim_start_matches('>')));
        let shown = rows.by_ref().take(if self.full { usize::MAX } else { ROWS });
        table.add_rows(shown.map(|row| row.iter().map(|cell| printable(cell)).collect_vec()));
        for (column, name) in table.column_iter_mut().zip(columns) {
            column.set_padding((2, 0)).set_cell_alignment(if name.starts_with('>') {
                CellAlignment::Right
            } else {
                CellAlignment::Left
            });
        }
        if !table.is_empty() {
            self.heading(heading);
            table.lines().for_each(|line| self.line(line.trim_end()));
        }
        if let more @ 1.. = rows.count() {
            self.line(format!("  and {more} more; `report --full` or --json lists them"));
        }
    }
}

/// A dash for what was not measured.
pub fn optional<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or("-".into(), show)
}

pub fn event_line(event: &Event) -> String {
    let arguments = event
        .arguments
        .iter()
        .map(|argument| format!("{}={}", argument.name, argument.value))
        .join(", ");
    let result = event.result.as_ref().map(|result| format!(" = {result}")).unwrap_or_default();
    let took = event.duration_ns.map(|ns| format!("  [{}]", duration(ns))).unwrap_or_default();
    let kind = if event.kind == "call" { String::new() } else { format!("{} ", event.kind) };
    let seconds = event.time_ns as f64 / 1e9;
    let indent = "  ".repeat(event.depth.min(20) as usize);
    printable(&format!(
        "{seconds:11.6} {:>7}  {indent}{kind}{}({arguments}){result}{took}",
        event.tid, event.function
    ))
}
