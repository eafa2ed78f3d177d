# For `promtool test rules`. The model "bad" is in trouble, and "good" is as near to it as may stay quiet.
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - name: Redis goes away, and then the gateway
    interval: 1m
    input_series:
      - { series: busload_redis_up, values: 1 1 0 0 0 stale }
    alert_rule_test:
      - { alertname: BusloadRedisDown, eval_time: 2m }
      - alertname: BusloadRedisDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: A gateway cannot reach Redis. }
      - { alertname: BusloadGatewayDown, eval_time: 6m }
      - alertname: BusloadGatewayDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "No gateway answers Prometheus, so the queue alerts are blind." }

  - name: Too few workers, where a model at rest needs none
    interval: 1m
    input_series:
      - { series: 'busload_workers_wanted{model="bad"}', values: 1x20 }
      - { series: 'busload_workers{model="bad", state="ready"}', values: 0x20 }
      - { series: 'busload_workers{model="bad", state="loading"}', values: 1x20 }
      - { series: 'busload_workers_wanted{model="good"}', values: 0x20 }
      - { series: 'busload_workers{model="good", state="ready"}', values: 0x20 }
      - { series: 'busload_workers_wanted{model="short", instance="a"}', values: 3x20 }
      - { series: 'busload_workers_wanted{model="short", instance="b"}', values: 3x20 }
      - { series: 'busload_workers{model="short", state="ready", instance="a"}', values: 2x20 }
      - { series: 'busload_workers{model="short", state="ready", instance="b"}', values: 2x20 }
      - { series: 'busload_workers_wanted{model="swapped"}', values: 1x20 }
      - { series: 'busload_workers{model="swapped", state="ready"}', values: 0x20 }
      - { series: 'busload_workers{model="swapped", state="unloaded"}', values: 1x20 }
      - { series: 'busload_workers_wanted{model="spread"}', values: 2x20 }
      - { series: 'busload_workers{model="spread", state="ready"}', values: 1x20 }
      - { series: 'busload_workers{model="spread", state="unloaded"}', values: 1x20 }
    alert_rule_test:
      - { alertname: BusloadNoWorker, eval_time: 4m }
      - alertname: BusloadNoWorker
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, model: bad }
            exp_annotations: { summary: "bad has work, and no worker is ready." }
      - alertname: BusloadTooFewWorkers
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, model: short }
            exp_annotations: { summary: "The load on short calls for 3 workers, and it has fewer." }

  - name: A model keeps failing, where another recovers
    interval: 1m
    input_series:
      - { series: 'busload_workers{model="bad", state="failed"}', values: 0 0 1 1 }
      - { series: 'busload_workers{model="good", state="failed"}', values: 0 0 1 0 }
    alert_rule_test:
      - alertname: BusloadModelFailed
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: warning, model: bad }
            exp_annotations: { summary: "bad has failed on a worker; `busload status` says why." }

  - name: A lane backs up, where a job's may
    interval: 1m
    input_series:
      - { series: 'busload_queue_oldest_seconds{model="bad", lane="0"}', values: 61x10 }
      - { series: 'busload_queue_usage_ratio{model="bad", lane="0"}', values: 0.9x10 }
      - { series: 'busload_queue_oldest_seconds{model="good", lane="9"}', values: 900x10 }
      - { series: 'busload_queue_usage_ratio{model="good", lane="9"}', values: 1x10 }
    alert_rule_test:
      - alertname: BusloadRequestsWaiting
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, model: bad, lane: "0" }
            exp_annotations: { summary: Requests for bad wait over a minute in lane 0. }
      - alertname: BusloadLaneNearlyFull
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, model: bad, lane: "0" }
            exp_annotations: { summary: Lane 0 of bad is near the limit where it refuses requests. }

  - name: Requests fail, as two gateways report it
    interval: 1m
    input_series:
      - { series: 'busload_requests_finished_total{model="bad", state="failed", instance="a"}', values: 0+6x10 }
      - { series: 'busload_requests_finished_total{model="bad", state="failed", instance="b"}', values: 0+6x10 }
      - { series: 'busload_requests_finished_total{model="bad", state="succeeded", instance="a"}', values: 0+94x10 }
      - { series: 'busload_requests_finished_total{model="bad", state="succeeded", instance="b"}', values: 0+94x10 }
      - { series: 'busload_requests_finished_total{model="good", state="failed"}', values: 0+4x10 }
      - { series: 'busload_requests_finished_total{model="good", state="succeeded"}', values: 0+96x10 }
    alert_rule_test:
      - alertname: BusloadRequestsFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, model: bad }
            exp_annotations: { summary: Over 5% of the requests for bad fail; busload_request_errors_total says why. }

  - name: Workers die and run short of memory
    interval: 1m
    input_series:
      - { series: 'busload_requests_redone_total{model="bad"}', values: 0 0 8x20 }
      - { series: 'busload_batch_errors_total{model="bad", cause="out_of_memory"}', values: 0 0 1x20 }
      - { series: 'busload_batch_errors_total{model="good", cause="transient"}', values: 0+1x20 }
      - { series: 'busload_preemptions_total{model="bad"}', values: 0+1x20 }
      - { series: 'busload_preemptions_total{model="good"}', values: 0 5x20 }
    alert_rule_test:
      - alertname: BusloadWorkersDying
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: warning, model: bad }
            exp_annotations: { summary: "A worker of bad lost its lease, and its requests were redone." }
      - { alertname: BusloadWorkersDying, eval_time: 15m }
      - alertname: BusloadOutOfMemory
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: warning, model: bad }
            exp_annotations: { summary: A batch of bad ran out of memory; lower --max-batch-tokens. }
      - alertname: BusloadKvCacheFull
        eval_time: 18m
        exp_alerts:
          - exp_labels: { severity: warning, model: bad }
            exp_annotations: { summary: bad keeps pausing answers for want of KV cache; raise --kv-cache-bytes. }

  - name: A worker fails an audit, and is replaced
    interval: 1m
    input_series:
      - { series: 'busload_audits_total{model="bad", result="failed"}', values: 0 0 1x30 0x5 }
      - { series: 'busload_audits_total{model="good", result="failed"}', values: 0x40 }
      - { series: 'busload_audits_total{model="good", result="passed"}', values: 0+2x40 }
    alert_rule_test:
      - { alertname: BusloadWrongAnswers, eval_time: 1m }
      - alertname: BusloadWrongAnswers
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: critical, model: bad }
            exp_annotations: { summary: A worker of bad failed an audit; run `busload doctor` on its host. }
      - { alertname: BusloadWrongAnswers, eval_time: 35m }

  - name: Messages that no worker will run
    interval: 1m
    input_series:
      - { series: busload_dead_letters, values: 0 1x10 }
      - { series: busload_stranded_messages, values: 0 1x10 }
    alert_rule_test:
      - { alertname: BusloadDeadLetters, eval_time: 0m }
      - alertname: BusloadDeadLetters
        eval_time: 1m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: There are dead letters; see `busload dead list`. }
      - alertname: BusloadStrandedMessages
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: "Celery messages lie where no worker reads them; see `busload status`." }
