apiVersion: 1
providers:
  - name: rondo
    type: file
    options: {path: /etc/grafana/dashboards}
