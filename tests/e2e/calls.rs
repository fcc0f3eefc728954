//! Exact counts, arguments and results in the pthread and NUMA domains.

use rocprofsys_tests::{Daemon, Json, Workload};
use serde_json::{Value, json};

const LOCK_DOMAINS: &str = "--domain mutex,rwlock,spin,barrier,cond";

fn check_every_lock_call(program: &str, has_clock_variants: bool) -> (Value, Value) {
    let (said, report) =
        Daemon::start().trace(&mut Workload::start(&format!("{program} every")), LOCK_DOMAINS);
    let clock = u64::from(has_clock_variants);
    let expected = [
        ("mutex_lock", 11, json!({})),
        ("mutex_unlock", 15 + clock, json!({})),
        ("mutex_trylock", 5, json!({"0": 1, "16": 4})),
        ("mutex_timedlock", 3, json!({"0": 3})),
        ("mutex_clocklock", clock, json!({"0": 1})),
        ("rwlock_rdlock", 12, json!({})),
        ("rwlock_wrlock", 1, json!({})),
        ("rwlock_tryrdlock", 5, json!({"16": 5})),
        ("rwlock_trywrlock", 2, json!({"16": 2})),
        ("rwlock_unlock", 14 + clock, json!({})),
        ("rwlock_timedrdlock", 1, json!({"0": 1})),
        ("rwlock_timedwrlock", 3, json!({"110": 3})),
        ("rwlock_clockrdlock", clock, json!({"0": 1})),
        ("rwlock_clockwrlock", clock, json!({"110": 1})),
        ("spin_lock", 13, json!({})),
        ("spin_trylock", 2, json!({"0": 1, "16": 1})),
        ("spin_unlock", 14, json!({})),
        ("barrier_wait", 9, json!({})),
        ("cond_timedwait", 6, json!({"110": 6})),
        ("cond_clockwait", clock, json!({"110": 1})),
        ("cond_signal", 7, json!({})),
        ("cond_broadcast", 8, json!({})),
    ];
    let expected: Vec<_> = expected
        .into_iter()
        .filter(|row| row.1 > 0)
        .map(|(name, count, results)| (format!("pthread_{name}"), count, results))
        .collect();
    let found = report["calls"].items().iter().map(|call| {
        (call["function"].text().to_owned(), call["count"].number(), call["results"].clone())
    });
    assert_eq!(found.collect::<Vec<_>>(), expected, "{program}: {}", report["not_measured"]);
    (said, report)
}

#[test]
fn every_lock_call_is_counted_with_its_argument_and_result() {
    let (said, report) = check_every_lock_call("pthreads", true);
    let log = &report["log"];
    assert_eq!(log.with("function", "pthread_mutex_unlock").argument("mutex"), said["mutex"]);
    assert_eq!(log.with("function", "pthread_cond_timedwait").argument("mutex"), said["mutex"]);
    assert_eq!(log.with("function", "pthread_rwlock_wrlock").argument("rwlock"), said["rwlock"]);
    assert_eq!(report["locks"].with("name", "rwlock")["acquisitions"], 15);
    assert!(
        report["coverage"].with("function", "pthread_spin_unlock")["note"]
            .mentions("pthread_spin_init")
    );
}

#[test]
fn so_it_is_on_older_newer_and_static_glibc() {
    check_every_lock_call("pthreads_2.28", false);
    check_every_lock_call("pthreads_2.39", true);
    check_every_lock_call("pthreads_static", true);
}

/// Field case 9.
#[test]
fn both_versions_of_a_function_count_once() {
    let daemon = Daemon::start();
    for program in ["pthreads", "pthreads_2.28", "pthreads_2.39"] {
        let (_, report) =
            daemon.trace(&mut Workload::start(&format!("{program} versions")), "--domain cond");
        assert_eq!(
            [report.count("pthread_cond_signal"), report.count("pthread_cond_timedwait")],
            [12, 5],
            "{program}"
        );
    }
}

#[test]
fn threads_old_and_new_are_described() {
    let mut workload = Workload::start("pthreads threads");
    let (said, report) = Daemon::start().trace(&mut workload, "");
    let elder = report["threads"].with("name", "elder");
    let newcomer = report["threads"].with("name", "newcomer");
    assert_eq!(
        (&elder["handle"], elder["start_routine"].text(), &elder["parent_tid"]),
        (&said["elder"], "elder", &Value::Null)
    );
    assert_eq!(
        (&newcomer["handle"], newcomer["start_routine"].text()),
        (&said["newcomer"], "newcomer")
    );
    assert_eq!(newcomer["parent_tid"], workload.pid());
    assert!(elder["end_ns"].is_null() && newcomer["end_ns"].is_u64());

    let call = |function| report["log"].with("function", function);
    let create = call("pthread_create");
    assert_eq!(
        [create.argument("thread"), create.argument("func"), create.argument("arg")],
        [said["newcomer"].text(), "newcomer", "0x2a"]
    );
    assert_eq!(
        (call("pthread_join").argument("thread"), &call("pthread_join")["result"]),
        (said["newcomer"].text(), &json!("0"))
    );
    assert_eq!(call("pthread_setaffinity_np").argument("cpus"), "0");
    assert_eq!(call("pthread_exit").argument("retval"), "0x2a");
    assert!(report["log"].items().iter().any(
        |call| call["function"] == "pthread_setname_np" && call.argument("name") == "newcomer"
    ));
}

#[test]
fn numa_calls_have_their_arguments_results_and_nesting() {
    let (said, report) = Daemon::start().trace(&mut Workload::start("numa every"), "--domain numa");
    let line = |call: &Value| {
        let shown = call["arguments"]
            .items()
            .iter()
            .filter(|argument| !["maxnode", "pages"].contains(&argument["name"].text()));
        let values: Vec<_> = shown.map(|argument| argument["value"].text()).collect();
        let line = format!(
            "{}{}({}) {}",
            " ".repeat(call["depth"].number() as usize),
            call["function"].text(),
            values.join(" "),
            call["result"].as_str().unwrap_or("-")
        );
        // Growing in place keeps the address.
        let names = ["plain", "local", "spread", "bound", "grown"].into_iter();
        names.fold(line, |line, name| {
            line.replace(said[name].text(), &name.replace("grown", "local"))
        })
    };
    let all_nodes = std::fs::read_to_string("/sys/devices/system/node/online").unwrap();
    let interleave = format!(" mbind(spread 12288 MPOL_INTERLEAVE {} 0) 0", all_nodes.trim());
    let expected = [
        "numa_alloc(4096) plain",
        "numa_alloc_local(8192) local",
        " mbind(local 8192 MPOL_LOCAL 0x0 0) 0",
        "numa_alloc_interleaved(12288) spread",
        &interleave,
        "numa_alloc_onnode(16384 0) bound",
        " mbind(bound 16384 MPOL_BIND 0 0) 0",
        "numa_realloc(local 8192 20480) local",
        "mbind(plain 4096 MPOL_PREFERRED 0 0) 0",
        "mbind(plain 4096 MPOL_BIND 40 0) -1",
        "migrate_pages(0 0 0) 0",
        "numa_migrate_pages(0 0 0) 0",
        " migrate_pages(0 0 0) 0",
        "move_pages(0 2 [0 x2] [0, -14] 2) 0",
        "numa_move_pages(0 1 0x0 [0] 0) 0",
        " move_pages(0 1 0x0 [0] 0) 0",
        "numa_free(spread 12288) -",
    ];
    assert_eq!(report["log"].items().iter().map(line).collect::<Vec<_>>(), expected);
    assert_eq!(report["numa"]["page_failures"], json!({"EFAULT": 1}));
    assert_eq!(report["numa"]["policies"].with("mode", "MPOL_PREFERRED")["bytes"], 4096);
    assert!(
        report["findings"].with("kind", "failed_call").mentions("`mbind` failed in 1 of 5 calls")
    );
}
