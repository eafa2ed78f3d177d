# Every gateway reports the same queues, so their metrics are joined with `max`, and never with `sum`.
groups:
  - name: busload
    rules:
      - alert: BusloadGatewayDown
        expr: absent(busload_redis_up)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No gateway answers Prometheus, so the queue alerts are blind.

      - alert: BusloadRedisDown
        expr: min(busload_redis_up) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: A gateway cannot reach Redis.

      # A worker that has unloaded a model still serves it.
      - alert: BusloadNoWorker
        expr: |
          max by (kind, model) (busload_workers_wanted) > 0
          and max by (kind, model) (busload_workers{state=~"ready|unloaded"}) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} has work, and no worker is ready."

      - alert: BusloadTooFewWorkers
        expr: |
          max by (kind, model) (busload_workers_wanted)
          > (sum by (kind, model) (max by (kind, model, state) (busload_workers{state=~"ready|unloaded"})) > 0)
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The load on {{ $labels.model }} calls for {{ $value }} workers, and it has fewer."

      - alert: BusloadModelFailed
        expr: max by (kind, model) (busload_workers{state="failed"}) > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} has failed on a worker; `busload status` says why."

      # Lane 9 holds jobs, which are meant to wait.
      - alert: BusloadRequestsWaiting
        expr: max by (kind, model, lane) (busload_queue_oldest_seconds{lane!="9"}) > 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Requests for {{ $labels.model }} wait over a minute in lane {{ $labels.lane }}."

      # A job fills its lane on purpose and waits for room, so only the other lanes count.
      - alert: BusloadLaneNearlyFull
        expr: max by (kind, model, lane) (busload_queue_usage_ratio{lane!="9"}) > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Lane {{ $labels.lane }} of {{ $labels.model }} is near the limit where it refuses requests."

      - alert: BusloadRequestsFailing
        expr: |
          max by (kind, model) (rate(busload_requests_finished_total{state="failed"}[5m]))
          / sum by (kind, model) (max by (kind, model, state) (rate(busload_requests_finished_total[5m])))
          > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Over 5% of the requests for {{ $labels.model }} fail; busload_request_errors_total says why."

      - alert: BusloadWorkersDying
        expr: max by (kind, model) (increase(busload_requests_redone_total[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "A worker of {{ $labels.model }} lost its lease, and its requests were redone."

      - alert: BusloadWrongAnswers
        # A worker stays on its slower path, so this lasts until that worker is replaced.
        expr: sum by (kind, model) (busload_audits_total{result="failed"}) > 0
        labels: { severity: critical }
        annotations:
          summary: "A worker of {{ $labels.model }} failed an audit; run `busload doctor` on its host."

      - alert: BusloadOutOfMemory
        expr: sum by (kind, model) (increase(busload_batch_errors_total{cause="out_of_memory"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "A batch of {{ $labels.model }} ran out of memory; lower --max-batch-tokens."

      - alert: BusloadKvCacheFull
        expr: sum by (kind, model) (rate(busload_preemptions_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} keeps pausing answers for want of KV cache; raise --kv-cache-bytes."

      - alert: BusloadDeadLetters
        expr: max(busload_dead_letters) > 0
        labels: { severity: warning }
        annotations:
          summary: There are dead letters; see `busload dead list`.

      - alert: BusloadStrandedMessages
        expr: max(busload_stranded_messages) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Celery messages lie where no worker reads them; see `busload status`.
