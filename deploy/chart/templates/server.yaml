{{- $name := include "rondo.name" . }}
{{- $labels := include "rondo.labels" (list . "server") }}
{{- $values := .Values }}
{{- $secrets := dict "tls" $values.tls.secretName "client-ca" $values.tls.clientCaSecretName "identities" $values.identities.secretName }}
{{- $resources := deepCopy $values.resources }}
{{- if $values.fleet.enabled }}
  {{- $_ := set $secrets "fleet" $values.fleet.secretName }}
{{- end }}
{{- if eq $values.device "gpu" }}
  {{- $resources = mergeOverwrite $resources (dict "limits" (dict "nvidia.com/gpu" 1)) }}
{{- end }}
# A StatefulSet never starts a lone server's successor beside it, and gives a fleet's replicas the
# lasting names that place them on the proxy's ring.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not $values.autoscaling.enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  serviceName: {{ $name }}-server
  podManagementPolicy: Parallel
  {{- if $values.fleet.enabled }}
  # Longer than DNS caches, so that the proxy has found a new pod before the next one stops.
  minReadySeconds: 45
  {{- end }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/config: {{ toJson $values.config | sha256sum | quote }}
    spec:
      {{- include "rondo.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ int $values.terminationGracePeriodSeconds }}
      {{- range list "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
      {{- if get $values . }}
      {{ . }}: {{ get $values . | toJson }}
      {{- end }}
      {{- end }}
      containers:
        - name: rondo
          image: {{ quote $values.image }}
          {{- include "rondo.container" . | nindent 10 }}
          command: [rondo-server]
          args:
            - --device={{ eq $values.device "gpu" | ternary "cuda:0" "cpu" }}
            - --listen=0.0.0.0:50051
            - --health-listen=0.0.0.0:50053
            - --metrics-listen=0.0.0.0:9464
            - --state-dir=/var/lib/rondo
            - --log-format=json
            - --log-level={{ $values.logLevel }}
            {{- if $values.config }}
            - --config=/etc/rondo/config/config.json
            {{- end }}
            {{- if $values.tls.secretName }}
            - --tls-cert=/etc/rondo/tls/tls.crt
            - --tls-key=/etc/rondo/tls/tls.key
            {{- end }}
            {{- if $values.tls.clientCaSecretName }}
            - --tls-client-ca=/etc/rondo/client-ca/ca.crt
            {{- end }}
            {{- if $values.identities.secretName }}
            - --identities=/etc/rondo/identities/identities.json
            {{- end }}
            {{- if $values.allowUnauthenticated }}
            - --allow-unauthenticated
            {{- end }}
            {{- if $values.fleet.enabled }}
            - --valkey={{ $name }}-valkey:6379
            - --valkey-password-file=/etc/rondo/fleet/valkey-password
            - --peer-listen=0.0.0.0:50052
            - --peer-host=$(POD_IP)
            - --peer-secret=/etc/rondo/fleet/peer-secret
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50053}
            - {name: metrics, containerPort: 9464}
            {{- if $values.fleet.enabled }}
            - {name: peer, containerPort: 50052}
            {{- end }}
          startupProbe:
            grpc: {port: 50053}
            periodSeconds: 2
            failureThreshold: {{ div $values.startupSeconds 2 }}
          readinessProbe:
            grpc: {port: 50053}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, since killing a server that is merely slow loses state. The kill comes after two
          # minutes in all: with the pod's grace period, a frozen server would hold its lock for 17.
          livenessProbe:
            grpc: {port: 50053}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 5
            terminationGracePeriodSeconds: 20
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/rondo}
            - {name: tmp, mountPath: /tmp} # For kernels that the driver compiles.
            {{- if $values.config }}
            - {name: config, mountPath: /etc/rondo/config, readOnly: true}
            {{- end }}
            {{- if $values.checkpoints.existingClaim }}
            - {name: checkpoints, mountPath: /checkpoints, readOnly: true}
            {{- end }}
            {{- range $volume, $secret := $secrets }}
            {{- if $secret }}
            - {name: {{ $volume }}, mountPath: /etc/rondo/{{ $volume }}, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        - name: state
          persistentVolumeClaim:
            claimName: {{ $values.state.existingClaim | default (print $name "-state") | quote }}
        - name: tmp
          emptyDir: {sizeLimit: 2Gi}
        {{- if $values.config }}
        - name: config
          configMap: {name: {{ $name }}}
        {{- end }}
        {{- with $values.checkpoints.existingClaim }}
        - name: checkpoints
          persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}
        {{- end }}
        {{- range $volume, $secret := $secrets }}
        {{- if $secret }}
        - name: {{ $volume }}
          secret: {secretName: {{ quote $secret }}, defaultMode: 0440}
        {{- end }}
        {{- end }}
{{- with $values.config }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
data:
  config.json: | {{- toPrettyJson . | nindent 4 }}
{{- end }}
{{- if not $values.state.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}-state
  labels: {{- $labels | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ $values.fleet.enabled | ternary "ReadWriteMany" "ReadWriteOnce" }}]
  resources:
    requests: {storage: {{ $values.state.size }}}
  {{- with $values.state.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
