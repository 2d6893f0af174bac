{{- if .Values.fleet.enabled }}
{{- $name := include "rondo.name" . }}
{{- $server := include "rondo.labels" (list . "server") }}
{{- $valkey := include "rondo.labels" (list . "valkey") }}
# Only replicas reach the peer port and Valkey, neither of which has TLS.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- $server | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- $server | nindent 6 }}
  ingress:
    - ports: [{port: grpc}, {port: health}, {port: metrics}]
    - ports: [{port: peer}]
      from:
        - podSelector:
            matchLabels: {{- $server | nindent 14 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-valkey
  labels: {{- $valkey | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- $valkey | nindent 6 }}
  ingress:
    - ports: [{port: valkey}]
      from:
        - podSelector:
            matchLabels: {{- $server | nindent 14 }}
{{- end }}
