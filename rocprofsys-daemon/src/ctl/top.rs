//! A live view of a target: its processes, threads, locks and HSA waits.
//!
//! It reads the report of a default session each second and shows the change. The session is
//! replaced now and then, so that neither it nor the cost of its report grows.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use itertools::Itertools;
use ratatui::Frame;
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Cell, Paragraph, Row, Table, TableState, Tabs, Wrap};
use rocprofsys_proto::{Report, SessionId, StartRequest, Target, TimeSplit};

use super::connection::{Client, ask};
use crate::analysis::threads::parts;
use crate::export::terminal;
use crate::text::{printable, share};

const REFRESH: Duration = Duration::from_secs(1);
const SESSION_LENGTH: Duration = Duration::from_secs(60);
/// Each tab's name and columns: an id, a name, then figures.
const TABS: [(&str, &[&str]); 4] = [
    ("Processes", &["pid", "command", "running%", "runnable%", "locks%", "gpu%", "io%"]),
    ("Threads", &["tid", "name", "running%", "runnable%", "locks%", "gpu%", "io%"]),
    ("Locks", &["pid", "lock", "waited%", "waits/s"]),
    ("HSA waits", &["pid", "signal and call site", "waited%", "spinning%", "calls/s"]),
];

#[derive(Clone)]
struct Entry {
    id: u32,
    name: String,
    /// Totals, scaled so that their change over the elapsed nanoseconds is a percentage or a rate.
    figures: Vec<u64>,
    /// The lock's position in the report.
    lock: Option<usize>,
}

fn entries(report: &Report, tab: usize) -> Vec<Entry> {
    const PER_SECOND: u64 = 10_000_000;
    let entry = |id, name: &str, figures| Entry { id, name: printable(name), figures, lock: None };
    let split = |time: Option<TimeSplit>| parts(&time.unwrap_or_default())[..5].to_vec();
    match tab {
        0 => report
            .processes
            .iter()
            .map(|process| entry(process.pid, &process.command, split(process.time)))
            .collect(),
        1 => report
            .threads
            .iter()
            .filter(|thread| thread.end_ns.is_none())
            .map(|thread| entry(thread.tid, &thread.name, split(thread.time)))
            .collect(),
        2 => {
            let locks = report.locks.iter().enumerate().filter(|(_, lock)| {
                crate::analysis::primitive::Primitive::names_a_lock(&lock.kind)
            });
            let name = crate::analysis::locks::label;
            locks
                .map(|(position, lock)| Entry {
                    lock: Some(position),
                    ..entry(lock.pid, &name(lock), vec![lock.wait_ns, lock.waits * PER_SECOND])
                })
                .collect()
        }
        _ => {
            let waits = report.hsa.iter().flat_map(|hsa| &hsa.waits);
            waits
                .map(|wait| {
                    entry(
                        wait.pid,
                        &format!("{} {}", wait.signal, wait.call_site),
                        vec![wait.total_ns, wait.spinning_ns.unwrap_or(0), wait.calls * PER_SECOND],
                    )
                })
                .collect()
        }
    }
}

#[derive(Default)]
struct View {
    report: Report,
    earlier: Report,
    tab: usize,
    sort: usize,
    table: TableState,
    /// The stacks of the chosen row, and how far they are scrolled.
    detail: Option<(String, u16)>,
}

impl View {
    fn rows(&self) -> Vec<(Entry, Vec<f64>)> {
        let before: HashMap<_, _> = entries(&self.earlier, self.tab)
            .into_iter()
            .map(|entry| ((entry.id, entry.name), entry.figures))
            .collect();
        let elapsed = self.report.duration_ns.saturating_sub(self.earlier.duration_ns);
        let with_rates = |entry: Entry| {
            let earlier = before
                .get(&(entry.id, entry.name.clone()))
                .into_iter()
                .flatten()
                .chain(std::iter::repeat(&0));
            let rates = entry
                .figures
                .iter()
                .zip(earlier)
                .map(|(now, then)| share(now.saturating_sub(*then), elapsed))
                .collect_vec();
            (entry, rates)
        };
        entries(&self.report, self.tab)
            .into_iter()
            .map(with_rates)
            .sorted_by(|a, b| b.1[self.sort].total_cmp(&a.1[self.sort]))
            .collect()
    }

    fn draw(&mut self, frame: &mut Frame) {
        let [title, findings, tabs, body, keys] = Layout::vertical(
            [1, 3, 2]
                .map(Constraint::Length)
                .into_iter()
                .chain([Constraint::Fill(1), Constraint::Length(1)]),
        )
        .areas(frame.area());
        frame.render_widget(
            printable(&format!("rocprofsys top: {} on {}", self.report.target, self.report.host))
                .bold(),
            title,
        );
        let found = self
            .report
            .findings
            .iter()
            .map(|finding| Line::from(printable(&finding.text)))
            .collect_vec();
        frame.render_widget(Paragraph::new(found).yellow().wrap(Wrap { trim: true }), findings);
        frame.render_widget(Tabs::new(TABS.map(|(name, _)| name)).select(self.tab), tabs);
        frame.render_widget(
            "Tab: next view   s: sort   Up/Down: choose   Enter: stacks   Esc: back   q: quit"
                .dim(),
            keys,
        );
        if let Some((text, scroll)) = &self.detail {
            return frame.render_widget(
                Paragraph::new(text.as_str()).wrap(Wrap { trim: false }).scroll((*scroll, 0)),
                body,
            );
        }
        let (columns, aligned) = (TABS[self.tab].1, |(index, text): (usize, String)| {
            Cell::from(if index == 1 { Line::from(text) } else { Line::from(text).right_aligned() })
        });
        let header = columns.iter().enumerate().map(|(index, name)| {
            (index, format!("{}{name}", if index == self.sort + 2 { "▼" } else { "" }))
        });
        let rows = self.rows().into_iter().map(|(entry, rates)| {
            Row::new(
                [entry.id.to_string(), entry.name]
                    .into_iter()
                    .chain(rates.iter().map(|rate| format!("{rate:.0}")))
                    .enumerate()
                    .map(aligned),
            )
        });
        let widths = (0..columns.len())
            .map(|index| if index == 1 { Constraint::Fill(1) } else { Constraint::Length(10) });
        let table = Table::new(rows, widths)
            .header(Row::new(header.map(aligned)).bold())
            .row_highlight_style(ratatui::style::Style::new().reversed());
        frame.render_stateful_widget(table, body, &mut self.table);
    }

    async fn open_chosen(&mut self, client: &mut Client) -> Option<String> {
        let (entry, _) = self.rows().into_iter().nth(self.table.selected()?)?;
        if let Some(lock) = entry.lock {
            return Some(terminal::lock_detail(&self.report.locks[lock]));
        }
        let thread = self
            .report
            .threads
            .iter()
            .find(|thread| thread.tid == entry.id)
            .filter(|_| self.tab == 1);
        let target = Target {
            kind: Some(rocprofsys_proto::target::Kind::Pid(
                thread.map_or(entry.id, |thread| thread.pid),
            )),
        };
        Some(ask(client.inspect(target)).await.map_or_else(
            |error| printable(&error.to_string()),
            |mut inspection| {
                inspection
                    .groups
                    .retain(|group| thread.is_none() || group.tids.contains(&entry.id));
                terminal::inspection(&inspection)
            },
        ))
    }

    /// False for the keys that quit.
    async fn press(&mut self, key: event::KeyEvent, client: &mut Client) -> bool {
        match (key.code, &mut self.detail) {
            (KeyCode::Char('q'), _) => return false,
            (KeyCode::Char('c'), _) if key.modifiers == KeyModifiers::CONTROL => return false,
            (KeyCode::Tab, _) => {
                (self.tab, self.sort, self.detail) = ((self.tab + 1) % TABS.len(), 0, None)
            }
            (KeyCode::Char('s'), None) => {
                self.sort = (self.sort + 1) % (TABS[self.tab].1.len() - 2)
            }
            (KeyCode::Down, Some((_, scroll))) => *scroll = scroll.saturating_add(1),
            (KeyCode::Up, Some((_, scroll))) => *scroll = scroll.saturating_sub(1),
            (KeyCode::Down, None) => self.table.select_next(),
            (KeyCode::Up, None) => self.table.select_previous(),
            (KeyCode::Enter, None) => {
                self.detail = self.open_chosen(client).await.map(|text| (text, 0))
            }
            (KeyCode::Esc | KeyCode::Enter, Some(_)) => self.detail = None,
            _ => {}
        }
        true
    }
}

pub async fn run(client: &mut Client, target: Target) -> Result<()> {
    ensure!(
        std::io::IsTerminal::is_terminal(&std::io::stdout()),
        "top needs a terminal; `start --duration 1s --wait` prints a report instead"
    );
    // If we are killed, the session ends by itself soon after.
    let request = StartRequest {
        target: Some(target),
        duration_ns: Some(2 * SESSION_LENGTH.as_nanos() as u64),
        ..StartRequest::default()
    };
    let mut view = View::default();
    let mut screen = None;
    let outcome = loop {
        let id = match ask(client.start(request.clone())).await {
            Ok(started) => SessionId { session: started.session },
            Err(error) => break Err(error),
        };
        let shown = show(client, id, &mut view, screen.get_or_insert_with(ratatui::init)).await;
        let removed = async { ask(client.stop(id)).await.and(ask(client.delete(id)).await) }.await;
        match removed.and(shown) {
            Ok(true) => {}
            done => break done.map(drop),
        }
    };
    screen.inspect(|_| ratatui::restore());
    outcome
}

/// Shows one session. False once the user has quit.
async fn show(
    client: &mut Client,
    id: SessionId,
    view: &mut View,
    screen: &mut ratatui::DefaultTerminal,
) -> Result<bool> {
    let (start, mut due, mut is_first) = (Instant::now(), Instant::now() + REFRESH / 4, true);
    while start.elapsed() < SESSION_LENGTH {
        if Instant::now() >= due {
            let earlier = std::mem::replace(&mut view.report, ask(client.get_report(id)).await?);
            ensure!(
                view.report.state == "running",
                "the session ended because {}",
                view.report.end_reason
            );
            view.earlier = if std::mem::take(&mut is_first) { Report::default() } else { earlier };
            due = Instant::now() + REFRESH;
        }
        view.table.select(view.table.selected().or(Some(0)));
        screen.draw(|frame| view.draw(frame))?;
        if event::poll(due.saturating_duration_since(Instant::now()))?
            && let event::Event::Key(key) = event::read()?
            && !view.press(key, client).await
        {
            return Ok(false);
        }
    }
    Ok(true)
}
