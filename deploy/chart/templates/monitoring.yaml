{{- if .Values.monitoring.enabled }}
{{- $name := include "rondo.name" . }}
{{- $server := include "rondo.labels" (list . "server") }}
{{- $labels := merge (fromYaml $server) .Values.monitoring.labels }}
{{- $job := include "rondo.job" . | quote }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- $server | nindent 6 }}
  endpoints:
    - port: metrics
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ $job }}}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "files/rules.yaml" | replace `job="rondo"` (print "job=" $job) | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels:
    {{- $server | nindent 4 }}
    grafana_dashboard: "1"
data:
  rondo.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
