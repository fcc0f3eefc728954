//! The monitor's cost on a node, and one question to many.

use std::time::Duration;

use rocprofsys_tests::cluster::{Authority, Cgroup, remote_config};
use rocprofsys_tests::{Daemon, Json, Workload, ctl, json_of, shell, workload};

use crate::measure::{compare, cpu_ns, goal, milliseconds};

/// With its helpers, and with the kernel's memory for the maps that it has not mapped.
fn megabytes(daemon: &Daemon) -> f64 {
    let script = format!("cd /proc; for pid in {0} $(cat {0}/task/*/children); do awk '/^Pss:/ {{ print $2 * 1024 }}' $pid/smaps_rollup; done
        for map in $(grep -l 'map_type:.1$' {0}/fdinfo/*); do grep -h -e memlock -e map_id $map | xargs; done | sort -u | cut -d' ' -f2", daemon.pid());
    shell(&script).lines().flat_map(str::parse::<f64>).sum::<f64>() / 1e6
}

pub fn monitor() {
    goal("An idle daemon, MB", megabytes(&Daemon::start()), 30.0);
    let cgroup = Cgroup::create();
    let daemon = Daemon::with_config(&format!(
        "[monitor]\nmetrics = '127.0.0.1:9390'\ncgroups = ['{}']",
        cgroup.path
    ));
    let job = Workload::launch(&mut workload("shapes crowd 600"));
    cgroup.add("slurmstepd.scope/job_7", job.pid());
    std::thread::sleep(Duration::from_secs(5));
    let before = cpu_ns(daemon.pid());
    let seconds = 15;
    std::thread::sleep(Duration::from_secs(seconds));
    let mut page = String::new();
    let scrape =
        milliseconds(|| page = shell("curl --silent --noproxy '*' http://127.0.0.1:9390/metrics"));
    assert!(page.contains("job_id=\"7\""));
    goal(
        "Its CPU over a busy job, % of one core",
        (cpu_ns(daemon.pid()) - before) / seconds as f64 / 1e7,
        0.5,
    );
    goal("Its memory, MB", megabytes(&daemon), 100.0);
    println!(
        "One scrape: {scrape:.0} ms, {} series",
        page.lines().filter(|line| !line.starts_with('#')).count()
    );
}

/// Ten daemons each answer on 50 addresses of the loopback.
pub fn query() {
    let cgroup = Cgroup::create();
    let authority = Authority::create();
    let names = Vec::from_iter((1..=50).map(|host| format!("IP:127.1.0.{host}")));
    let config = remote_config(&authority.issue("host", &names.join(","), 1), "ops = 'role:admin'")
        + "[limits]\nattaches_per_minute = 100000";
    let ports = Vec::from_iter((7390..7400).map(|port| format!(":{port}")));
    let _daemons = Vec::from_iter(
        ports.iter().map(|port| Daemon::with_config(&config.replace(":7390", port))),
    );
    let everyone =
        &Vec::from_iter(ports.iter().map(|port| format!("127.1.0.[1-50]{port}"))).join(",");
    let _rank = cgroup.rank("host", 0, "waiting");
    let ops = authority.issue("ops", "DNS:ops", 1);
    let ask = |hosts: &str, command: &str, expected: usize| {
        let mut command = ctl(&format!(
            "--json --tls-dir {} --timeout 60s --hosts {hosts} {command}",
            ops.display()
        ));
        milliseconds(|| assert_eq!(json_of(&mut command)["hosts"].items().len(), expected))
    };
    let [_, _, all] = compare(
        "ms",
        5,
        [
            ("inspect --job on one endpoint", &|| ask("127.1.0.1", "inspect --job 7", 1)),
            ("status on 500", &|| ask(everyone, "status", 500)),
            ("inspect --job on 500, all served by this machine", &|| {
                ask(everyone, "inspect --job 7", 500)
            }),
        ],
    );
    goal("500 endpoints, ms", all.median(), 2000.0);
}
