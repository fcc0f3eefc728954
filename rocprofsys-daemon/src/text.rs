//! How numbers and untrusted strings are written for people.

use std::fmt::Display;

use itertools::Itertools;

pub fn hex(value: u64) -> String {
    format!("{value:#x}")
}

/// Three significant figures, in the unit that suits.
pub fn duration(ns: u64) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "us")];
    let Some((scale, unit)) = units.into_iter().find(|(scale, _)| ns as f64 >= *scale) else {
        return format!("{ns} ns");
    };
    let value = ns as f64 / scale;
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$} {unit}")
}

pub fn bytes(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

/// `part` of `whole`, in percent.
pub fn share(part: u64, whole: u64) -> f64 {
    part as f64 * 100.0 / whole.max(1) as f64
}

pub fn count(number: impl TryInto<u64>, noun: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    let ending = if number == 1 {
        ""
    } else if noun.ends_with('s') {
        "es"
    } else {
        "s"
    };
    format!("{number} {noun}{ending}")
}

/// Ascending numbers in the kernel's list format, such as `0-2,5`.
pub fn ranges(numbers: impl IntoIterator<Item = u32>) -> String {
    let runs = numbers.into_iter().map(|n| (n, n));
    let runs = runs.coalesce(|a, b| if a.1 + 1 == b.0 { Ok((a.0, b.1)) } else { Err((a, b)) });
    runs.map(|(a, b)| if a == b { a.to_string() } else { format!("{a}-{b}") }).join(",")
}

/// The first few items, and how many more there are.
pub fn some_of(items: impl IntoIterator<Item = impl Display>, most: usize) -> String {
    let mut items = items.into_iter();
    let shown = items.by_ref().take(most).join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// The beginning of a text, marked if there was more.
pub fn shortened(text: &str, most: usize) -> String {
    text.char_indices().nth(most).map_or(text.into(), |(end, _)| format!("{}...", &text[..end]))
}

/// The start of a container's id, as its tools show it.
pub fn container_name(id: &str) -> &str {
    id.get(..12).unwrap_or(id)
}

pub fn from_c_string(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

/// Escapes what a terminal would act on: control characters and changes of direction.
pub fn printable(text: &str) -> String {
    let acts =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if acts(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_stay_text() {
        assert_eq!(printable("a\x1b[2J\n\u{9b}\u{202e}é"), r"a\u{1b}[2J\n\u{9b}\u{202e}é");
    }

    #[test]
    fn numbers_read_well() {
        assert_eq!([999, 1_500, 20_040_000].map(duration), ["999 ns", "1.50 us", "20.0 ms"]);
        assert_eq!(ranges([0, 1, 2, 5, 7, 8]), "0-2,5,7-8");
    }
}
