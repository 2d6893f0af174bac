{{- if .Values.gateway.enabled }}
{{- $values := .Values }}
{{- $server := include "rondo.name" . }}
{{- $name := print $server "-gateway" }}
{{- $labels := include "rondo.labels" (list . "gateway") }}
{{- $ordinals := until (int ($values.fleet.enabled | ternary $values.fleet.maxReplicas 1)) }}
{{- $firstPort := 20000 }}
{{- $config := .Files.Get "files/gateway-haproxy.cfg" }}
{{- range $ordinals }}
  {{- $replica := printf "%s-%d" $server . }}
  {{- $config = printf "%s\nlisten %s\n  bind 127.0.0.1:%d proto h2\n" $config $replica (add $firstPort .) }}
  {{- if $values.identities.secretName }}
    {{- $config = print $config "  http-request set-header authorization \"Bearer %[env(RONDO_TOKEN)]\"\n" }}
  {{- end }}
  {{- $config = printf "%s  server %s %s.%s:50051\n" $config $replica $replica (include "rondo.serverDomain" $) }}
{{- end }}
{{- $config = printf "%s\n%s" $config (include "rondo.haproxyResolvers" .) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $values.gateway.replicas }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        # The gateway asks a server for its model's name and limits only once.
        checksum/config: {{ print $config (toJson $values.config) | sha256sum | quote }}
    spec:
      {{- include "rondo.pod" . | nindent 6 }}
      # As a sidecar, it starts before the gateway and stops after it.
      initContainers:
        - name: haproxy
          restartPolicy: Always
          image: {{ quote $values.fleet.proxy.image }}
          {{- include "rondo.container" . | nindent 10 }}
          command: [sh, -ec]
          args:
            - >-
              {{- if $values.identities.secretName }}
              RONDO_TOKEN=$(cat /etc/rondo/gateway/token); export RONDO_TOKEN;
              {{- end }}
              exec haproxy -db -f /etc/rondo/proxy/haproxy.cfg
          {{- if $values.tls.secretName }}
          env:
            - {name: RONDO_TLS_NAME, value: {{ include "rondo.tlsName" . | quote }}}
            {{- if $values.tls.clientCaSecretName }}
            - {name: RONDO_CERTIFICATE, value: /etc/rondo/gateway/tls.crt}
            {{- end }}
          {{- end }}
          resources: {{ toJson $values.fleet.proxy.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/rondo/proxy, readOnly: true}
            - {name: gateway, mountPath: /etc/rondo/gateway, readOnly: true}
            {{- if $values.tls.secretName }}
            - {name: tls, mountPath: /etc/rondo/tls, readOnly: true}
            {{- end }}
      containers:
        - name: gateway
          image: {{ quote $values.gateway.image }}
          {{- include "rondo.container" . | nindent 10 }}
          command: [rondo-serve]
          args:
            - {{ include "rondo.gatewayCheckpoint" . | quote }}
            - --host=0.0.0.0
            - --port=8000
            - --api-key-file=/etc/rondo/gateway/api-keys
            {{- range $ordinals }}
            - --server=127.0.0.1:{{ add $firstPort . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {port: http, path: /readiness}
            periodSeconds: 5
          livenessProbe:
            httpGet: {port: http, path: /liveness}
            initialDelaySeconds: 30
            timeoutSeconds: 5
          lifecycle:
            preStop: {sleep: {seconds: 5}} # Until the Service has stopped sending connections.
          resources: {{ toJson $values.gateway.resources }}
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints, readOnly: true}
            - {name: gateway, mountPath: /etc/rondo/gateway, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: checkpoints
          persistentVolumeClaim: {claimName: {{ quote $values.checkpoints.existingClaim }}, readOnly: true}
        - name: gateway
          secret: {secretName: {{ quote $values.gateway.secretName }}, defaultMode: 0440}
        - name: tmp
          emptyDir: {sizeLimit: 1Gi}
        {{- with $values.tls.secretName }}
        - name: tls
          secret:
            secretName: {{ quote . }}
            items: [{key: ca.crt, path: ca.crt}]
        {{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
data:
  haproxy.cfg: | {{- $config | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  # A stored response is only in the gateway that made it.
  sessionAffinity: ClientIP
  ports:
    - {name: http, port: 8000, targetPort: http}
{{- end }}
