# promtool test rules tests/prometheus-rules.test.yml
rule_files: [../config/prometheus-rules.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'rocprofsys_job_stalled_seconds{job_id="1", instance="a"}', values: 0+60x30}
      - {series: 'rocprofsys_job_stalled_seconds{job_id="2", instance="a"}', values: 0+60x30}
      - {series: 'rocprofsys_job_stalled_seconds{job_id="2", instance="b"}', values: 0x30}
      - {series: 'rocprofsys_job_rank_work_seconds_total{job_id="3", rank="0", instance="a"}', values: 0+20x30}
      - {series: 'rocprofsys_job_rank_work_seconds_total{job_id="3", rank="1", instance="a"}', values: 0+21x30}
      - {series: 'rocprofsys_job_rank_work_seconds_total{job_id="3", rank="2", instance="b"}', values: 0+58x30}
      - {series: 'rocprofsys_job_far_cpu_seconds_total{job_id="4", instance="a"}', values: 0+50x30}
      - {series: 'rocprofsys_job_far_cpu_seconds_total{job_id="5", instance="a"}', values: 0+5x30}
      - {series: 'rocprofsys_job_thread_seconds_total{job_id="4", state="running", instance="a"}', values: 0+60x30}
      - {series: 'rocprofsys_job_thread_seconds_total{job_id="5", state="running", instance="a"}', values: 0+60x30}
      - {series: 'rocprofsys_lost_events_total{source="sessions", instance="a"}', values: 0+1x30}
      - {series: 'rocprofsys_lost_events_total{source="sessions", instance="b"}', values: 7x30}
    alert_rule_test:
      - {eval_time: 4m, alertname: RocprofsysJobStalled, exp_alerts: []}
      - eval_time: 20m
        alertname: RocprofsysJobStalled
        exp_alerts:
          - exp_labels: {job_id: "1", severity: warning}
            exp_annotations: {summary: "Job 1 waits and does no work. Run: rocprofsysctl --hosts LIST inspect --job 1"}
      - eval_time: 20m
        alertname: RocprofsysStraggler
        exp_alerts:
          - exp_labels: {job_id: "3", rank: "2", instance: b, severity: info}
            exp_annotations: {summary: "The other ranks of job 3 wait for rank 2 on b."}
      - eval_time: 20m
        alertname: RocprofsysJobMisplaced
        exp_alerts:
          - exp_labels: {job_id: "4", instance: a, severity: info}
            exp_annotations: {summary: "Job 4 runs far from its GPUs on a."}
      - eval_time: 20m
        alertname: RocprofsysLosingEvents
        exp_alerts:
          - exp_labels: {source: sessions, instance: a, severity: info}
            exp_annotations: {summary: "The tracer on a is losing events of its sessions."}
