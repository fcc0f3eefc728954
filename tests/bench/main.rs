//! Our costs beside the peers', measured in turn in one run. `cargo xtask bench [ROW...]`.

mod causal;
mod commands;
mod fleet;
mod measure;
mod overhead;
mod scale;

const ROWS: [(&str, fn()); 14] = [
    ("default", overhead::default_session),
    ("programs", overhead::real_programs),
    ("per-sleep", overhead::per_sleep),
    ("bystanders", overhead::bystanders),
    ("per-call", overhead::per_call),
    ("recording", commands::recording_and_export),
    ("start", commands::start_to_report),
    ("snapshot", commands::snapshot),
    ("scale", scale::inputs),
    ("causal", causal::beside_coz),
    ("causal-unseen", causal::unseen),
    ("causal-known", causal::known),
    ("monitor", fleet::monitor),
    ("fleet", fleet::query),
];

fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    let names = ROWS.map(|(name, _)| name);
    assert!(
        wanted.iter().all(|name| names.contains(&name.as_str())),
        "the rows are {}",
        names.join(", ")
    );
    measure::isolate();
    println!("Each figure is a median, with the least and the most in brackets.");
    for (name, row) in ROWS
        .into_iter()
        .filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|wanted| wanted == name))
    {
        println!("\n== {name}");
        row();
    }
}
