{{- /* Rules between values. The schema could hold some, but could not explain them. */}}
{{- with .Values }}
{{- if and .tls.clientCaSecretName (not .tls.secretName) }}
  {{- fail "tls.clientCaSecretName needs tls.secretName" }}
{{- end }}
{{- if not (or .identities.secretName .tls.clientCaSecretName .allowUnauthenticated) }}
  {{- fail "nothing authenticates callers: set identities.secretName or tls.clientCaSecretName, or accept that with allowUnauthenticated" }}
{{- end }}
{{- if .fleet.enabled }}
  {{- if not .fleet.secretName }}
    {{- fail "fleet.enabled needs fleet.secretName, a secret with peer-secret and valkey-password" }}
  {{- end }}
  {{- if gt (int .replicas) (int .fleet.maxReplicas) }}
    {{- fail "replicas is above fleet.maxReplicas, so the proxy would not find them all" }}
  {{- end }}
  {{- if .tls.clientCaSecretName }}
    {{- fail "a client's certificate does not pass a fleet's proxy: replace tls.clientCaSecretName with identities.secretName" }}
  {{- end }}
{{- else if or (gt (int .replicas) 1) .autoscaling.enabled }}
  {{- fail "more than one replica needs fleet.enabled, or calls would miss their sessions" }}
{{- end }}
{{- if .gateway.enabled }}
  {{- if not (and .gateway.image .gateway.secretName) }}
    {{- fail "gateway.enabled needs gateway.image, and gateway.secretName, a secret with api-keys" }}
  {{- end }}
  {{- if not (and .checkpoints.existingClaim (include "rondo.gatewayCheckpoint" $)) }}
    {{- fail "gateway.enabled needs checkpoints.existingClaim, and a language_model in config.models" }}
  {{- end }}
{{- end }}
{{- if and .autoscaling.enabled (not (and .monitoring.enabled .replicas)) }}
  {{- fail "autoscaling.enabled needs monitoring.enabled, and replicas of 1 or more" }}
{{- end }}
{{- end }}
