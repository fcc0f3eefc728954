//! One user never sees another's data.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rocprofsys_tests::{
    Daemon, Json, WORKLOADS, Workload, as_user, eventually, failure, json_of, workload,
};
use serde_json::{Value, json};

const ALICE: u32 = 42001;
const BOB: u32 = 42002;

fn ask(daemon: &Daemon, uid: u32, line: &str) -> Value {
    json_of(&mut as_user(&daemon.command(&format!("--json {line}")), uid))
}

fn refusal(daemon: &Daemon, uid: u32, line: &str) -> String {
    failure(&mut as_user(&daemon.command(line), uid))
}

#[test]
fn a_user_traces_their_own_process_and_nobody_else_sees_it() {
    let daemon = Daemon::start();
    let mut job = Workload::spawn(&mut as_user(&workload("contend_mutex"), ALICE));
    let id = ask(&daemon, ALICE, &format!("start --pid {} --domain mutex", job.pid()))["session"]
        .number();
    job.step();
    for command in ["start", "inspect"] {
        assert!(
            refusal(&daemon, BOB, &format!("{command} --pid {}", job.pid()))
                .contains("it runs as another user")
        );
    }
    assert!(refusal(&daemon, BOB, &format!("start --uid {ALICE}")).contains("only root"));
    for command in
        ["report", "stop", "watch", "set", "delete", "export --format recording --output -"]
    {
        assert_eq!(
            refusal(&daemon, BOB, &format!("{command} {id}")).replace(&id.to_string(), "N"),
            refusal(&daemon, BOB, "report 77").replace("77", "N")
        );
    }
    assert_eq!(
        (&ask(&daemon, BOB, "list")["sessions"], &ask(&daemon, BOB, "status")["running_sessions"]),
        (&json!([]), &json!(0))
    );
    let report = ask(&daemon, ALICE, &format!("stop {id}"));
    assert!(
        report.count("pthread_mutex_lock") >= 20
            && report["locks"][0]["holders"].mentions("hold_lock"),
        "{report}"
    );
    assert_eq!(fs::metadata(daemon.path("state")).unwrap().permissions().mode() & 0o077, 0);
}

#[test]
fn a_setuid_exec_ends_the_users_view_of_it() {
    let daemon = Daemon::start();
    let privileged = daemon.path("privileged");
    fs::copy(format!("{WORKLOADS}/pthreads"), &privileged).unwrap();
    fs::set_permissions(&privileged, fs::Permissions::from_mode(0o4755)).unwrap();
    let script = format!("echo ready; read _; exec {} rounds", privileged.display());
    let mut job =
        Workload::spawn(&mut as_user(Command::new("/bin/sh").args(["-c", &script]), ALICE));
    let id =
        ask(&daemon, ALICE, &format!("start --pid {} --domain cond,sample", job.pid()))["session"]
            .number();
    job.nudge();
    assert_eq!(job.read_line(), "ready");
    job.step();
    let report = ask(&daemon, ALICE, &format!("stop {id}"));
    assert!(report["calls"] == json!([]) && !report["threads"].mentions("privileged"), "{report}");
    assert!(report["not_measured"].mentions("you may no longer trace it"));
    assert!(
        refusal(&daemon, ALICE, &format!("inspect --pid {}", job.pid())).contains("may not trace")
    );
}

/// Field case 13.
#[test]
fn a_process_that_reuses_the_pid_is_not_traced() {
    let daemon = Daemon::start();
    let script = r#""$0" rounds <&3 & first=$!; wait; echo $((first - 1)) > /proc/sys/kernel/ns_last_pid; "$0" rounds <&3 & [ $! = $first ] && wait"#;
    let program = format!("{WORKLOADS}/pthreads");
    let unshare = [
        "--pid",
        "--fork",
        "--mount-proc",
        "--kill-child",
        "sh",
        "-c",
        &format!("exec 3<&0; {script}"),
        &program,
    ];
    let mut job = Workload::spawn(Command::new("unshare").args(unshare));
    let child_of = |pid: u32| {
        fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))
            .unwrap()
            .trim()
            .parse::<u32>()
            .unwrap()
    };
    let first = child_of(child_of(job.pid()));
    let session = daemon.session(&format!("--pid {first} --domain cond"));
    job.step();
    rustix::process::kill_process(
        rustix::process::Pid::from_raw(first as i32).unwrap(),
        rustix::process::Signal::KILL,
    )
    .unwrap();
    assert_eq!(job.read_line(), "ready");
    job.step();
    eventually("the session to end", || {
        (session.report()["end_reason"] == "the target exited").then_some(())
    });
    assert_eq!(session.stop().count("pthread_cond_signal"), 3);
}

#[test]
fn a_client_in_a_pid_namespace_names_processes_by_its_own_numbers() {
    let daemon = Daemon::start();
    let client = daemon.command("--json inspect --pid 1");
    let mut command = Command::new("unshare");
    command
        .args(["--pid", "--fork", "sh", "-c", r#""$@"; :"#, "marked-shell"])
        .arg(client.get_program())
        .args(client.get_args());
    assert!(json_of(&mut command)["processes"][0]["command"].mentions("marked-shell"));
}
