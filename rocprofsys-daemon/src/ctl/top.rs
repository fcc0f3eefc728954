//! A live view of a target: its processes, threads, locks and HSA waits.
//!
//! It reads the report of a default session each second and shows the change. The session is
//! replaced now and then, so that neither it nor the cost of its report grows.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use itertools::Itertools;
use ratatui::Frame;
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, Row, Table, TableState, Tabs, Wrap};
use rocprofsys_proto::target::Kind;
use rocprofsys_proto::{
    Lock, Process, Report, SessionId, SignalWait, StartRequest, Target, Thread,
};

use super::connection::{Client, ask};
use crate::analysis::locks::label;
use crate::analysis::primitive::Primitive;
use crate::analysis::threads::parts;
use crate::export::terminal;
use crate::text::{printable, share};

const REFRESH: Duration = Duration::from_secs(1);
const SESSION_LENGTH: Duration = Duration::from_secs(60);
/// Scales a count so that its share of the elapsed nanoseconds, in percent, is its rate a second.
const PER_SECOND: u64 = 10_000_000;
const KEYS: &str =
    "Tab: next view   s: sort   Up/Down: choose   Enter: stacks   Esc: back   q: quit";

struct Tab {
    name: &'static str,
    /// The headings of an entry's id and name, and of its figures.
    labels: [&'static str; 2],
    figures: &'static [&'static str],
    entries: fn(&Report) -> Vec<Entry>,
}

const TIMES: &[&str] = &["running%", "runnable%", "locks%", "gpu%", "io%"];
const TABS: [Tab; 4] = [
    Tab { name: "Processes", labels: ["pid", "command"], figures: TIMES, entries: processes },
    Tab { name: "Threads", labels: ["tid", "name"], figures: TIMES, entries: threads },
    Tab {
        name: "Locks",
        labels: ["pid", "lock"],
        figures: &["waited%", "waits/s"],
        entries: locks,
    },
    Tab {
        name: "HSA waits",
        labels: ["pid", "signal and call site"],
        figures: &["waited%", "spinning%", "calls/s"],
        entries: hsa_waits,
    },
];

struct Entry {
    subject: Subject,
    id: u32,
    name: String,
    /// Totals since the session began.
    figures: Vec<u64>,
}

/// Whose stacks Enter shows.
enum Subject {
    Process,
    Thread {
        pid: u32,
    },
    /// By its position in the report.
    Lock(usize),
}

impl Entry {
    fn new(subject: Subject, id: u32, name: &str, figures: &[u64]) -> Self {
        Self { subject, id, name: printable(name), figures: figures.into() }
    }
}

fn processes(report: &Report) -> Vec<Entry> {
    let entry = |own: &Process| {
        let times = parts(&own.time.unwrap_or_default());
        Entry::new(Subject::Process, own.pid, &own.command, &times[..TIMES.len()])
    };
    report.processes.iter().map(entry).collect()
}

fn threads(report: &Report) -> Vec<Entry> {
    let entry = |own: &Thread| {
        let times = parts(&own.time.unwrap_or_default());
        Entry::new(Subject::Thread { pid: own.pid }, own.tid, &own.name, &times[..TIMES.len()])
    };
    report.threads.iter().filter(|thread| thread.end_ns.is_none()).map(entry).collect()
}

fn locks(report: &Report) -> Vec<Entry> {
    let entry = |(position, lock): (usize, &Lock)| {
        let figures = [lock.wait_ns, lock.waits * PER_SECOND];
        Entry::new(Subject::Lock(position), lock.pid, &label(lock), &figures)
    };
    let all = report.locks.iter().enumerate();
    all.filter(|(_, lock)| Primitive::names_a_lock(&lock.kind)).map(entry).collect()
}

fn hsa_waits(report: &Report) -> Vec<Entry> {
    let entry = |wait: &SignalWait| {
        let name = format!("{} {}", wait.signal, wait.call_site);
        let figures = [wait.total_ns, wait.spinning_ns.unwrap_or(0), wait.calls * PER_SECOND];
        Entry::new(Subject::Process, wait.pid, &name, &figures)
    };
    report.hsa.iter().flat_map(|hsa| &hsa.waits).map(entry).collect()
}

#[derive(Default)]
struct View {
    report: Report,
    earlier: Report,
    tab: usize,
    /// A position among the tab's figures.
    sort: usize,
    table: TableState,
    /// The stacks of the chosen row, and how far they are scrolled.
    detail: Option<(String, u16)>,
}

impl View {
    /// Each entry with its figures' rates of change.
    fn rows(&self) -> Vec<(Entry, Vec<f64>)> {
        let entries = TABS[self.tab].entries;
        let earlier = entries(&self.earlier).into_iter();
        let before: HashMap<_, _> = earlier.map(|own| ((own.id, own.name), own.figures)).collect();
        let elapsed = self.report.duration_ns.saturating_sub(self.earlier.duration_ns);
        let with_rates = |entry: Entry| {
            let before = before.get(&(entry.id, entry.name.clone()));
            let rate = |(column, now): (usize, &u64)| {
                share(now.saturating_sub(before.map_or(0, |then| then[column])), elapsed)
            };
            let rates = entry.figures.iter().enumerate().map(rate).collect_vec();
            (entry, rates)
        };
        let rows = entries(&self.report).into_iter().map(with_rates);
        rows.sorted_by(|(_, a), (_, b)| b[self.sort].total_cmp(&a[self.sort])).collect()
    }

    fn draw(&mut self, frame: &mut Frame) {
        use Constraint::{Fill, Length};
        let [title, findings, tabs, body, keys] =
            Layout::vertical([Length(1), Length(3), Length(2), Fill(1), Length(1)])
                .areas(frame.area());
        let Report { target, host, .. } = &self.report;
        frame
            .render_widget(printable(&format!("rocprofsys top: {target} on {host}")).bold(), title);
        let found = self.report.findings.iter().map(|finding| Line::from(printable(&finding.text)));
        let found = Paragraph::new(found.collect_vec()).yellow().wrap(Wrap { trim: true });
        frame.render_widget(found, findings);
        frame.render_widget(Tabs::new(TABS.map(|tab| tab.name)).select(self.tab), tabs);
        frame.render_widget(KEYS.dim(), keys);
        if let Some((text, scroll)) = &self.detail {
            let stacks = Paragraph::new(text.as_str()).wrap(Wrap { trim: false });
            frame.render_widget(stacks.scroll((*scroll, 0)), body);
        } else {
            frame.render_stateful_widget(self.listing(), body, &mut self.table);
        }
    }

    fn listing(&self) -> Table<'static> {
        let Tab { labels, figures, .. } = TABS[self.tab];
        let row = |[id, name]: [String; 2], figures: Vec<String>| {
            let to_the_right = |text| Line::from(text).right_aligned();
            Row::new(
                [to_the_right(id), name.into()]
                    .into_iter()
                    .chain(figures.into_iter().map(to_the_right)),
            )
        };
        let mut headings = figures.iter().map(ToString::to_string).collect_vec();
        headings[self.sort].insert(0, '▼');
        let rows = self.rows().into_iter().map(|(entry, rates)| {
            let rates = rates.iter().map(|rate| format!("{rate:.0}"));
            row([entry.id.to_string(), entry.name], rates.collect())
        });
        let mut widths = vec![Constraint::Length(10); labels.len() + figures.len()];
        widths[1] = Constraint::Fill(1);
        Table::new(rows, widths)
            .header(row(labels.map(String::from), headings).bold())
            .row_highlight_style(Style::new().reversed())
    }

    async fn open_chosen(&mut self, client: &mut Client) -> Option<String> {
        let (entry, _) = self.rows().into_iter().nth(self.table.selected()?)?;
        let (pid, tid) = match entry.subject {
            Subject::Lock(lock) => return Some(terminal::lock_detail(&self.report.locks[lock])),
            Subject::Thread { pid } => (pid, Some(entry.id)),
            Subject::Process => (entry.id, None),
        };
        Some(match ask(client.inspect(Target { kind: Some(Kind::Pid(pid)) })).await {
            Ok(mut inspection) => {
                inspection.groups.retain(|group| tid.is_none_or(|tid| group.tids.contains(&tid)));
                terminal::inspection(&inspection)
            }
            Err(error) => printable(&error.to_string()),
        })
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
                self.sort = (self.sort + 1) % TABS[self.tab].figures.len()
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
        std::io::stdout().is_terminal(),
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
    let start = Instant::now();
    let mut due = Instant::now() + REFRESH / 4;
    let mut is_first = true;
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
