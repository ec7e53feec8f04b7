# Prometheus alert rules for kvrelay. List this file under `rule_files`, and scrape every gateway with a --metrics-key.
# Each scrape job is taken to be one service. Set the TTFT and ITL thresholds to your own SLOs.
groups:
  - name: kvrelay-availability
    rules:
      - alert: KvrelayMetricsMissing
        expr: absent(kvrelay_ready)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No kvrelay gateway is reporting metrics
          description: The service is down, or Prometheus is scraping it without a metrics key.

      - alert: KvrelayGatewayDown
        expr: up == 0 and on (job) count_over_time(kvrelay_ready[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The gateway at {{ $labels.instance }} cannot be scraped
          description: A detached gateway restarts by itself. If the head node was lost, start the service again.

      - alert: KvrelayNoWorker
        expr: kvrelay_ready unless on (job, instance) kvrelay_worker{state="ready"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The gateway at {{ $labels.instance }} has no worker in service
          description: Requests wait or are refused. `kvrelay status` says why.

      - alert: KvrelayWorkerDown
        expr: max by (job, worker) (kvrelay_worker{state=~"dead|unresponsive"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} of {{ $labels.job }} has been down for 5 minutes"
          description: The other workers have its requests. `kvrelay status` says why it has not come back.

      - alert: KvrelayNotReady
        expr: min by (job) (kvrelay_ready) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Part of {{ $labels.job }} has not been ready for 15 minutes
          description: A worker, gateway or link is missing, or no worker makes progress. `kvrelay status` says which.

      - alert: KvrelayErrors
        expr: |
          sum by (job) (rate(kvrelay_requests_total{outcome=~"failed|unavailable"}[5m]))
            / sum by (job) (rate(kvrelay_requests_total{outcome=~"finished|cancelled|timeout|failed|unavailable"}[5m]))
            > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.job }} fail"
          description: The gateway logs each failed request with its cause.

      - alert: KvrelayRepeatedRecoveries
        expr: sum by (job, cause) (increase(kvrelay_recoveries_total{cause!="drained"}[10m])) > 0
        for: 20m  # One failure keeps the condition true for only 10 minutes.
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.job }} keep moving to other workers (cause: {{ $labels.cause }})"
          description: Workers or their links fail again and again. The gateway logs each move with the worker's name.

  - name: kvrelay-capacity
    rules:
      - alert: KvrelayOverloaded
        expr: |
          sum by (job) (rate(kvrelay_requests_total{outcome="overloaded"}[5m]))
            / sum by (job) (rate(kvrelay_requests_total[5m]))
            > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} refuses {{ $value | humanizePercentage }} of requests as overloaded"
          description: Add workers, or raise --max-requests if TTFT and ITL have room.

      - alert: KvrelaySlowFirstToken
        expr: histogram_quantile(0.9, sum by (job, le) (rate(kvrelay_first_token_seconds_bucket[5m]))) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p90 TTFT of {{ $labels.job }} is {{ $value | humanizeDuration }}
          description: If the prefill backlog is long, add a prefill worker, or move one with `kvrelay role`.

      - alert: KvrelaySlowTokens
        expr: histogram_quantile(0.99, sum by (job, le) (rate(kvrelay_token_gap_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p99 ITL of {{ $labels.job }} is {{ $value | humanizeDuration }}
          description: The decode workers have too many streams, or prefills on them stall the streams.

      - alert: KvrelayKvCacheFull
        expr: max by (job, worker) (avg_over_time(kvrelay_kv_cache_demand_ratio[5m])) > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The requests on {{ $labels.worker }} need {{ $value | humanizePercentage }} of its KV cache
          description: Requests wait or are preempted, and cached prefixes are evicted. Add workers or memory.

      - alert: KvrelaySlowHandOff
        expr: histogram_quantile(0.9, sum by (job, le) (rate(kvrelay_restore_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The p90 wait for KV cache after a prefill on {{ $labels.job }} is {{ $value | humanizeDuration }}
          description: A link is slow or has fallen back to TCP. `kvrelay doctor` tests each one.
