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
        workload("hangs wedged /run/served/shapes").env("LD_PRELOAD", "/run/served/libstub.so"),
    );
    job.step();
    Workload::await_blocked(job.pid().into(), 1);
    shell(&format!("kill -STOP {}", server.pid()));
    let inspect = format!("inspect --pid {}", job.pid());

    let inspection = daemon.json(&inspect);
    assert!(inspection["threads"].mentions("read_remotely"), "{inspection}");
    assert!(inspection["not_measured"].mentions("libstub.so has no symbols: it is on a FUSE"));

    job.step();
    let left_behind = [(); 2].map(|()| {
        let inspection = daemon.json(&inspect);
        assert_eq!(inspection["threads"].column("state"), ["io"; 2], "{inspection}");
        assert!(inspection["not_measured"].mentions("does not answer"), "{inspection}");
        shell(&format!("grep -l '(reader) D' /proc/{}/task/*/stat", daemon.pid()))
    });
    assert_eq!(left_behind[0], left_behind[1], "a second look leaves no more threads behind");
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
