# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: the last consumer goes
    interval: 1m
    input_series:
      - series: rabbitmq_detailed_queue_consumers{kind="jobs", pool="p"}
        values: 1 0x59
      - series: longshore_build_info{instance="a", pool="p"}
        values: 1x60
    alert_rule_test:
      - eval_time: 30m
        alertname: LongshoreNoWorker
        exp_alerts:
          - exp_labels: { pool: p, severity: critical }
            exp_annotations:
              summary: No worker is taking a pool's jobs.
              runbook: docs/runbook.md#longshorenoworker

  - name: a worker restarts
    interval: 1m
    input_series:
      - series: rabbitmq_detailed_queue_consumers{kind="jobs", pool="p"}
        values: 1x28 0 1x30
      - series: longshore_build_info{instance="a", pool="p"}
        values: 1x60
    alert_rule_test:
      - eval_time: 30m
        alertname: LongshoreNoWorker
        exp_alerts: []

  - name: the queue grows
    interval: 1m
    input_series:
      - series: rabbitmq_detailed_queue_messages_ready{kind="jobs", pool="p"}
        values: 10+5x60
    alert_rule_test:
      - eval_time: 30m
        alertname: LongshoreBacklogNotDraining
        exp_alerts:
          - exp_labels: { pool: p, severity: warning }
            exp_annotations:
              summary: Jobs have been waiting for 20 minutes, and their number is not falling.
              runbook: docs/runbook.md#longshorebacklognotdraining

  - name: a long queue shrinks
    interval: 1m
    input_series:
      - series: rabbitmq_detailed_queue_messages_ready{kind="jobs", pool="p"}
        values: 5000-50x60
    alert_rule_test:
      - eval_time: 30m
        alertname: LongshoreBacklogNotDraining
        exp_alerts: []

  - name: half of the jobs fail
    interval: 1m
    input_series:
      - series: longshore_jobs_total{instance="a", outcome="succeeded", code="none"}
        values: 0+5x60
      - series: longshore_jobs_total{instance="a", outcome="failed", code="no_space"}
        values: 0+5x60
      - series: longshore_build_info{instance="a", pool="p"}
        values: 1x60
    alert_rule_test:
      - eval_time: 30m
        alertname: LongshoreFailureRatioHigh
        exp_alerts:
          - exp_labels: { pool: p, severity: warning }
            exp_annotations:
              summary: More than a fifth of a pool's jobs are failing.
              runbook: docs/runbook.md#longshorefailureratiohigh

  - name: one job in a hundred fails
    interval: 1m
    input_series:
      - series: longshore_jobs_total{instance="a", outcome="succeeded", code="none"}
        values: 0+100x60
      - series: longshore_jobs_total{instance="a", outcome="failed", code="no_space"}
        values: 0+1x60
      - series: longshore_build_info{instance="a", pool="p"}
        values: 1x60
    alert_rule_test:
      - eval_time: 30m
        alertname: LongshoreFailureRatioHigh
        exp_alerts: []

  - name: every job's set-up fails or hangs
    interval: 1m
    input_series:
      - series: longshore_jobs_total{instance="a", outcome="failed", code="setup_failed"}
        values: 0+50x60
      - series: longshore_jobs_total{instance="a", outcome="failed", code="timeout"}
        values: 0+50x60
      - series: longshore_setup_timeouts_total{instance="a"}
        values: 0+50x60
      - series: longshore_build_info{instance="a", pool="p"}
        values: 1x60
    alert_rule_test:
      - eval_time: 30m
        alertname: LongshoreFailureRatioHigh
        exp_alerts: []

  - name: jobs keep waiting for a place
    interval: 1m
    input_series:
      - series: longshore_jobs_waiting{instance="a", reason="capacity"}
        values: 40x60
      - series: longshore_build_info{instance="a", pool="p"}
        values: 1x60
    alert_rule_test:
      - eval_time: 30m
        alertname: LongshorePoolFull
        exp_alerts:
          - exp_labels: { pool: p, severity: warning }
            exp_annotations:
              summary: A pool has been at --max-sandboxes, with jobs waiting, for 15 minutes.
              runbook: docs/runbook.md#longshorepoolfull

  - name: a burst fills the pool for a while
    interval: 1m
    input_series:
      - series: longshore_jobs_waiting{instance="a", reason="capacity"}
        values: 0x20 40x9 0x30
      - series: longshore_build_info{instance="a", pool="p"}
        values: 1x60
    alert_rule_test:
      - eval_time: 30m
        alertname: LongshorePoolFull
        exp_alerts: []

  - name: a container outlives its lease
    interval: 1m
    input_series:
      - series: longshore_overdue_leases{instance="a"}
        values: 1x60
      - series: longshore_build_info{instance="a", pool="p"}
        values: 1x60
    alert_rule_test:
      - eval_time: 30m
        alertname: LongshoreLeasesOverdue
        exp_alerts:
          - exp_labels: { pool: p, severity: warning }
            exp_annotations:
              summary: Containers have outlived their lease or their release for 10 minutes.
              runbook: docs/runbook.md#longshoreleasesoverdue

  - name: a lease ends under a job that is writing
    interval: 1m
    input_series:
      - series: longshore_overdue_leases{instance="a"}
        values: 0x27 1 1 1 0x30
      - series: longshore_build_info{instance="a", pool="p"}
        values: 1x60
    alert_rule_test:
      - eval_time: 30m
        alertname: LongshoreLeasesOverdue
        exp_alerts: []

  - name: a removal stays owed
    interval: 1m
    input_series:
      - series: longshore_pending_removals{instance="a"}
        values: 1x60
      - series: longshore_build_info{instance="a", pool="p"}
        values: 1x60
    alert_rule_test:
      - eval_time: 30m
        alertname: LongshorePendingRemovals
        exp_alerts:
          - exp_labels: { pool: p, severity: warning }
            exp_annotations:
              summary: A failed job's container has resisted removal for 10 minutes.
              runbook: docs/runbook.md#longshorependingremovals

  - name: a removal is soon made good
    interval: 1m
    input_series:
      - series: longshore_pending_removals{instance="a"}
        values: 0x27 1 1 1 0x30
      - series: longshore_build_info{instance="a", pool="p"}
        values: 1x60
    alert_rule_test:
      - eval_time: 30m
        alertname: LongshorePendingRemovals
        exp_alerts: []

  - name: a message lies in the dead-letter queue
    interval: 1m
    input_series:
      - series: rabbitmq_detailed_queue_messages_ready{kind="dead", pool="p"}
        values: 0 1x59
    alert_rule_test:
      - eval_time: 30m
        alertname: LongshoreDeadLetters
        exp_alerts:
          - exp_labels: { pool: p, severity: warning }
            exp_annotations:
              summary: A producer has sent messages that the workers rejected.
              runbook: docs/runbook.md#longshoredeadletters

  - name: only other queues hold messages
    interval: 1m
    input_series:
      - series: rabbitmq_detailed_queue_messages_ready{kind="dead", pool="p"}
        values: 0x60
      - series: rabbitmq_detailed_queue_messages_ready{kind="results", pool="p"}
        values: 9x60
    alert_rule_test:
      - eval_time: 30m
        alertname: LongshoreDeadLetters
        exp_alerts: []

  - name: a worker loses the broker
    interval: 1m
    input_series:
      - series: longshore_broker_up{instance="a"}
        values: 1 0x59
    alert_rule_test:
      - eval_time: 30m
        alertname: LongshoreBrokerDown
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: A worker or Prometheus cannot reach the broker.
              runbook: docs/runbook.md#longshorebrokerdown

  - name: the broker is up
    interval: 1m
    input_series:
      - series: longshore_broker_up{instance="a"}
        values: 1x60
      - series: up{job="rabbitmq", instance="b"}
        values: 1x60
    alert_rule_test:
      - eval_time: 30m
        alertname: LongshoreBrokerDown
        exp_alerts: []

  - name: the engine stops
    interval: 1m
    input_series:
      - series: longshore_engine_up{instance="a"}
        values: 1 0x59
    alert_rule_test:
      - eval_time: 30m
        alertname: LongshoreEngineDown
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: A worker cannot reach its container engine.
              runbook: docs/runbook.md#longshoreenginedown

  - name: the engine restarts
    interval: 1m
    input_series:
      - series: longshore_engine_up{instance="a"}
        values: 1x29 0 1x30
    alert_rule_test:
      - eval_time: 30m
        alertname: LongshoreEngineDown
        exp_alerts: []

  - name: the broker has an alarm
    interval: 1m
    input_series:
      - series: longshore_ready{instance="a"}
        values: 0x60
      - series: longshore_broker_up{instance="a"}
        values: 1x60
      - series: longshore_engine_up{instance="a"}
        values: 1x60
    alert_rule_test:
      - eval_time: 30m
        alertname: LongshoreWorkerStuck
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations:
              summary: A worker reaches its broker and engine, but cannot finish jobs.
              runbook: docs/runbook.md#longshoreworkerstuck

  - name: another alert has the cause
    interval: 1m
    input_series:
      - series: longshore_ready{instance="a"}
        values: 0x60
      - series: longshore_broker_up{instance="a"}
        values: 1x60
      - series: longshore_engine_up{instance="a"}
        values: 0x60
    alert_rule_test:
      - eval_time: 30m
        alertname: LongshoreWorkerStuck
        exp_alerts: []

  - name: a worker is frozen, and then resumed
    interval: 1m
    input_series:
      - series: longshore_stuck_lock_holder{instance="a", process="host-41"}
        values: 1x10 0x10
    alert_rule_test:
      - eval_time: 5m
        alertname: LongshoreProcessFrozen
        exp_alerts:
          - exp_labels: { process: host-41, severity: critical }
            exp_annotations:
              summary: The process host-41 is frozen, or keeps the ledger locked.
              runbook: docs/runbook.md#longshoreprocessfrozen
      - eval_time: 15m
        alertname: LongshoreProcessFrozen
        exp_alerts: []
