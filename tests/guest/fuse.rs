//! Files that a user serves, and that may never answer.

use std::process::Command;

use rocprofsys_tests::{Daemon, Json, WORKLOADS, Workload, as_user, eventually, shell, workload};

#[test]
fn a_file_system_that_never_answers_costs_only_what_is_on_it() {
    let daemon = Daemon::start();
    shell("mkdir /run/served");
    let server = Workload::launch(Command::new("bindfs").args(["-f", WORKLOADS, "/run/served"]));
    eventually("the mount", || std::fs::metadata("/run/served/libstub.so").ok());
    let mut job = Workload::spawn(
        workload("hangs backed /run/served/shapes")
            .env("PADDING", "x".repeat(3 * 4096))
            .env("LD_PRELOAD", "/run/served/libstub.so"),
    );
    job.step();
    Workload::await_blocked(job.pid().into(), 1);
    shell(&format!("kill -STOP {}", server.pid()));

    let inspection = daemon.json(&format!("inspect --pid {}", job.pid()));
    assert!(inspection["threads"].mentions("idle_worker"), "{inspection}");
    assert!(inspection["not_measured"].mentions("libstub.so has no symbols: it is on a FUSE"));
    let report = daemon.attach(&job, "").stop();
    assert_eq!(report["coverage"].with("function", "pthread_create")["status"], "full");
    let readers = shell(&format!("grep -l reader /proc/{}/task/*/comm", daemon.pid()));
    let is_left_behind = |comm: &&str| {
        let stack = std::fs::read_to_string(comm.replace("comm", "stack")).unwrap();
        stack.contains("environ_read")
    };
    assert_eq!(readers.lines().filter(is_left_behind).count(), 1);
    drop(server);
    shell("umount --lazy /run/served");
}

#[test]
fn a_users_overlay_on_fuse_is_not_probed() {
    let daemon = Daemon::start();
    shell(&format!(
        "chmod 666 /dev/fuse; cd /run; mkdir -p theirs/files theirs/served theirs/empty theirs/overlay
         cp {WORKLOADS}/libstub.so {WORKLOADS}/hangs theirs/files; chown -R 42001:42001 theirs"
    ));
    let script = "cd /run/theirs; setpriv --pdeathsig KILL bindfs -f files served &
        until [ -e served/libstub.so ]; do sleep 0.1; done
        mount -t overlay -o lowerdir=served:empty none overlay
        LD_PRELOAD=overlay/libstub.so exec files/hangs healthy";
    let mut contained = Command::new("/usr/bin/unshare");
    contained.args(["--map-root-user", "--mount", "sh", "-ec", script]);
    let job = Workload::spawn(&mut as_user(&contained, 42001));
    let report = daemon.attach(&job, "").stop();
    assert!(report["not_measured"].mentions("an overlay that may rest on FUSE"), "{report}");
    assert!(!report["coverage"].mentions("libstub.so"), "{report}");
}
