//! The hosts that `--hosts` names.

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;

const MAX_HOSTS: usize = 20_000;

/// A Slurm hostlist, or `@FILE` with one on each line. A host may have a `:PORT`.
pub fn expand(list: &str) -> Result<Vec<String>> {
    let Some(path) = list.strip_prefix('@') else { return parse(list) };
    parse(
        &std::fs::read_to_string(path)
            .with_context(|| format!("cannot read the hosts in {path}"))?,
    )
}

pub fn parse(text: &str) -> Result<Vec<String>> {
    let lines = text.trim_start_matches('\u{feff}').split(['\r', '\n']);
    let words = lines.flat_map(|line| line.split('#').next()).flat_map(str::split_whitespace);
    let mut hosts = Vec::new();
    for item in words.flat_map(items) {
        ensure!(
            size(item) + hosts.len() as f64 <= MAX_HOSTS as f64,
            "that is more than {MAX_HOSTS} hosts"
        );
        // The parser knows neither ports nor underscores, so those pass through it as letters.
        let lettered = item.to_lowercase().replace(':', "COLON").replace('_', "LOW");
        let names = hostlist_parser::parse(&lettered)
            .map_err(|_| anyhow!("{item:?} is not a hostlist such as gpu[001-128],login1"))?;
        hosts.extend(names.into_iter().map(|name| name.replace("COLON", ":").replace("LOW", "_")));
    }
    ensure!(!hosts.is_empty(), "the list of hosts is empty");
    Ok(hosts.into_iter().unique().collect())
}

/// Splits at the commas outside brackets.
fn items(word: &str) -> impl Iterator<Item = &str> {
    let mut in_brackets = false;
    let separates = move |c| {
        in_brackets = c == '[' || (in_brackets && c != ']');
        c == ',' && !in_brackets
    };
    word.split(separates).filter(|item| !item.is_empty())
}

/// How many names an item has, so that too many are refused before they are made.
fn size(item: &str) -> f64 {
    let of_range = |range: &str| {
        let bounds = range.split('-').flat_map(str::parse::<u64>).minmax().into_option();
        bounds.map_or(1.0, |(first, last)| (last - first) as f64 + 1.0)
    };
    let brackets = item.split('[').skip(1).flat_map(|rest| rest.split(']').next());
    brackets.map(|bracket| bracket.split(',').map(of_range).sum::<f64>()).product()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostlists_keep_their_padding_ports_and_products() {
        assert_eq!(
            expand("gpu[009-010,200]:7000,login1").unwrap(),
            ["gpu009:7000", "gpu010:7000", "gpu200:7000", "login1"]
        );
        assert_eq!(
            expand("rack[0-1]_n[1-2]").unwrap(),
            ["rack0_n1", "rack0_n2", "rack1_n1", "rack1_n2"]
        );
        assert_eq!(expand("a[1-200],b[1-200]").unwrap().len(), 400);
        assert!(expand("gpu[1-99999999999]").unwrap_err().to_string().contains("more than 20000"));
        let past_a_floats_precision = "[1000000000000000000-1000000000000000060]".repeat(3);
        assert!(expand(&past_a_floats_precision).unwrap_err().to_string().contains("more than"));
        assert!(expand("gpu[1-").unwrap_err().to_string().contains("not a hostlist"));
    }

    #[test]
    fn a_host_file_reads_the_same_however_it_was_saved() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = "\u{feff}# rack 1\r\nGPU[1-2] \r\n\r\nlogin1, # spare\rgpu3\ngpu1\r\n";
        std::fs::write(&file, text).unwrap();
        assert_eq!(
            expand(&format!("@{}", file.path().display())).unwrap(),
            ["gpu1", "gpu2", "login1", "gpu3"]
        );
    }
}
