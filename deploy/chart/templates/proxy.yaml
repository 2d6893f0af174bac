{{- if .Values.fleet.enabled }}
{{- $name := include "rondo.name" . }}
{{- $labels := include "rondo.labels" (list . "proxy") }}
{{- $config := include "rondo.haproxyConfig" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-proxy
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ .Values.fleet.proxy.replicas }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $config | quote }}
    spec:
      {{- include "rondo.pod" . | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
      containers:
        - name: haproxy
          image: {{ quote .Values.fleet.proxy.image }}
          {{- include "rondo.container" . | nindent 10 }}
          command: [haproxy]
          args: [-db, -f, /etc/rondo/proxy/haproxy.cfg]
          env:
            - {name: RONDO_LISTEN, value: "0.0.0.0:50051"}
            - {name: RONDO_STATS_LISTEN, value: "0.0.0.0:8404"}
            {{- if .Values.tls.secretName }}
            - {name: RONDO_TLS_DIR, value: /etc/rondo/tls}
            - name: RONDO_TLS_NAME
              value: {{ include "rondo.tlsName" . | quote }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 8404}
          readinessProbe:
            httpGet: {port: metrics, path: /healthz}
            initialDelaySeconds: 3 # It has no replica until DNS has answered.
          livenessProbe:
            httpGet: {port: metrics, path: /healthz}
            timeoutSeconds: 5
          lifecycle:
            preStop: {sleep: {seconds: 5}} # Until the Service has stopped sending connections.
          resources: {{ toJson .Values.fleet.proxy.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/rondo/proxy, readOnly: true}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /etc/rondo/tls, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}-proxy}
        {{- with .Values.tls.secretName }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-proxy
  labels: {{- $labels | nindent 4 }}
data:
  haproxy.cfg: | {{- $config | nindent 4 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-proxy
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- end }}
