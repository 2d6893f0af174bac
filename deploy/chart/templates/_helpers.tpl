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

{{/* What follows a server's name in DNS. */}}
{{- define "rondo.serverDomain" -}}
{{ include "rondo.name" . }}-server.{{ .Release.Namespace }}.svc.{{ .Values.fleet.proxy.clusterDomain }}
{{- end }}

{{/* The name that the servers' certificate must have. */}}
{{- define "rondo.tlsName" -}}
{{ .Values.tls.serverName | default (printf "%s.%s.svc" (include "rondo.name" .) .Release.Namespace) }}
{{- end }}

{{- define "rondo.haproxyConfig" -}}
{{- $name := include "rondo.name" . -}}
{{- $domain := include "rondo.serverDomain" . -}}
{{ .Files.Get "files/haproxy.cfg" }}
{{- range until (int .Values.fleet.maxReplicas) }}
  server {{ $name }}-{{ . }} {{ $name }}-{{ . }}.{{ $domain }}:50051 port 50053 resolvers dns resolve-prefer ipv4
{{- end }}

{{ include "rondo.haproxyResolvers" . }}
{{ end }}

{{- define "rondo.haproxyResolvers" -}}
resolvers dns
  parse-resolv-conf
  # Replicas keep their addresses while DNS is down.
  hold timeout 24h
  hold refused 24h
  hold other 24h
{{- end }}

{{/* The folder of the first language model, which is the one that a server offers to a gateway. */}}
{{- define "rondo.gatewayCheckpoint" -}}
{{- $folder := "" -}}
{{- range .Values.config.models -}}
  {{- $folder = $folder | default (.language_model | default .languageModel | default dict).checkpoint -}}
{{- end -}}
{{- $folder | default "" -}}
{{- end }}
