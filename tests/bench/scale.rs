//! Every command and call, on an input of the usual size and on one ten times that.

use std::fs;
use std::process::Command;
use std::time::Instant;

use rocprofsys_proto::target::Kind;
use rocprofsys_proto::tracer_client::TracerClient;
use rocprofsys_proto::{
    CausalRequest, Empty, SessionId, SetRequest, StartRequest, SyncRequest, Target, WatchRequest,
};
use rocprofsys_tests::{Daemon, Json, TOOLS, Workload, shell};
use serde_json::Value;

use crate::commands::{EVENTS, idle_threads};
use crate::measure::{milliseconds, quietly};

const TORCH: &str = "import ctypes, sys, torch
for path in sys.argv[1:]: ctypes.CDLL(path)
print('ready', flush=True); input()";
const FORMATS: [&str; 6] = ["recording", "html", "pprof", "folded", "perfetto", "jsonl"];

pub fn inputs() {
    let daemon = &Daemon::start();
    for threads in [500, 5000] {
        let report = time_all(daemon, &format!("{threads} threads"), idle_threads(threads), None);
        assert!(report["threads"].items().len() > threads);
    }
    for locks in [10_000, 100_000] {
        let job = Workload::start(&format!("waits many_locks {locks}"));
        let report = time_all(daemon, &format!("{locks} locks"), job, Some("mutex"));
        assert!(report["locks"].items().len() >= locks);
    }
    for copies in [0, 450] {
        let mut python = Command::new(format!("{TOOLS}/pytorch/bin/python"));
        python.args(["-c", TORCH]);
        for copy in (0..copies).map(|copy| daemon.path(&format!("library{copy}.so"))) {
            fs::copy("/lib/x86_64-linux-gnu/libz.so.1", &copy).unwrap();
            python.arg(copy);
        }
        let job = Workload::spawn(&mut python);
        let mapped = shell(&format!("grep -c ' r-xp .* /' /proc/{}/maps", job.pid()));
        time_all(daemon, &format!("{} libraries", mapped.trim()), job, None);
    }
    for events in [EVENTS, 10 * EVENTS] {
        let job = Workload::start(&format!("waits uncontended {}", events / 2));
        let report = time_all(daemon, &format!("{events} events"), job, Some("mutex"));
        assert_eq!(report["events"]["recorded"], events);
    }
}

/// With a domain, the job takes a step while it is traced. Gives the report.
fn time_all(daemon: &Daemon, input: &str, mut job: Workload, domain: Option<&str>) -> Value {
    let options = domain.map(|name| format!("--domain {name}")).unwrap_or_default();
    let mut id = 0;
    let start = milliseconds(|| id = daemon.attach(&job, &options).id);
    if domain.is_some() {
        job.step();
    }
    print!("  {input}\n    commands, ms: start {start:.0}");
    let time = |name: &str, line: String| {
        print!(", {name} {:.0}", milliseconds(|| quietly(&mut daemon.command(&line))));
    };
    time("inspect", format!("inspect --pid {}", job.pid()));
    time("set", format!("set {id} --domain {},cond", domain.unwrap_or("wait")));
    for command in ["report", "stop", "--json report", "causal"] {
        time(command, format!("{command} {id}"));
    }
    for format in FORMATS {
        time(format, format!("export {id} --format {format} --output -"));
    }
    for command in ["list", "status", "agents", "domains", "doctor"] {
        time(command, command.into());
    }
    print!("\n    calls, ms:");
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.block_on(time_calls(daemon, job.pid(), SessionId { session: id }));
    println!();
    let report = daemon.json(&format!("report {id}"));
    daemon.json(&format!("delete {id}"));
    report
}

/// Those that read a recording get `recorded`; the others get a new session on the job.
async fn time_calls(daemon: &Daemon, pid: u32, recorded: SessionId) {
    let mut client = TracerClient::connect(daemon.address())
        .await
        .unwrap()
        .max_decoding_message_size(usize::MAX);
    macro_rules! time {
        ($call:ident($request:expr)) => {{
            let start = Instant::now();
            let reply = client.$call($request).await.unwrap().into_inner();
            print!(" {} {:.1}", stringify!($call), start.elapsed().as_secs_f64() * 1e3);
            reply
        }};
    }
    let target = Target { kind: Some(Kind::Pid(pid)) };
    let request = StartRequest { target: Some(target.clone()), ..StartRequest::default() };
    let session = time!(start(request)).session;
    time!(sync(SyncRequest { session, last: true }));
    time!(set(SetRequest { session, domains: vec!["wait".into()] }));
    time!(watch(WatchRequest { session, domains: Vec::new() }));
    time!(stop(SessionId { session }));
    time!(delete(SessionId { session }));
    time!(inspect(target));
    time!(get_report(recorded));
    time!(get_causal_profile(CausalRequest { session: recorded.session, ..Default::default() }));
    let mut chunks = time!(fetch(recorded));
    let start = Instant::now();
    while chunks.message().await.unwrap().is_some() {}
    print!("+{:.1}", start.elapsed().as_secs_f64() * 1e3);
    time!(list(Empty {}));
    time!(get_status(Empty {}));
    time!(get_agents(Empty {}));
    time!(get_domains(Empty {}));
    time!(doctor(Empty {}));
}
