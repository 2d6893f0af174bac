{{- $name := include "rondo.name" . }}
{{- $server := include "rondo.labels" (list . "server") }}
# What clients call.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "rondo.labels" (list . "api") | nindent 4 }}
spec:
  selector: {{- include "rondo.labels" (list . (.Values.fleet.enabled | ternary "proxy" "server")) | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
# Names each server for the proxy and for Prometheus, which check its health themselves.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-server
  labels: {{- $server | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- $server | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: metrics, port: 9464, targetPort: metrics}
