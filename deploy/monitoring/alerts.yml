# After a change, run `promtool test rules alerts_test.yml`.
groups:
  - name: ktserve
    rules:
      - alert: KtserveDown
        expr: up{job="ktserve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The gateway at {{ $labels.instance }} does not answer."

      # Raise `for` above the time that your model takes to load.
      - alert: KtserveNotServing
        expr: min by (instance, model_name) (ktserve:healthy) == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }} at {{ end }}{{ $labels.instance }} is not serving. /health gives the reason."

      - alert: KtserveDaemonRestarted
        expr: sum by (instance, model_name, daemon) (increase(ktserve:restarts_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.daemon }} of {{ with $labels.model_name }}{{ . }} at {{ end }}{{ $labels.instance }} was restarted. The log has the cause."

      - alert: KtserveGatewayRestarting
        expr: sum by (instance) (changes(process_start_time_seconds{job="ktserve"}[30m])) >= 3
        labels: {severity: critical}
        annotations:
          summary: "The gateway at {{ $labels.instance }} keeps restarting, and each time its open requests are lost."

      # Steps and not tokens, since a long prompt makes no token for minutes.
      - alert: KtserveStalled
        expr: |
          sum by (instance, model_name) (vllm:num_requests_running{job="ktserve"}) > 0
          and sum by (instance, model_name) (increase(ktserve:steps_total[5m])) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }} at {{ end }}{{ $labels.instance }} has running requests, but its engine finishes no step."

      - alert: KtserveRequestsFailing
        expr: |
          sum by (instance, model_name) (rate(vllm:request_success_total{job="ktserve", finished_reason="error"}[10m]))
          / sum by (instance, model_name) (rate(vllm:request_success_total{job="ktserve"}[10m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the generations at {{ with $labels.model_name }}{{ . }} at {{ end }}{{ $labels.instance }} end in an error."

      - alert: KtserveQueueFull
        expr: sum by (instance, model_name) (rate(vllm:admission_rejections_total{job="ktserve"}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }} at {{ end }}{{ $labels.instance }} is refusing requests with 429. Add a replica, or raise --max-queue."

      - alert: KtserveQueueSlow
        expr: |
          histogram_quantile(0.9,
            sum by (instance, model_name, le) (rate(vllm:request_queue_time_seconds_bucket{job="ktserve"}[10m]))) > 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the requests at {{ with $labels.model_name }}{{ . }} at {{ end }}{{ $labels.instance }} wait over a minute to start."

      - alert: KtserveCacheTooSmall
        # Requests are also preempted to share the batch's places, which says nothing of the pool.
        expr: >
          sum by (instance, model_name) (increase(vllm:num_preemptions_total{job="ktserve"}[10m])) > 10
          and max by (instance, model_name) (max_over_time(vllm:kv_cache_usage_perc{job="ktserve"}[10m])) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ with $labels.model_name }}{{ . }} at {{ end }}{{ $labels.instance }} keeps preempting requests. Raise --cache-lens."
