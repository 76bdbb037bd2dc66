# In each test the alert fires for the instance `bad`, and for no other.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a single missed scrape is not an outage
    interval: 1m
    input_series:
      - series: 'up{job="ktserve", instance="bad"}'
        values: 0x30
      - series: 'up{job="ktserve", instance="good"}'
        values: 1x19 0 1x10
    alert_rule_test:
      - alertname: KtserveDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, job: ktserve}
            exp_annotations:
              summary: "The gateway at bad does not answer."

  - name: a load of ten minutes is not an outage
    interval: 1m
    input_series:
      - series: 'ktserve:healthy{job="ktserve", instance="bad"}'
        values: 0x30
      - series: 'ktserve:healthy{job="ktserve", instance="good"}'
        values: 1x10 0x10
    alert_rule_test:
      - alertname: KtserveNotServing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: "bad is not serving. /health gives the reason."

  - name: one model's health does not hide another's outage
    interval: 1m
    input_series:
      - series: 'ktserve:healthy{job="ktserve", instance="bad", model_name="big"}'
        values: 0x30
      - series: 'ktserve:healthy{job="ktserve", instance="bad", model_name="small"}'
        values: 1x30
    alert_rule_test:
      - alertname: KtserveNotServing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, model_name: big}
            exp_annotations:
              summary: "big at bad is not serving. /health gives the reason."

  - name: a working engine does not hide its encoder's outage
    interval: 1m
    input_series:
      - series: 'ktserve:healthy{job="ktserve", instance="bad", model_name="big", engine="0"}'
        values: 1x30
      - series: 'ktserve:healthy{job="ktserve", instance="bad", model_name="big", engine="encoder"}'
        values: 0x30
    alert_rule_test:
      - alertname: KtserveNotServing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, model_name: big}
            exp_annotations:
              summary: "big at bad is not serving. /health gives the reason."

  - name: an old restart is forgotten
    interval: 1m
    input_series:
      - series: 'ktserve:restarts_total{job="ktserve", instance="bad", daemon="engine"}'
        values: 0x20 1x10
      - series: 'ktserve:restarts_total{job="ktserve", instance="good", daemon="engine"}'
        values: 0 1x30
    alert_rule_test:
      - alertname: KtserveDaemonRestarted
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, daemon: engine}
            exp_annotations:
              summary: "The engine of bad was restarted. The log has the cause."

  - name: one restart of a gateway may be an upgrade
    interval: 1m
    input_series:
      - series: 'process_start_time_seconds{job="ktserve", instance="bad"}'
        values: 1x5 2x5 3x5 4x5
      - series: 'process_start_time_seconds{job="ktserve", instance="good"}'
        values: 1x10 2x10
    alert_rule_test:
      - alertname: KtserveGatewayRestarting
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: "The gateway at bad keeps restarting, and each time its open requests are lost."

  - name: a busy server and an idle one are not stalled
    interval: 1m
    input_series:
      - series: 'vllm:num_requests_running{job="ktserve", instance="bad"}'
        values: 1x30
      - series: 'ktserve:steps_total{job="ktserve", instance="bad"}'
        values: 7x30
      - series: 'vllm:num_requests_running{job="ktserve", instance="busy"}'
        values: 1x30
      - series: 'ktserve:steps_total{job="ktserve", instance="busy"}'
        values: 0+1x30
      - series: 'vllm:num_requests_running{job="ktserve", instance="idle"}'
        values: 0x30
      - series: 'ktserve:steps_total{job="ktserve", instance="idle"}'
        values: 7x30
    alert_rule_test:
      - alertname: KtserveStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: "bad has running requests, but its engine finishes no step."

  - name: clients that leave are not errors
    interval: 1m
    input_series:
      - series: 'vllm:request_success_total{job="ktserve", instance="bad", finished_reason="error"}'
        values: 0+1x30
      - series: 'vllm:request_success_total{job="ktserve", instance="bad", finished_reason="stop"}'
        values: 0+9x30
      - series: 'vllm:request_success_total{job="ktserve", instance="good", finished_reason="error"}'
        values: 0+1x30
      - series: 'vllm:request_success_total{job="ktserve", instance="good", finished_reason="abort"}'
        values: 0+99x30
    alert_rule_test:
      - alertname: KtserveRequestsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: "Over 5% of the generations at bad end in an error."

  - name: one burst of refusals is not overload
    interval: 1m
    input_series:
      - series: 'vllm:admission_rejections_total{job="ktserve", instance="bad"}'
        values: 0+2x30
      - series: 'vllm:admission_rejections_total{job="ktserve", instance="good"}'
        values: 0x17 50x10
    alert_rule_test:
      - alertname: KtserveQueueFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "bad is refusing requests with 429. Add a replica, or raise --max-queue."

  - name: a few long waits are not a slow queue
    interval: 1m
    input_series:
      - series: 'vllm:request_queue_time_seconds_bucket{job="ktserve", instance="bad", le="60.0"}'
        values: 0+5x30
      - series: 'vllm:request_queue_time_seconds_bucket{job="ktserve", instance="bad", le="120.0"}'
        values: 0+10x30
      - series: 'vllm:request_queue_time_seconds_bucket{job="ktserve", instance="bad", le="+Inf"}'
        values: 0+10x30
      - series: 'vllm:request_queue_time_seconds_bucket{job="ktserve", instance="good", le="60.0"}'
        values: 0+19x30
      - series: 'vllm:request_queue_time_seconds_bucket{job="ktserve", instance="good", le="120.0"}'
        values: 0+20x30
      - series: 'vllm:request_queue_time_seconds_bucket{job="ktserve", instance="good", le="+Inf"}'
        values: 0+20x30
    alert_rule_test:
      - alertname: KtserveQueueSlow
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "A tenth of the requests at bad wait over a minute to start."

  - name: a preemption now and then is normal
    interval: 1m
    input_series:
      - series: 'vllm:num_preemptions_total{job="ktserve", instance="bad"}'
        values: 0+5x30
      - series: 'vllm:num_preemptions_total{job="ktserve", instance="good"}'
        values: 0+0.5x30
      - series: 'vllm:num_preemptions_total{job="ktserve", instance="sharing"}'
        values: 0+5x30
      - series: 'vllm:kv_cache_usage_perc{job="ktserve", instance="bad"}'
        values: 0.95+0x30
      - series: 'vllm:kv_cache_usage_perc{job="ktserve", instance="good"}'
        values: 0.95+0x30
      - series: 'vllm:kv_cache_usage_perc{job="ktserve", instance="sharing"}'
        values: 0.2+0x30
    alert_rule_test:
      - alertname: KtserveCacheTooSmall
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "bad keeps preempting requests. Raise --cache-lens."
