{{/* Short enough for a suffix, and for the hash that a StatefulSet adds in its pods' labels. */}}
{{- define "rondo.name" -}}
{{- $name := contains "rondo" .Release.Name | ternary .Release.Name (print .Release.Name "-rondo") -}}
{{- if gt (len $name) 45 }}{{ fail (print "the name " $name " has more than 45 characters") }}{{ end -}}
{{- $name -}}
{{- end }}

{{/* Takes a list: the root context, and a component. */}}
{{- define "rondo.labels" -}}
app.kubernetes.io/name: rondo
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Prometheus' `job` label, which keeps the rules of two releases apart. */}}
{{- define "rondo.job" -}}
{{ .Release.Namespace }}/{{ include "rondo.name" . }}
{{- end }}

{{/* What every pod's spec has, for the restricted Pod Security level. */}}
{{- define "rondo.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}

{{/* And what every container has. */}}
{{- define "rondo.container" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "rondo.haproxyConfig" -}}
{{- $name := include "rondo.name" . -}}
{{- $domain := printf "%s-server.%s.svc.%s" $name .Release.Namespace .Values.fleet.proxy.clusterDomain -}}
{{ .Files.Get "files/haproxy.cfg" }}
{{- range until (int .Values.fleet.maxReplicas) }}
  server {{ $name }}-{{ . }} {{ $name }}-{{ . }}.{{ $domain }}:50051 port 50053 resolvers dns resolve-prefer ipv4
{{- end }}

resolvers dns
  parse-resolv-conf
  # Replicas keep their addresses while DNS is down.
  hold timeout 24h
  hold refused 24h
  hold other 24h
{{ end }}
