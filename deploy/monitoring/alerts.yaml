# The thresholds for latency and queueing suit a chat service: set your own.
groups:
  - name: outrider
    rules:
      - alert: OutriderDown
        expr: up{job="outrider"} == 0 or outrider_replicas == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No replica takes requests."}
      - alert: OutriderReplicaFailed
        expr: increase(outrider_replica_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "A replica failed. The log has the cause."}
      - alert: OutriderRefusesRequests
        expr: sum(rate(outrider_http_responses_total{code=~"429|5.."}[5m])) > 0.05 * sum(rate(outrider_http_responses_total[5m]))
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of responses are 429 or 5xx."}
      - alert: OutriderSlowFirstToken
        expr: histogram_quantile(0.95, sum by (le) (rate(outrider_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One request in twenty waits over 5 s for its first token. Add replicas."}
      - alert: OutriderPreempts
        expr: sum(rate(outrider_preemptions_total[5m])) > 0.05 * sum(rate(outrider_requests_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The KV pool is short. Raise --mem-fraction-static, or lower --max-running-requests."}
      - alert: OutriderDraftRejected
        expr: sum(rate(outrider_spec_accepted_total{depth="1"}[15m])) < 0.2 * sum(rate(outrider_spec_offered_total{depth="1"}[15m]))
        for: 30m
        labels: {severity: info}
        annotations: {summary: "Under a fifth of trees have a right guess. The draft may not suit this model or this text."}
