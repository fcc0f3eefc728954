groups:
  - name: rocprofsys
    rules:
      - record: job_id:rocprofsys_thread_seconds:rate5m
        expr: sum by (job_id, state) (rate(rocprofsys_job_thread_seconds_total{job_id!="none"}[5m]))
      - record: rank:rocprofsys_work_seconds:rate5m
        expr: sum by (job_id, rank, instance) (rate(rocprofsys_job_rank_work_seconds_total{job_id!="none"}[5m]))

      - alert: RocprofsysJobStalled
        # On every one of its hosts: some ranks may rightly wait while others work.
        expr: min by (job_id) (rocprofsys_job_stalled_seconds) > 300
        labels:
          severity: warning
        annotations:
          summary: "Job {{ $labels.job_id }} waits and does no work. Run: rocprofsysctl --hosts LIST inspect --job {{ $labels.job_id }}"

      - alert: RocprofsysStraggler
        expr: >
          rank:rocprofsys_work_seconds:rate5m > 0.2
          and rank:rocprofsys_work_seconds:rate5m
            > on (job_id) group_left () 1.5 * quantile by (job_id) (0.5, rank:rocprofsys_work_seconds:rate5m)
        for: 10m
        labels:
          severity: info
        annotations:
          summary: "The other ranks of job {{ $labels.job_id }} wait for rank {{ $labels.rank }} on {{ $labels.instance }}."

      - alert: RocprofsysJobMisplaced
        expr: >
          sum by (job_id, instance) (rate(rocprofsys_job_far_cpu_seconds_total[5m]))
          / sum by (job_id, instance) (rate(rocprofsys_job_thread_seconds_total{state="running"}[5m])) > 0.5
        for: 10m
        labels:
          severity: info
        annotations:
          summary: "Job {{ $labels.job_id }} runs far from its GPUs on {{ $labels.instance }}."

      - alert: RocprofsysLosingEvents
        expr: increase(rocprofsys_lost_events_total[10m]) > 0
        labels:
          severity: info
        annotations:
          summary: "The tracer on {{ $labels.instance }} is losing events of its {{ $labels.source }}."
