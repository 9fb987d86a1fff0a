# Prometheus alert rules for live runs. They expect the workers in a scrape job named "bidreplay".
# A run's metrics move to another worker at a rebalance, so each rule aggregates them by run before it takes a difference.
groups:
  - name: bidreplay
    rules:
      - alert: BidreplayWorkerDown
        expr: up{job="bidreplay"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The worker {{ $labels.instance }} is down. Its log gives the cause."

      - alert: BidreplayBrokerUnreachable
        expr: bidreplay_healthy == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A step of the worker {{ $labels.instance }} cannot reach its broker."

      - alert: BidreplayLagGrowing
        # The score step counts source records, and the other steps count batches.
        expr: |
          sum by (step) (bidreplay_lag_records) > 1000
          and deriv((sum by (step) (bidreplay_lag_records))[10m:1m]) >= 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.step }} step is {{ $value | humanize }} records behind and is not catching up."

      - alert: BidreplayNoTraffic
        expr: delta((max by (run) (bidreplay_run_records{fate="read"}))[15m:1m]) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The run {{ $labels.run }} reads no records."

      - alert: BidreplayWatermarkDelayed
        # Keep the threshold above window.grace plus join.win_timeout.
        expr: max by (run) (bidreplay_watermark_delay_seconds) > 900
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The watermark of {{ $labels.run }} is {{ $value | humanizeDuration }} behind, so windows close late."

      - alert: BidreplayRecordsRejected
        expr: |
          delta((max by (run) (bidreplay_run_records{fate="rejected"}))[10m:1m])
          / delta((max by (run) (bidreplay_run_records{fate="read"}))[10m:1m]) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The run {{ $labels.run }} rejects {{ $value | humanizePercentage }} of its records. Read the rejected topic."

      - alert: BidreplayEventsLate
        expr: |
          delta((max by (run) (bidreplay_run_records{fate="late"}))[10m:1m])
          / delta((max by (run) (bidreplay_run_records{fate="replayed"}))[10m:1m]) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the events of {{ $labels.run }} are late. Check window.grace and the producers' clocks."

      - alert: BidreplayRecordsExpired
        expr: |
          delta((max by (run) (bidreplay_run_records{fate="expired"}))[1h:1m]) > 0
          or delta((max by (run, kind) (bidreplay_run_notices{fate="expired"}))[1h:1m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The run {{ $labels.run }} skipped records that expired unread, so its totals are incomplete."

      - alert: BidreplayNoticesOrphaned
        expr: |
          delta((max by (run, kind) (bidreplay_run_notices{fate="orphaned"}))[30m:1m])
          / delta((max by (run, kind) (bidreplay_run_notices{fate="read"}))[30m:1m]) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the {{ $labels.kind }} of {{ $labels.run }} match no event. Check the ids and the [join] timeouts."

      - alert: BidreplayJoinBacklogGrowing
        # The backlog normally holds one join.win_timeout of traffic.
        expr: |
          max by (run) (bidreplay_join_backlog_records) > 1000
          and max by (run) (bidreplay_join_backlog_records)
          > delta((max by (run) (bidreplay_run_records{fate="read"}))[10m:1m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The join of {{ $labels.run }} holds over ten minutes of traffic. Check the lag of the notice topics."

      - alert: BidreplayJoinBufferFull
        expr: delta((max by (run) (bidreplay_run_join_evictions))[1h:1m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A join buffer of {{ $labels.run }} is full, so notices may be missed. Shorten the [join] timeouts."

      - alert: BidreplayPolicyCannotLearn
        expr: sum(increase(bidreplay_learning_errors_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The learn method of a custom policy fails. The settle worker's log has the error."

      - alert: BidreplayModelOld
        expr: max by (model) (bidreplay_model_age_seconds) > 7 * 86400
        labels: {severity: info}
        annotations:
          summary: "The model {{ $labels.model }} has seen no event of the last {{ $value | humanizeDuration }}. Retrain it."
