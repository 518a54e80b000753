# Name this file in Prometheus's rule_files. The thresholds are a start, to be fitted to your load.
# Other programs have `up` and `http_requests_total` too, so jaxmm_build_info picks out ours.
groups:
  - name: jaxmm
    rules:
      - alert: JaxmmDown
        expr: up == 0 and on (job, instance) last_over_time(jaxmm_build_info[1d])
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer."}
      # A pod's successor has another address, so one that never starts was never known as ours.
      - alert: JaxmmAbsent
        expr: absent(jaxmm_build_info)
        for: 15m
        labels: {severity: critical}
        annotations: {summary: "No jaxmm server answers."}
      - alert: JaxmmReplicaDown
        expr: jaxmm_replica_up == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Replica {{ $labels.engine }} of {{ $labels.instance }} is not serving."}
      - alert: JaxmmRequestsFail
        expr: >-
          (sum by (job, instance) (rate(http_requests_total{status=~"5.."}[5m]))
          + sum by (job, instance) (rate(jaxmm_failed_streams_total[5m])))
          / sum by (job, instance) (rate(http_requests_total[5m])) > 0.01
          and on (job, instance) jaxmm_build_info
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 1% of requests to {{ $labels.instance }} fail."}
      - alert: JaxmmQueueIsFull
        expr: >-
          sum by (job, instance) (rate(http_requests_total{status="429"}[5m])) > 0
          and on (job, instance) jaxmm_build_info
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} keeps turning requests away."}
      - alert: JaxmmFirstTokenIsSlow
        expr: >-
          histogram_quantile(0.95,
          sum by (job, instance, le) (rate(vllm:time_to_first_token_seconds_bucket[5m]))) > 10
          and on (job, instance) jaxmm_build_info
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of requests to {{ $labels.instance }} wait 10 s for a token."}
      - alert: JaxmmRanOutOfMemory
        expr: increase(jaxmm_state_rebuilds_total[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has recovered from an OOM. Is its GPU shared?"}
