# Rondo on the CPU, with Prometheus and Grafana. Nothing here authenticates, so every port is
# published on loopback only. For a GPU, add gpu.yaml:
#
#   docker compose --file deploy/compose/compose.yaml [--file deploy/compose/gpu.yaml] up
name: rondo

services:
  rondo:
    image: rondo:cpu
    pull_policy: build
    build: {context: ../.., target: cpu}
    command: [--allow-unauthenticated]
    ports: ["127.0.0.1:50051:50051"]
    volumes: ["state:/var/lib/rondo"]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    restart: unless-stopped
    # Time to save every session. The default of 10 s would turn a stop into a crash.
    stop_grace_period: 15m

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../chart/files/rules.yaml:/etc/prometheus/rules.yaml:ro

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/rondo.json
    volumes:
      - ./grafana-datasources.yaml:/etc/grafana/provisioning/datasources/rondo.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/rondo.yaml:ro
      - ../chart/files/dashboard.json:/etc/grafana/dashboards/rondo.json:ro

volumes:
  state:
