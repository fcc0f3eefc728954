//! The answers of several hosts, and what they say together.

use itertools::Itertools;
use rocprofsys_proto::{Finding, RankGroup};

use super::Page;
use super::inspection::{activity, stacks};
use crate::text::{count, ranges, some_of};

/// `answers` and `silent` pair each host with its text. Hosts that say the same are shown once.
pub fn fleet(
    findings: Option<&[Finding]>,
    groups: &[RankGroup],
    answers: Vec<(&str, String)>,
    silent: Vec<(&str, &str)>,
) -> String {
    let mut page = Page::default();
    page.line(format!("{} answered, {} did not", count(answers.len(), "host"), silent.len()));
    if let Some(findings) = findings {
        page.findings(findings, "None: the ranks are alike, and no host found anything.");
    }
    for (group, example) in groups.iter().filter_map(|group| Some((group, group.example.as_ref()?)))
    {
        let numbers = ranges(group.ranks.iter().map(|id| id.rank));
        let hosts = some_of(group.ranks.iter().map(|id| &id.host).unique(), 4);
        page.heading(&format!("{} ({numbers}) on {hosts}", count(group.ranks.len(), "rank")));
        page.line(format!("  {}", activity(example)));
        stacks(&mut page, example);
    }
    for (text, hosts) in alike(answers).filter(|(text, _)| !text.is_empty()) {
        page.heading(&format!("== {hosts}"));
        text.lines().for_each(|line| page.line(line));
    }
    page.bullets("No answer", alike(silent).map(|(error, hosts)| format!("{hosts}: {error}")));
    page.text
}

fn alike<T: Eq + std::hash::Hash + Clone>(
    said: Vec<(&str, T)>,
) -> impl Iterator<Item = (T, String)> {
    let order = said.iter().map(|(_, text)| text.clone()).unique().collect_vec();
    let hosts = said.into_iter().map(|(host, text)| (text, host)).into_group_map();
    order.into_iter().map(move |text| (text.clone(), hosts[&text].join(",")))
}
