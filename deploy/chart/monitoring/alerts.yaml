# Prometheus's alert rules for a service that it scrapes as the job "gpufleet". See docs/monitoring.md.
groups:
  - name: gpufleet-service
    rules:
      # A standby refuses scrapes, so one replica that answers is enough.
      - alert: GpufleetDown
        expr: absent(up{job="gpufleet"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape gpufleet. If it is down, running jobs go on and no job starts.
          remedy: Read the target's error in Prometheus. For a 401, give Prometheus a new token. Otherwise read the service's log, and run `gpufleet doctor`.

      - alert: GpufleetClusterDown
        expr: gpufleet_cluster_up{job="gpufleet"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.cluster }} does not answer gpufleet, and gets no new jobs."
          remedy: "`gpufleet status` shows the cluster's error, and `gpufleet doctor` checks its address and rights."

      - alert: GpufleetReloadFailed
        expr: gpufleet_reload_failed{job="gpufleet"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The fleet file was refused. The old settings are in force, and a restart would fail.
          remedy: "`gpufleet status` says what is wrong. Correct the file or undo the edit, and save it again."

      - alert: GpufleetDiskNearlyFull
        expr: gpufleet_disk_free_bytes{job="gpufleet"} / gpufleet_disk_size_bytes{job="gpufleet"} < 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Only {{ $value | humanizePercentage }} of the state folder's disk is free.
          remedy: Enlarge the volume, or move the files in the state folder's history.archive elsewhere.

      - alert: GpufleetDiskFull
        expr: gpufleet_disk_full{job="gpufleet"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The state folder's disk is full, so gpufleet accepts no jobs.
          remedy: Free some space there, and do not restart the service until then. It resumes by itself.

      - alert: GpufleetSlowPasses
        expr: histogram_quantile(0.9, sum by (job, le) (rate(gpufleet_pass_duration_seconds_bucket{job="gpufleet"}[10m]))) > 2.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One scheduling pass in ten takes over {{ $value | humanizeDuration }}, which delays starts and the API.
          remedy: Give the service a CPU of its own, and check that it is not throttled. Look for a flood of jobs with `gpufleet status`.

      - alert: GpufleetApiErrors
        expr: increase(gpufleet_http_answers_total{job="gpufleet", status="500"}[10m]) > 3
        labels: {severity: warning}
        annotations:
          summary: The API is failing with internal errors.
          remedy: The service's log has a traceback for each. Report it as a bug.

      - alert: GpufleetWebhookFailing
        expr: gpufleet_webhook_oldest_seconds{job="gpufleet"} > 900
        labels: {severity: warning}
        annotations:
          summary: A message for the webhook {{ $labels.webhook }} has waited for {{ $value | humanizeDuration }}.
          remedy: The service's log has the receiver's answer. Repair the receiver, or correct its address in the fleet file.

      - alert: GpufleetWebhookDropped
        expr: increase(gpufleet_webhook_messages_total{job="gpufleet", result="dropped"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: Messages for the webhook {{ $labels.webhook }} were given up, and will not be sent.
          remedy: Repair the receiver. `gpufleet export` has the jobs that ended meanwhile.

  - name: gpufleet-jobs
    rules:
      # Jobs that wait for a limit, a budget or another job could not use the idle GPUs, and are left out.
      - alert: GpufleetJobsWaitBesideIdleGpus
        expr: |
          sum by (job) (gpufleet_gangs_that_fit{job="gpufleet", gpus="1"}) / sum by (job) (gpufleet_gpus{job="gpufleet"}) > 0.25
          and
          sum by (job) (gpufleet_jobs_waiting{job="gpufleet", cause=~"capacity|fragmentation|cpu-or-memory|network-fragmentation|topology|reserved|behind"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Jobs have waited for an hour while {{ $value | humanizePercentage }} of the GPUs are idle.
          remedy: Run `gpufleet why` on the first job in the queue. It may ask for a scarce type of GPU, for too many CPUs, or for whole nodes that jobs which cannot be moved are on.

      - alert: GpufleetLongWaits
        expr: |
          histogram_quantile(0.9, sum by (job, team, le) (rate(gpufleet_job_wait_seconds_bucket{job="gpufleet"}[6h]))) > 8 * 3600
          and
          sum by (job, team) (increase(gpufleet_job_wait_seconds_count{job="gpufleet"}[6h])) >= 10
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: One in ten of the jobs of {{ $labels.team }} that started lately had waited for over eight hours.
          remedy: Compare the team's quota with what it holds. `gpufleet export` and `gpufleet plan` show what more GPUs would gain.

      # A job that never starts is in no histogram.
      - alert: GpufleetJobWaitsForDays
        expr: gpufleet_oldest_waiting_seconds{job="gpufleet"} > 3 * 86400
        labels: {severity: warning}
        annotations:
          summary: A job that was submitted {{ $value | humanizeDuration }} ago is waiting.
          remedy: Find it with `gpufleet status`, and run `gpufleet why` on it.

      - alert: GpufleetStartsFailing
        expr: increase(gpufleet_events_total{job="gpufleet", kind="failed-start"}[30m]) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Jobs keep failing to start.
          remedy: The service's log says why, after "could not start". If one node is at fault, run `gpufleet drain` on it.

      - alert: GpufleetManyNodesClosed
        expr: gpufleet_nodes_closed{job="gpufleet"} / gpufleet_nodes{job="gpufleet"} > 0.25
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the nodes of {{ $labels.cluster }} take no new jobs."
          remedy: "`gpufleet status --nodes` says why each is closed. End a drain that is over with `gpufleet drain --undo`."

      - alert: GpufleetSpendingCapNearlyUsed
        expr: gpufleet_cap_charged{job="gpufleet"} / (gpufleet_cap{job="gpufleet"} > 0) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of this period's spending cap is spent or committed."
          remedy: Raise `spending_cap` in the fleet file, or let jobs wait for owned GPUs until the next period.

      - alert: GpufleetBudgetNearlyUsed
        expr: gpufleet_team_budget_charged{job="gpufleet"} / (gpufleet_team_budget{job="gpufleet"} > 0) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.team }} has used or committed {{ $value | humanizePercentage }} of its budget of {{ $labels.unit }}."
          remedy: Tell the team, or raise its budget in the fleet file. `gpufleet usage` shows who used it.
