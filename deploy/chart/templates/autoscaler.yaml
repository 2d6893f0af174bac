{{- if .Values.autoscaling.enabled }}
{{- $name := include "rondo.name" . }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- include "rondo.labels" (list . "server") | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ $name }}}
  minReplicas: {{ .Values.replicas }}
  maxReplicas: {{ .Values.fleet.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: "rondo:queued_appends:avg1m"}
        target: {type: AverageValue, averageValue: "{{ int .Values.autoscaling.queuedAppends }}"}
    - type: Pods
      pods:
        metric: {name: "rondo:state_occupancy:ratio"}
        target:
          type: AverageValue
          averageValue: {{ mulf .Values.autoscaling.stateOccupancy 1000 | int }}m
  # Each step down writes a replica's state to the volume, so they come one at a time.
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 900
      policies:
        - {type: Pods, value: 1, periodSeconds: 600}
{{- end }}
