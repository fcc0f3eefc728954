//! Programs that we did not write read each export, and agree with the report.

use std::fs;
use std::path::Path;
use std::process::Command;

use rocprofsys_tests::{
    Daemon, Json, SOURCES, TOOLS, Workload, binary, ctl, eventually, json_of, output_of, shell,
    workload,
};
use serde_json::{Value, json};

const HOSTILE: [&str; 3] =
    ["<i id=x>\x1b[31m;", "</style><script>document.title='taken'</script>", "a;b\tc\nd 9"];

fn read_perfetto(trace: &Path) -> Value {
    json_of(
        Command::new(format!("{TOOLS}/python/bin/python"))
            .arg(format!("{SOURCES}/read_perfetto.py"))
            .arg(trace),
    )
}

/// The page as Chromium has built it.
fn render(page: &Path) -> String {
    let profile = tempfile::tempdir().unwrap();
    let quiet = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update --disable-sync --dump-dom";
    let mut chromium = Command::new("chromium");
    chromium
        .args(quiet.split(' '))
        .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    rocprofsys_tests::cluster::enter_private_network();
    output_of(chromium.arg(format!("--user-data-dir={}", profile.path().display())).arg(page))
}

#[test]
fn pprof_folded_perfetto_and_jsonl_add_up_to_the_report() {
    let daemon = Daemon::start();
    let mut job = Workload::start("contend_mutex");
    let session = daemon.attach(&job, "--domain mutex,thread --causal");
    job.step();
    let report = session.stop();
    let lock = &report["locks"][0];
    let waited = report["locks"].column("wait_ns").into_iter().map(Json::number).sum::<u64>();

    let top = shell(&format!(
        "go tool pprof -top -unit=ns -nodefraction=0 {}",
        session.export("pprof").display()
    ));
    assert!(
        top.contains(&format!("of {waited}ns total")) && top.contains("wait_for_lock"),
        "{top}"
    );
    let folded =
        daemon.text(&format!("export {} --format folded --profile holders --output -", session.id));
    let weights =
        folded.lines().map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap());
    assert!(
        weights.sum::<u64>() == waited
            && folded
                .lines()
                .any(|line| line.starts_with("mutex queue_lock;") && line.contains(";hold_lock;")),
        "{folded}"
    );

    let trace = read_perfetto(&session.export("perfetto"));
    assert_eq!(
        (&trace["totals"]["mutex queue_lock"], &trace["counts"]["mutex queue_lock"]),
        (&lock["wait_ns"], &lock["waits"])
    );
    assert!(
        trace["counts"]["pthread_mutex_lock"] == report.count("pthread_mutex_lock")
            && trace["flows"].number() >= 10,
        "{trace}"
    );
    let lines = fs::read_to_string(session.export("jsonl")).unwrap();
    let calls = lines
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .filter(|event| event["kind"] == "call");
    assert_eq!(report["events"]["recorded"], calls.count());
}

#[test]
fn recordings_merge_into_one_trace_with_counters_and_visible_losses() {
    let daemon = Daemon::with_config("[limits]\nrecording = '20 KiB'");
    let ids =
        [("gpu_job every", ""), ("numa every", ""), ("pthreads flood 20000", "--domain mutex")]
            .map(|(line, options)| {
                daemon.trace(&mut Workload::start(line), options).1["session"].to_string()
            });
    let merged = daemon.path("merged");
    daemon.json(&format!(
        "export {} --format perfetto --output {}",
        ids.join(" "),
        merged.display()
    ));
    let trace = read_perfetto(&merged);
    assert_eq!((trace["pids"].items().len(), &trace["counts"]["upload"]), (3, &json!(1)));
    assert_eq!(trace["counters"]["HSA pool memory"], json!([1000, 6000, 5000]));
    assert_eq!(trace["counters"]["libnuma memory"].items().last().unwrap(), 10 * 4096);
    assert!(trace["counts"].as_object().unwrap().keys().any(|name| name.ends_with("events lost")));
}

#[test]
fn the_page_shows_a_hang_in_chromium_and_fetches_nothing() {
    let daemon = Daemon::start();
    let mut job = Workload::start("hangs deadlock");
    let session = daemon.attach(&job, "");
    job.step();
    Workload::await_blocked(job.pid().into(), 5);
    std::thread::sleep(std::time::Duration::from_millis(500));
    session.stop();
    let page = render(&session.export("html"));
    let order = [
        "Deadlock:",
        "<h2>Threads",
        "class=\"flame\"",
        "waits for ledger",
        "NUMA node 0",
        "Not measured",
    ]
    .map(|part| page.find(part).unwrap_or_else(|| panic!("no {part}")));
    assert!(
        order.is_sorted() && ["src=", "href=", "<script"].iter().all(|part| !page.contains(part))
    );
}

#[test]
fn markup_separators_and_escapes_from_the_target_stay_text() {
    let daemon = Daemon::start();
    let mut job = Workload::spawn(workload("gpu_job marks").args(HOSTILE));
    let session = daemon.attach(&job, "--causal");
    job.step();
    let report = session.stop();
    let trace = read_perfetto(&session.export("perfetto"));
    assert!(HOSTILE.iter().all(
        |name| report["ranges"].with("name", *name)["count"] == 1 && trace["counts"][name] == 1
    ));
    assert_eq!(report["threads"][0]["name"], HOSTILE[0]);
    for text in [
        daemon.text(&format!("report --full {}", session.id)),
        daemon.text(&format!("inspect --pid {}", job.pid())),
    ] {
        assert!(
            text.contains(r"\u{1b}[31m")
                && !text.contains(['\x1b', '\t'])
                && !text.contains("\nd 9"),
            "{text}"
        );
    }
    let page = render(&session.export("html"));
    assert!(
        page.contains("&lt;i id=x&gt;") && !page.contains("<i id") && !page.contains("<script")
    );
}

#[test]
fn a_baseline_shows_what_changed() {
    let daemon = Daemon::start();
    let calm = daemon.trace(&mut Workload::start("waits holds"), "").1["session"].number();
    let contended =
        daemon.trace(&mut Workload::start("contend_mutex"), "--domain mutex").1["session"].number();
    let changes = &daemon.json(&format!("report {contended} --baseline {calm}"))["changes"];
    let change = changes.with("name", "mutex queue_lock");
    assert!(change["before"] == 0.0 && change["after"].as_f64() > Some(0.1), "{change}");
    assert!(
        !changes.mentions("pthread_mutex_lock"),
        "the baseline did not count it, which is not zero"
    );
}

#[test]
fn top_shows_the_hot_lock_and_its_stacks_in_a_terminal() {
    let daemon = Daemon::start();
    let mut job = Workload::start("hangs deadlock");
    job.step();
    let tmux = |line: &str| shell(&format!("tmux -S {} {line}", daemon.path("tmux").display()));
    let await_screen =
        |text: &str| eventually(text, || tmux("capture-pane -p").contains(text).then_some(()));
    tmux(&format!(
        "new-session -d -x 120 -y 40 '{} --socket {} top --pid {}'",
        binary("rocprofsysctl").display(),
        daemon.path("socket").display(),
        job.pid()
    ));
    await_screen("Deadlock:");
    tmux("send-keys Tab Tab s");
    ["mutex ledger", "▼waits/s"].into_iter().for_each(await_screen);
    tmux("send-keys s Enter");
    await_screen("bystander (hangs.c:");
    tmux("send-keys q");
    eventually("top to remove its session", || {
        (daemon.json("list")["sessions"] == json!([])).then_some(())
    });
}

#[test]
fn completions_and_man_pages_come_from_the_commands() {
    let directory = tempfile::tempdir().unwrap();
    output_of(&mut ctl(&format!("manual {}", directory.path().display())));
    assert!(
        fs::read_to_string(directory.path().join("rocprofsysctl-start.1"))
            .unwrap()
            .contains("budget")
    );
    let script = format!(
        "source <({} completions bash); COMP_WORDS=(rocprofsysctl ins); COMP_CWORD=1; _rocprofsysctl rocprofsysctl ins rocprofsysctl; echo $COMPREPLY",
        binary("rocprofsysctl").display()
    );
    assert_eq!(output_of(Command::new("bash").args(["-c", &script])), "inspect\n");
}
