# For `promtool test rules`. Samples are a minute apart. Each case has an instance `a` that is in
# trouble and most have a `b` that is nearly so. Each lists everything that fires at each time.
rule_files: [../../deploy/chart/files/rules.yaml]
tests:
  - name: No target at all
    interval: 1m
    promql_expr_test:
      - eval_time: 4m
        expr: &firing count by (alertname, instance) (ALERTS{alertstate="firing"})
      - eval_time: 5m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="RondoDown"}', value: 1}

  - name: One replica stops, and later the other
    interval: 1m
    input_series:
      - {series: 'up{job="rondo", instance="a"}', values: 1 0x60}
      - {series: 'up{job="rondo", instance="b"}', values: 1x19 0x40}
    promql_expr_test:
      - {eval_time: 15m, expr: *firing}
      - eval_time: 16m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="RondoReplicaDown", instance="a"}', value: 1}
      - {eval_time: 24m, expr: *firing}
      - eval_time: 25m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="RondoDown"}', value: 1}

  - name: Lasting overload, and a burst
    interval: 1m
    input_series:
      - {series: 'up{job="rondo"}', values: 1x200}
      - series: 'rondo_refusals_total{job="rondo", instance="a", reason="overloaded"}'
        values: 0+5x30
      - series: 'rondo_refusals_total{job="rondo", instance="b", reason="overloaded"}'
        values: 0 900x30
    promql_expr_test:
      - {eval_time: 10m, expr: *firing}
      - eval_time: 12m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="RondoOverloaded", instance="a"}', value: 1}

  - name: 2% of steps are slow, against 0.5%
    interval: 1m
    input_series:
      - {series: 'up{job="rondo"}', values: 1x200}
      - series: 'rondo_append_duration_seconds_bucket{job="rondo", instance="a", phase="decode", stage="total", le="0.1"}'
        values: 0+980x30
      - series: 'rondo_append_duration_seconds_bucket{job="rondo", instance="a", phase="decode", stage="total", le="1"}'
        values: 0+1000x30
      - series: 'rondo_append_duration_seconds_bucket{job="rondo", instance="a", phase="decode", stage="total", le="+Inf"}'
        values: 0+1000x30
      - series: 'rondo_append_duration_seconds_bucket{job="rondo", instance="b", phase="decode", stage="total", le="0.1"}'
        values: 0+995x30
      - series: 'rondo_append_duration_seconds_bucket{job="rondo", instance="b", phase="decode", stage="total", le="1"}'
        values: 0+1000x30
      - series: 'rondo_append_duration_seconds_bucket{job="rondo", instance="b", phase="decode", stage="total", le="+Inf"}'
        values: 0+1000x30
      - series: 'rondo_time_between_tokens_seconds_bucket{job="rondo", instance="c", le="0.1"}'
        values: 0+980x30
      - series: 'rondo_time_between_tokens_seconds_bucket{job="rondo", instance="c", le="1"}'
        values: 0+1000x30
      - series: 'rondo_time_between_tokens_seconds_bucket{job="rondo", instance="c", le="+Inf"}'
        values: 0+1000x30
    promql_expr_test:
      - {eval_time: 10m, expr: *firing}
      - eval_time: 12m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="RondoSlowDecode", instance="a"}', value: 1}
          - {labels: '{alertname="RondoSlowDecode", instance="c"}', value: 1}

  - name: Spare slots are no room for sessions, and a lower tier is
    interval: 1m
    input_series:
      - {series: 'up{job="rondo"}', values: 1x200}
      - {series: 'rondo_tier_used_bytes{job="rondo", instance="a", tier="device"}', values: 85x30}
      - {series: 'rondo_tier_bytes{job="rondo", instance="a", tier="device"}', values: 100x30}
      - {series: 'rondo_state_pool_spare_bytes{job="rondo", instance="a"}', values: 10x30}
      - {series: 'rondo_tier_used_bytes{job="rondo", instance="b", tier="device"}', values: 90x30}
      - {series: 'rondo_tier_bytes{job="rondo", instance="b", tier="device"}', values: 100x30}
      - {series: 'rondo_tier_bytes{job="rondo", instance="b", tier="disk"}', values: 20x30}
      - {series: 'rondo_state_pool_spare_bytes{job="rondo", instance="b"}', values: 10x30}
    promql_expr_test:
      - {eval_time: 9m, expr: *firing}
      - eval_time: 11m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="RondoStateNearlyFull", instance="a"}', value: 1}

  - name: A full server, and a full quota
    interval: 1m
    input_series:
      - {series: 'up{job="rondo"}', values: 1x200}
      - series: 'rondo_refusals_total{job="rondo", instance="a", reason="pool_full"}'
        values: 0 0 1x30
      - series: 'rondo_refusals_total{job="rondo", instance="b", reason="quota_exceeded"}'
        values: 0+9x30
    promql_expr_test:
      - {eval_time: 1m, expr: *firing}
      - eval_time: 2m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="RondoRefusingSessions", instance="a"}', value: 1}
      - {eval_time: 8m, expr: *firing}

  - name: One failed save
    interval: 1m
    input_series:
      - {series: 'up{job="rondo"}', values: 1x200}
      - series: 'rondo_state_failures_total{job="rondo", instance="a", operation="save"}'
        values: 0 0 1x30
    promql_expr_test:
      - {eval_time: 1m, expr: *firing}
      - eval_time: 2m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="RondoStateFailing", instance="a"}', value: 1}
      - {eval_time: 13m, expr: *firing}

  - name: Saves fall behind, and catch up
    interval: 1m
    input_series:
      - {series: 'up{job="rondo"}', values: 1x200}
      - {series: 'rondo_oldest_unsaved_change_seconds{job="rondo", instance="a"}', values: 0+60x12 0}
    promql_expr_test:
      - {eval_time: 10m, expr: *firing}
      - eval_time: 11m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="RondoSavesLagging", instance="a"}', value: 1}
      - {eval_time: 13m, expr: *firing}

  - name: Sessions are lost, while serving and before a first scrape, and nobody closes them
    interval: 1m
    input_series:
      - {series: 'up{job="rondo"}', values: 1x200}
      - {series: 'rondo_lost_sessions{job="rondo", instance="a"}', values: 1x29 3x60}
      - {series: 'rondo_lost_sessions{job="rondo", instance="b"}', values: _x30 3x60}
    promql_expr_test:
      - {eval_time: 29m, expr: *firing}
      - eval_time: 30m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="RondoSessionsLost", instance="a"}', value: 1}
          - {labels: '{alertname="RondoSessionsLost", instance="b"}', value: 1}
      - {eval_time: 46m, expr: *firing}

  - name: Rollbacks on an old server, and before a new one's first scrape
    interval: 1m
    input_series:
      - {series: 'up{job="rondo"}', values: 1x200}
      - series: 'rondo_refusals_total{job="rondo", instance="a", reason="rolled_back"}'
        values: 0x29 3x60
      - series: 'rondo_refusals_total{job="rondo", instance="b", reason="rolled_back"}'
        values: _x30 3x60
    promql_expr_test:
      - {eval_time: 29m, expr: *firing}
      - eval_time: 30m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="RondoSessionsRolledBack", instance="a"}', value: 1}
          - {labels: '{alertname="RondoSessionsRolledBack", instance="b"}', value: 1}
      - {eval_time: 46m, expr: *firing}

  - name: Deaths likewise
    interval: 1m
    input_series:
      - {series: 'up{job="rondo"}', values: 1x200}
      - {series: 'rondo_fleet_lost_sessions_total{job="rondo", instance="a"}', values: 0x29 3x60}
      - {series: 'rondo_fleet_lost_sessions_total{job="rondo", instance="b"}', values: _x30 3x60}
    promql_expr_test:
      - {eval_time: 29m, expr: *firing}
      - eval_time: 30m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="RondoSessionsDied", instance="a"}', value: 1}
          - {labels: '{alertname="RondoSessionsDied", instance="b"}', value: 1}
      - {eval_time: 46m, expr: *firing}

  - name: Valkey stays away, or restarts
    interval: 1m
    input_series:
      - {series: 'up{job="rondo"}', values: 1x200}
      - {series: 'rondo_fleet_directory_ready{job="rondo", instance="a"}', values: 1 0x9}
      - {series: 'rondo_fleet_directory_ready{job="rondo", instance="b"}', values: 1 0 1x9}
    promql_expr_test:
      - {eval_time: 2m, expr: *firing}
      - eval_time: 3m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="RondoDirectoryDown", instance="a"}', value: 1}

  - name: An owner stays silent, or pauses
    interval: 1m
    input_series:
      - {series: 'up{job="rondo"}', values: 1x200}
      - series: 'rondo_refusals_total{job="rondo", instance="a", reason="session_unavailable"}'
        values: 0+5x30
      - series: 'rondo_refusals_total{job="rondo", instance="b", reason="session_unavailable"}'
        values: 0 900x30
    promql_expr_test:
      - {eval_time: 5m, expr: *firing}
      - eval_time: 7m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="RondoSessionsUnavailable", instance="a"}', value: 1}

  - name: Handovers for longer than a rollout
    interval: 1m
    input_series:
      - {series: 'up{job="rondo"}', values: 1x200}
      - series: 'rondo_fleet_claims_total{job="rondo", instance="a", result="handover"}'
        values: 0+90x90
    promql_expr_test:
      - {eval_time: 55m, expr: *firing}
      - eval_time: 70m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="RondoSessionsBouncing"}', value: 1}
