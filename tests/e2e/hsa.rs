//! The HSA and marker domains, on a stub runtime and on the real one.

use rocprofsys_tests::{Daemon, Json, TOOLS, Workload, assert_close, workload};
use serde_json::json;

#[test]
fn every_hsa_domain_has_counts_arguments_and_results() {
    let options = "--domain hsa_core,hsa_amd_ext,hsa_image,hsa_finalize,marker,wait";
    let (said, report) = Daemon::start().trace(&mut Workload::start("gpu_job every"), options);
    for (domain, function, count, results) in [
        ("hsa_core", "hsa_init", 1, json!({"HSA_STATUS_SUCCESS": 1})),
        ("hsa_core", "hsa_signal_destroy", 1, json!({"HSA_STATUS_SUCCESS": 1})),
        (
            "hsa_amd_ext",
            "hsa_amd_memory_pool_allocate",
            3,
            json!({"HSA_STATUS_SUCCESS": 2, "HSA_STATUS_ERROR_OUT_OF_RESOURCES": 1}),
        ),
        ("hsa_amd_ext", "hsa_amd_call_from_the_future", 1, json!({"0": 1})),
        ("hsa_image", "hsa_ext_image_destroy", 2, json!({"HSA_STATUS_ERROR_INVALID_ARGUMENT": 2})),
        (
            "hsa_finalize",
            "hsa_ext_program_destroy",
            4,
            json!({"HSA_STATUS_ERROR_INVALID_ARGUMENT": 4}),
        ),
        ("marker", "roctxMarkA", 5, json!({})),
    ] {
        let call = report["calls"].with("function", function);
        assert_eq!(
            (call["domain"].text(), call["count"].number(), &call["results"]),
            (domain, count, &results),
            "{function}"
        );
    }
    let copy = report["log"].with("function", "hsa_amd_memory_async_copy");
    let queue = report["log"].with("function", "hsa_queue_create");
    let copied = ["src", "src_agent", "dst_agent", "size", "num_dep_signals", "completion_signal"]
        .map(|name| copy.argument(name));
    assert_eq!(
        copied,
        [said["small"].text(), "agent 0 (cpu)", "agent 2 (gpu)", "1000", "2", "0x5151"]
    );
    assert_eq!(
        ["private_segment_size", "group_segment_size", "queue"].map(|name| queue.argument(name)),
        ["33", "44", "0x7000"]
    );

    let hsa = &report["hsa"];
    assert_eq!(
        hsa["copies"],
        json!([
            {"direction": "device_to_host", "size_class_bytes": 512, "count": 1, "bytes": 300},
            {"direction": "host_to_device", "size_class_bytes": 1024, "count": 3, "bytes": 3000},
        ])
    );
    assert_eq!(
        ["allocated_bytes", "outstanding_bytes", "peak_bytes"]
            .map(|key| hsa["pools"][0][key].number()),
        [6000, 5000, 6000]
    );
    assert_eq!(
        (&hsa["queues"][0]["packets"], &hsa["queues"][0]["destroyed"], &hsa["code_objects"]),
        (&json!(1024), &json!(true), &json!(1))
    );
    let sum = |key| json!(hsa["waits"].column(key).into_iter().map(Json::number).sum::<u64>());
    assert_close(&sum("asleep_ns"), &said["asleep_ns"], 30);
    assert_close(
        &sum("total_ns"),
        &json!(said["asleep_ns"].number() + said["spinning_ns"].number()),
        10,
    );

    let upload = report["ranges"].with("name", "upload");
    assert_eq!(
        ["count", "hsa_calls", "copied_bytes", "allocated_bytes", "failed_calls"]
            .map(|key| upload[key].number()),
        [1, 6, 3000, 6000, 1]
    );
    assert_eq!(
        ["tick", "step", "request", "waits"]
            .map(|name| report["ranges"].with("name", name)["count"].number()),
        [5, 1, 1, 1]
    );
}

#[test]
fn by_default_only_the_calls_that_bear_on_a_slow_job_are_traced() {
    let (_, report) = Daemon::start().trace(&mut Workload::start("gpu_job every"), "");
    assert_eq!(
        ["hsa_queue_create", "hsa_signal_destroy", "hsa_ext_image_destroy"]
            .map(|name| report.count(name)),
        [1, 0, 0]
    );
    assert!(!report["coverage"].mentions("hsa_signal_destroy"), "it was never probed");
}

/// Field case 5, and the hung job whose waiting thread holds a lock.
#[test]
fn a_spinning_wait_is_shown_as_a_wait_and_summed_across_retries() {
    let daemon = Daemon::start();
    let mut job = Workload::start("gpu_job stuck");
    let session = daemon.attach(&job, "");
    let said = job.step();
    Workload::await_blocked(job.pid().into(), 2);
    std::thread::sleep(std::time::Duration::from_millis(1300));
    let report = session.stop();
    let wait = report["hsa"]["waits"].with("signal", said["signal"].clone());
    assert!(
        wait["timeouts"].number() >= 8
            && wait["total_ns"].number() >= 1_200_000_000
            && wait["in_progress"] == true,
        "{wait}"
    );
    assert_close(&wait["spinning_ns"], &wait["total_ns"], 5);
    assert_close(
        &report["threads"].with("tid", said["tid"].clone())["time"]["gpu_ns"],
        &wait["total_ns"],
        5,
    );
    assert!(
        report["findings"]
            .items()
            .iter()
            .any(|found| found["kind"] == "hsa_wait" && found.mentions(said["signal"].text())),
        "{}",
        report["findings"]
    );

    let inspection = daemon.json(&format!("inspect --pid {}", job.pid()));
    let thread = inspection["threads"].with("tid", said["tid"].clone());
    assert_eq!(
        (thread["state"].text(), thread["waits_on"]["kind"].text()),
        ("spinning", "hsa_signal")
    );
    assert!(thread["stack"].mentions("synchronize_stream"), "{thread}");
    let finding = inspection["findings"].with("kind", "hsa_wait");
    assert!(finding.mentions("`stream_lock`") && finding.mentions("2 more threads"), "{finding}");
}

/// Field case 7.
#[test]
fn a_call_may_return_on_another_thread() {
    let (_, report) = Daemon::start().trace(&mut Workload::start("gpu_job fibers"), "");
    let call = report["calls"].with("function", "hsa_iterate_agents");
    assert_eq!((call["count"].number(), call["returned"].number()), (20, 20));
}

#[test]
fn the_real_runtimes_result_is_reported() {
    let daemon = Daemon::start();
    for libraries in [String::new(), format!("{TOOLS}/rocr/lib")] {
        let (said, report) = daemon.trace(
            &mut Workload::spawn(workload("hsa_real").env("LD_LIBRARY_PATH", &libraries)),
            "",
        );
        let status = said["status"].number();
        let results = &report["calls"].with("function", "hsa_init")["results"];
        let name =
            if status == 0 { "HSA_STATUS_SUCCESS" } else { "HSA_STATUS_ERROR_OUT_OF_RESOURCES" };
        assert!(
            [0, 0x1008].contains(&status) && *results == json!({name: 1}),
            "{status}: {results}"
        );
        assert_eq!(report["findings"].mentions("`hsa_init` failed"), status != 0);
    }
}
