//! The package and its unit, under systemd.

use std::process::Command;

use rocprofsys_tests::{Json, SOURCES, TOOLS, Workload, as_user, json_of, shell, workload};

const USER: u32 = 42001;

#[test]
fn the_deb_installs_serves_a_user_and_goes_without_a_trace() {
    // Indexing the manual pages, which a trigger does, takes many minutes in a guest.
    let install = format!("dpkg --no-triggers --install {TOOLS}/../package/*.deb");
    shell(&format!(
        "{install}; systemctl start rocprofsysd || {{ journalctl -u rocprofsysd; exit 1; }}"
    ));
    println!(
        "{}",
        shell("systemd-analyze security --threshold=50 rocprofsysd").lines().last().unwrap()
    );
    let ask = |line: String| {
        json_of(&mut as_user(
            Command::new("/usr/bin/rocprofsysctl").arg("--json").args(line.split(' ')),
            USER,
        ))
    };
    assert_eq!(ask("doctor".into())["checks"].column("status"), ["ok"; 8]);

    shell(&format!("cp {SOURCES}/deadlock.py /run"));
    let mut python = Workload::spawn(&mut as_user(
        Command::new("/usr/bin/python3").arg("/run/deadlock.py"),
        USER,
    ));
    python.step();
    Workload::await_blocked(python.pid().into(), 3);
    let inspection = ask(format!("inspect --pid {}", python.pid()));
    assert!(inspection["findings"].mentions("deadlock.py:"), "{inspection}");

    let mut job = Workload::spawn(&mut as_user(&workload("pthreads rounds"), USER));
    let steps = [
        "systemctl reload rocprofsysd; systemctl restart rocprofsysd",
        &install,
        "dpkg --no-triggers --purge rocprofsys",
    ];
    let ids = steps.map(|step| {
        let id = ask(format!("start --pid {} --domain mutex", job.pid()))["session"].number();
        job.step();
        assert_eq!(job.breakpoints_in("pthread_mutex_lock").len(), 1);
        shell(step);
        assert!(job.breakpoints_in("pthread_mutex_lock").is_empty(), "after {step}");
        assert_eq!(shell("mount -t tracefs none /sys/kernel/tracing || :; cat /sys/kernel/tracing/uprobe_events"), "", "after {step}");
        id
    });
    shell(&format!("{install}; systemctl start rocprofsysd"));
    assert_eq!(ids.map(|id| ask(format!("report {id}")).count("pthread_mutex_lock")), [10; 3]);
    shell("dpkg --no-triggers --purge rocprofsys");
}

#[test]
fn the_rpm_installs_starts_and_goes() {
    // Debian keeps its own record of the C library that the package needs.
    let rpm = "rpm --nodeps --dbpath /run/rpm";
    shell(&format!("{rpm} --install {TOOLS}/../package/*.rpm; systemctl start rocprofsysd"));
    assert!(shell("rocprofsysctl status").contains("0 sessions running"));
    shell(&format!("{rpm} --erase rocprofsys"));
    shell("if systemctl is-active rocprofsysd || test -e /usr/bin/rocprofsysd; then exit 1; fi");
}
