groups:
  - name: longshore
    rules:
      - alert: LongshoreNoWorker
        expr: |
          max by (pool) (rabbitmq_detailed_queue_consumers{kind="jobs"}) == 0
          or absent(longshore_build_info)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No worker is taking a pool's jobs.
          runbook: docs/runbook.md#longshorenoworker

      - alert: LongshoreBacklogNotDraining
        expr: |
          max by (pool) (min_over_time(rabbitmq_detailed_queue_messages_ready{kind="jobs"}[15m])) > 0
          and max by (pool) (rabbitmq_detailed_queue_messages_ready{kind="jobs"})
            >= max by (pool) (rabbitmq_detailed_queue_messages_ready{kind="jobs"} offset 15m)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Jobs have been waiting for 20 minutes, and their number is not falling.
          runbook: docs/runbook.md#longshorebacklognotdraining

      # A set-up command that fails or hangs is its producer's matter, and so is a cancel.
      - alert: LongshoreFailureRatioHigh
        expr: |
          (
            sum by (pool) (
              (increase(longshore_jobs_total{outcome="failed", code!~"cancelled|setup_failed"}[10m]) or -increase(longshore_setup_timeouts_total[10m]))
              * on (instance) group_left (pool) longshore_build_info
            ) >= 5
          ) / sum by (pool) (increase(longshore_jobs_total{outcome!="rejected"}[10m]) * on (instance) group_left (pool) longshore_build_info) > 0.2
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: More than a fifth of a pool's jobs are failing.
          runbook: docs/runbook.md#longshorefailureratiohigh

      - alert: LongshorePendingRemovals
        expr: |
          max by (pool) (longshore_pending_removals * on (instance) group_left (pool) longshore_build_info) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A failed job's container has resisted removal for 10 minutes.
          runbook: docs/runbook.md#longshorependingremovals

      - alert: LongshorePoolFull
        expr: |
          max by (pool) (longshore_jobs_waiting{reason="capacity"} * on (instance) group_left (pool) longshore_build_info) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: A pool has been at --max-sandboxes, with jobs waiting, for 15 minutes.
          runbook: docs/runbook.md#longshorepoolfull

      - alert: LongshoreLeasesOverdue
        expr: |
          max by (pool) (longshore_overdue_leases * on (instance) group_left (pool) longshore_build_info) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Containers have outlived their lease or their release for 10 minutes.
          runbook: docs/runbook.md#longshoreleasesoverdue

      - alert: LongshoreDeadLetters
        expr: |
          max by (pool) (rabbitmq_detailed_queue_messages_ready{kind="dead"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A producer has sent messages that the workers rejected.
          runbook: docs/runbook.md#longshoredeadletters

      - alert: LongshoreBrokerDown
        expr: |
          max by (instance) (longshore_broker_up) == 0
          or max by (instance) (up{job="rabbitmq"}) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: A worker or Prometheus cannot reach the broker.
          runbook: docs/runbook.md#longshorebrokerdown

      - alert: LongshoreEngineDown
        expr: |
          max by (instance) (longshore_engine_up) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: A worker cannot reach its container engine.
          runbook: docs/runbook.md#longshoreenginedown

      - alert: LongshoreWorkerStuck
        expr: |
          max by (instance) (longshore_ready) == 0
          and on (instance) longshore_broker_up == 1
          and on (instance) longshore_engine_up == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: A worker reaches its broker and engine, but cannot finish jobs.
          runbook: docs/runbook.md#longshoreworkerstuck

      - alert: LongshoreProcessFrozen
        expr: |
          max by (process) (longshore_stuck_lock_holder) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The process {{ $labels.process }} is frozen, or keeps the ledger locked.
          runbook: docs/runbook.md#longshoreprocessfrozen
