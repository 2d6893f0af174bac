{{- if .Values.fleet.enabled }}
{{- $name := print (include "rondo.name" .) "-valkey" }}
{{- $labels := include "rondo.labels" (list . "valkey") }}
# A StatefulSet, so that two never run at once. It has no volume: the replicas refill it.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "rondo.pod" . | nindent 6 }}
      containers:
        - name: valkey
          image: {{ quote .Values.fleet.valkey.image }}
          {{- include "rondo.container" . | nindent 10 }}
          # The shell drops the file's last newline, as the replicas do.
          command: [sh, -ec]
          args:
            - >-
              password=$(cat /etc/rondo/fleet/valkey-password);
              exec valkey-server --bind 0.0.0.0 --port 6379 --requirepass "${password:?}"
              --save "" --appendonly no --maxmemory-policy noeviction
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources: {{ toJson .Values.fleet.valkey.resources }}
          volumeMounts:
            - {name: fleet, mountPath: /etc/rondo/fleet, readOnly: true}
      volumes:
        - name: fleet
          secret:
            secretName: {{ quote .Values.fleet.secretName }}
            defaultMode: 0440
            items: [{key: valkey-password, path: valkey-password}]
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
{{- end }}
