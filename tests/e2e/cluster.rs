//! Jobs, remote clients, many hosts and Prometheus. All traffic stays in private networks.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use rocprofsys_tests::cluster::{Authority, Cgroup, enter_private_network, remote_config};
use rocprofsys_tests::{
    Daemon, Json, TOOLS, Workload, ctl, eventually, json_of, output_of, shell, workload,
};
use rustix::process::Signal;
use serde_json::{Value, json};

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const IDENTITIES: &str =
    "'ops@example.org' = 'role:admin', guest = 'nobody', dashboard = 'role:observer'";

fn remote(certificates: &Path, line: &str) -> Command {
    ctl(&format!("--json --tls-dir {} {line}", certificates.display()))
}

fn monitor(cgroup: &Cgroup) -> Daemon {
    enter_private_network();
    Daemon::with_config(&format!(
        "[monitor]\nmetrics = '127.0.0.1:9390'\ncgroups = ['{}']",
        cgroup.path
    ))
}

fn scrape() -> String {
    shell("curl --silent --noproxy '*' http://127.0.0.1:9390/metrics")
}

/// Field case 16.
#[test]
fn a_job_is_found_in_each_slurm_layout_and_its_series_end_with_it() {
    let cgroup = Cgroup::create();
    let daemon = monitor(&cgroup);
    for (id, layout) in [
        ("4100001", "slurm/uid_0/job_4100001/step_0/task_0"),
        ("4100002", "system.slice/slurmstepd.scope/job_4100002/step_0/user/task_0"),
        ("4100003", "system.slice/gpu07_slurmstepd.scope/job_4100003/step_0/user/task_0"),
        ("4100004", "system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_0/user/task_0"),
    ] {
        let job = Workload::spawn(workload("hangs healthy").envs([
            ("SLURM_JOB_ID", id),
            ("SLURM_PROCID", "0"),
            ("RANK", "5"),
        ]));
        cgroup.add(layout, job.pid());
        let found = &daemon.json(&format!("inspect --job {id}"))["processes"];
        assert_eq!(
            (found.column("pid"), &found[0]["workload"]["job"], &found[0]["workload"]["rank"]),
            (vec![&json!(job.pid())], &json!(id), &json!(5))
        );
        let series = format!("rocprofsys_job_threads{{job_id=\"{id}\",job_user=\"0\"}} 1");
        eventually(&series, || scrape().contains(&series).then_some(()));
        drop(job);
        eventually("its series to end", || (!scrape().contains(id)).then_some(()));
    }
}

#[test]
fn a_process_that_joins_a_cgroup_later_is_traced() {
    let cgroup = Cgroup::create();
    let daemon = Daemon::start();
    let first = Workload::start("pthreads rounds");
    let mut later = Workload::start("pthreads rounds");
    cgroup.add("", first.pid());
    let session = daemon.session(&format!("--cgroup {} --domain cond", cgroup.path));
    cgroup.add("below", later.pid());
    eventually("the newcomer", || (session.report()["gaps"] != json!([])).then_some(()));
    later.step();
    assert_eq!(session.stop().count("pthread_cond_signal"), 3);
}

#[test]
fn a_rank_that_waits_longer_for_its_gpu_is_the_straggler() {
    let cgroup = Cgroup::create();
    let daemon = Daemon::start();
    let start = |(rank, gpu_ms): (usize, u32)| {
        let mut command = workload(&format!("gpu_job rank {gpu_ms}"));
        let job = Workload::spawn(command.env("RANK", rank.to_string()));
        cgroup.add("", job.pid());
        job
    };
    let mut ranks = Vec::from_iter([2, 40, 2].into_iter().enumerate().map(start));
    let session = daemon.session(&format!("--cgroup {}", cgroup.path));
    ranks.iter_mut().for_each(|rank| drop(rank.step()));
    std::thread::sleep(std::time::Duration::from_secs(2));
    let report = session.stop();
    let straggler = report["findings"].with("kind", "straggler");
    assert!(straggler.mentions("rank 1 ") && straggler.mentions("for its GPU"), "{straggler}");
}

#[test]
fn prometheus_scrapes_the_monitor_and_alerts_on_a_planted_hang() {
    shell(&format!("promtool test rules {CHECKOUT}/tests/prometheus-rules.test.yml"));
    let cgroup = Cgroup::create();
    let daemon = monitor(&cgroup);
    let mut jobs = [(7, "hangs deadlock"), (8, "gpu_job stuck"), (9, "hangs rank 10")]
        .map(|(id, line)| (id, Workload::start(line)));
    for (id, job) in &mut jobs {
        cgroup.add(&format!("slurmstepd.scope/job_{id}"), job.pid());
        job.step();
    }
    // The shipped rule waits five minutes.
    fs::write(
        daemon.path("rules.yml"),
        fs::read_to_string(format!("{CHECKOUT}/config/prometheus-rules.yml"))
            .unwrap()
            .replace("> 300", "> 2"),
    )
    .unwrap();
    let config = "{global: {scrape_interval: 1s, evaluation_interval: 1s}, rule_files: [rules.yml], scrape_configs: [{job_name: a, static_configs: [{targets: ['127.0.0.1:9390']}]}]}";
    fs::write(daemon.path("prometheus.yml"), config).unwrap();
    let arguments = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:9090",
    ];
    let _prometheus = Workload::launch(
        Command::new("prometheus")
            .args(arguments)
            .current_dir(daemon.path(""))
            .stderr(Stdio::null()),
    );
    let query = |expression: &str| {
        let reply = Command::new("curl")
            .args([
                "--silent",
                "--noproxy",
                "*",
                "http://127.0.0.1:9090/api/v1/query",
                "--data-urlencode",
            ])
            .arg(format!("query={expression}"))
            .output();
        serde_json::from_slice::<Value>(&reply.unwrap().stdout).unwrap_or_default()
    };
    let firing = |job| {
        query(&format!(
            "ALERTS{{alertname='RocprofsysJobStalled', alertstate='firing', job_id='{job}'}}"
        ))["data"]["result"]
            .get(0)
            .is_some()
    };
    eventually("the deadlock's and the spinning job's alerts", || {
        (firing(7) && firing(8)).then_some(())
    });
    assert!(!firing(9));
    let dashboard: Value = serde_json::from_str(
        &fs::read_to_string(format!("{CHECKOUT}/config/grafana-dashboard.json")).unwrap(),
    )
    .unwrap();
    dashboard["panels"].items().iter().for_each(|panel| {
        assert_eq!(query(panel["targets"][0]["expr"].text())["status"], "success", "{panel}")
    });
}

#[test]
fn grpcurl_and_a_python_client_run_sessions_over_mutual_tls() {
    enter_private_network();
    let authority = Authority::create();
    let mut job = Workload::start("hangs deadlock");
    let daemon = Daemon::with_config(&remote_config(
        &authority.issue("host", "DNS:localhost", 1),
        IDENTITIES,
    ));
    let ops = authority.issue("ops", "email:ops@example.org", 1);
    let stubs = daemon.path("");
    job.step();
    Workload::await_blocked(job.pid().into(), 5);
    let grpcurl = |request: Value, method: &str| {
        let mut command = Command::new(format!("{TOOLS}/grpcurl/bin/grpcurl"));
        json_of(command.current_dir(&ops).args([
            "-cacert",
            "ca.pem",
            "-cert",
            "cert.pem",
            "-key",
            "key.pem",
            "-d",
            &request.to_string(),
            "localhost:7390",
            method,
        ]))
    };
    assert_eq!(grpcurl(json!({}), "grpc.health.v1.Health/Check")["status"], "SERVING");
    let started = grpcurl(json!({"target": {"pid": job.pid()}}), "rocprofsys.v1.Tracer/Start");
    assert_eq!(grpcurl(started, "rocprofsys.v1.Tracer/Stop")["findings"][0]["kind"], "deadlock");

    let python = format!("{TOOLS}/python/bin/python");
    let ops = ops.display();
    let stubs = stubs.display();
    shell(&format!(
        "cd {CHECKOUT}/proto; {python} -m grpc_tools.protoc -I . --python_out={stubs} --grpc_python_out={stubs} rocprofsys/v1/*.proto"
    ));
    assert!(
        shell(&format!(
            "PYTHONPATH={stubs} {python} {CHECKOUT}/docs/client.py localhost:7390 {ops} {}",
            job.pid()
        ))
        .starts_with("deadlock Deadlock:")
    );
}

#[test]
fn a_certificate_is_worth_only_what_the_configuration_says() {
    enter_private_network();
    let authority = Authority::create();
    let stranger = Authority::create();
    let job = Workload::start("hangs healthy");
    let host = authority.issue("host", "DNS:localhost", 1);
    let daemon = Daemon::with_config(&remote_config(&host, IDENTITIES));
    let refusal = |certificates: &Path| {
        let output =
            remote(certificates, &format!("--hosts localhost inspect --pid {}", job.pid()))
                .output()
                .unwrap();
        assert!(!output.status.success());
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["unreachable"][0]["error"]
            .text()
            .to_owned()
    };
    let foreign = stranger.issue("ops", "email:ops@example.org", 1);
    fs::copy(host.join("ca.pem"), foreign.join("ca.pem")).unwrap();
    for (certificates, reason) in [
        (foreign, "another authority"),
        (authority.issue("old", "email:ops@example.org", -1), "expired"),
        (authority.issue("unknown", "DNS:unknown", 1), "not in this host's remote.identities"),
        (authority.issue("guest", "DNS:guest", 1), "it runs as another user"),
        (authority.issue("dashboard", "DNS:dashboard", 1), "may not trace"),
    ] {
        let said = refusal(&certificates);
        assert!(said.contains(reason), "{reason}: {said}");
    }
    let anonymous = Command::new("curl")
        .args(["-sS", "--noproxy", "*", "--cacert"])
        .arg(host.join("ca.pem"))
        .arg("https://localhost:7390")
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&anonymous.stderr).contains("certificate required"),
        "{anonymous:?}"
    );

    let session = daemon.attach(&job, "");
    fs::write(
        daemon.path("config.toml"),
        remote_config(&stranger.issue("host", "DNS:localhost", 1), IDENTITIES),
    )
    .unwrap();
    daemon.signal(Signal::HUP);
    let mut report = remote(
        &stranger.issue("ops", "email:ops@example.org", 1),
        &format!("--hosts localhost report {}", session.id),
    );
    eventually("the new certificates", || report.output().unwrap().status.success().then_some(()));
    assert_eq!(json_of(&mut report)["state"], "running");
}

#[test]
fn one_command_finds_the_straggler_and_the_hang_among_twenty_hosts() {
    const HOSTS: usize = 22;
    enter_private_network();
    shell(
        "ip link add switch type bridge; ip address add 10.77.0.254/24 dev switch; ip link set switch up",
    );
    let cgroup = Cgroup::create();
    let authority = Authority::create();
    let addresses: Vec<_> = (1..=HOSTS).map(|host| format!("IP:10.77.0.{host}")).collect();
    let server = authority.issue("host", &addresses.join(","), 1);
    let ops = authority.issue("ops", "email:ops@example.org", 1);
    let start_host = |host: usize| {
        let config = format!(
            "{}[host]\nname = 'gpu{host}'\ncgroup_root = '{}/gpu{host}'",
            remote_config(&server, IDENTITIES),
            cgroup.path
        );
        let daemon =
            std::thread::spawn(move || (enter_private_network(), Daemon::with_config(&config)).1)
                .join()
                .unwrap();
        let pid = daemon.pid();
        shell(&format!("ip link add port{host} type veth peer eth0 netns {pid}; ip link set port{host} master switch up
            nsenter --target {pid} --net sh -c 'ip address add 10.77.0.{host}/24 dev eth0; ip link set eth0 up'"));
        daemon
    };
    let mut daemons: Vec<_> = (1..=HOSTS).map(start_host).collect();
    daemons[HOSTS - 2].end(Signal::KILL);
    daemons[HOSTS - 1].signal(Signal::STOP);
    let ask = |line: &str| {
        json_of(&mut remote(&ops, &format!("--hosts 10.77.0.[1-{HOSTS}] --timeout 8s {line}")))
    };
    let ranks = |usual, odd| {
        Vec::from_iter((1..=HOSTS).map(|host| {
            cgroup.rank(&format!("gpu{host}"), host, if host == 13 { odd } else { usual })
        }))
    };

    let hung = ranks("waiting", "hung");
    let answer = ask("inspect --job 7");
    let odd = answer["findings"].with("kind", "odd_one_out");
    assert!(
        odd.mentions(&format!(
            "rank 13 (pid {} on gpu13), blocked in `load_batch`",
            hung[12].pid()
        )) && odd.mentions("19 ranks"),
        "{odd}"
    );
    assert!(answer["findings"].with("kind", "deadlock").mentions("On 10.77.0.13"));
    assert!(
        answer["unreachable"].column("host") == ["10.77.0.21", "10.77.0.22"]
            && answer["unreachable"][1].mentions("no answer within 8s"),
        "{}",
        answer["unreachable"]
    );
    drop(hung);

    let _slow = ranks("1", "40");
    let answer = ask("start --job 7 --duration 2s");
    assert!(
        answer["findings"].with("kind", "straggler").mentions("rank 13")
            && answer["hosts"].items().len() == 20,
        "{}",
        answer["findings"]
    );
    let text =
        output_of(&mut ctl(&format!("--tls-dir {} --hosts 10.77.0.[1-3] domains", ops.display())));
    assert_eq!(text.matches("pthread_spin_lock").count(), 1, "hosts that agree are shown once");
}
