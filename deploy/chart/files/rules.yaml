# Prometheus rules. docs/operations.md has advice for each alert.
# Every selector names the job, in the one spelling that the chart replaces.
groups:
  - name: rondo.autoscaling
    rules:
      - record: rondo:queued_appends:avg1m
        expr: avg_over_time(rondo_queued_appends{job="rondo"}[1m])
      - record: rondo:state_occupancy:ratio
        expr: |
          sum without (tier) (rondo_tier_used_bytes{job="rondo"})
            / (sum without (tier) (rondo_tier_bytes{job="rondo"})
               - rondo_state_pool_spare_bytes{job="rondo"})

  - name: rondo.service
    rules:
      - alert: RondoDown
        expr: absent(up{job="rondo"}) or max by (job) (up{job="rondo"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No server of {{ $labels.job }} answers."}
      - alert: RondoReplicaDown
        expr: up{job="rondo"} == 0 and on (job) up{job="rondo"} == 1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} does not answer."}
      - alert: RondoOverloaded
        expr: rate(rondo_refusals_total{job="rondo", reason="overloaded"}[2m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} keeps refusing work for a full queue."}
      - alert: RondoSlowDecode
        expr: |
          histogram_quantile(0.99, sum by (job, instance, model, le) (rate(
            rondo_append_duration_seconds_bucket{job="rondo", phase="decode", stage="total"}[5m]
          ))) > 0.1
          or histogram_quantile(0.99, sum by (job, instance, model, le) (rate(
            rondo_time_between_tokens_seconds_bucket{job="rondo"}[5m]
          ))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} on {{ $labels.instance }} decodes with a p99 above 100 ms."

  - name: rondo.state
    rules:
      - alert: RondoStateNearlyFull
        expr: |
          rondo:state_occupancy:ratio{job="rondo"} > 0.9
          or rondo_folder_used_bytes{job="rondo"} / rondo_folder_bytes{job="rondo"} > 0.9
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Sessions fill over 90% of the tiers of {{ $labels.instance }}."}
      - alert: RondoRefusingSessions
        expr: increase(rondo_refusals_total{job="rondo", reason="pool_full"}[5m]) > 0
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} has no room for new sessions, or for longer ones."}
      - alert: RondoStateFailing
        expr: increase(rondo_state_failures_total{job="rondo"}[10m]) > 0
        labels: {severity: critical}
        annotations: {summary: "A {{ $labels.operation }} failed on {{ $labels.instance }}."}
      - alert: RondoSavesLagging
        expr: rondo_oldest_unsaved_change_seconds{job="rondo"} > 300
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A crash of {{ $labels.instance }} would undo over 5 minutes of work."}
      # Only a rise counts, since a lost session whose client never returns is never closed.
      - alert: RondoSessionsLost
        expr: |
          rondo_lost_sessions{job="rondo"} > 0
          unless rondo_lost_sessions{job="rondo"}
            <= last_over_time(rondo_lost_sessions{job="rondo"}[1h] offset 15m)
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} has {{ $value }} lost sessions, some of them new."}
      # This and the next count right after a start, perhaps before the first scrape, where
      # `increase` alone would see nothing.
      - alert: RondoSessionsRolledBack
        expr: |
          increase(rondo_refusals_total{job="rondo", reason="rolled_back"}[15m]) > 0
          or (rondo_refusals_total{job="rondo", reason="rolled_back"} > 0
              unless last_over_time(rondo_refusals_total{job="rondo", reason="rolled_back"}[1h] offset 15m))
        labels: {severity: warning}
        annotations: {summary: "A crash set back sessions that {{ $labels.instance }} serves."}

  - name: rondo.fleet
    rules:
      - alert: RondoSessionsDied
        expr: |
          increase(rondo_fleet_lost_sessions_total{job="rondo"}[15m]) > 0
          or (rondo_fleet_lost_sessions_total{job="rondo"} > 0
              unless last_over_time(rondo_fleet_lost_sessions_total{job="rondo"}[1h] offset 15m))
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} found a dead replica's sessions unsaved."}
      - alert: RondoDirectoryDown
        expr: rondo_fleet_directory_ready{job="rondo"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot use Valkey."}
      - alert: RondoSessionsUnavailable
        expr: rate(rondo_refusals_total{job="rondo", reason="session_unavailable"}[2m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot take over sessions that it is asked for."}
      - alert: RondoSessionsBouncing
        expr: sum by (job) (rate(rondo_fleet_claims_total{job="rondo", result="handover"}[5m])) > 1
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "Sessions of {{ $labels.job }} keep moving between replicas."}
