# Required: an image from Rondo's Dockerfile, of the target that `device` names.
image: ""
imagePullSecrets: []

# `gpu` gives each pod one GPU, and never falls back to the CPU. Or `cpu`.
device: gpu
# More than one needs `fleet`.
replicas: 1

# The server's config file. Empty serves two small example models.
config: {}
#   models:
#     - name: chat
#       language_model: {checkpoint: /checkpoints/mamba2-2.7b}
#   limits:
#     save_interval_seconds: 10
logLevel: info

checkpoints:
  # A claim to mount read-only at /checkpoints.
  existingClaim: ""

state:
  # A claim for the sessions' files. Without one the chart makes its own, which outlives the release.
  # A fleet's must be ReadWriteMany, with flock and atomic renames.
  existingClaim: ""
  size: 200Gi
  storageClassName: ""

tls:
  # A secret with tls.crt and tls.key. A fleet or a gateway needs ca.crt too, to verify replicas.
  secretName: ""
  # A name in that certificate, for the same purpose. By default SERVICE.NAMESPACE.svc.
  serverName: ""
  # A secret with ca.crt, to require client certificates. Not for a fleet, whose proxy ends TLS.
  clientCaSecretName: ""

identities:
  # A secret with identities.json: tokens and quotas.
  secretName: ""

# Needed with neither identities nor client certificates: any pod can then use every session.
allowUnauthenticated: false

# How long a server may take to load its checkpoints.
startupSeconds: 900
# How long it may take to save or hand over its sessions. One that is killed meanwhile has crashed.
terminationGracePeriodSeconds: 900

# No limit on memory by default, since reaching it is a crash.
resources:
  requests: {cpu: "4", memory: 12Gi}
nodeSelector: {}
tolerations: []
affinity: {}
runtimeClassName: ""

# Many replicas behind HAProxy, with Valkey to record their sessions. It stays on when they shrink
# to one.
fleet:
  enabled: false
  # Required: a secret with peer-secret and valkey-password.
  secretName: ""
  # The proxy looks for this many replicas, and autoscaling stops here.
  maxReplicas: 16
  proxy:
    image: haproxy:2.6
    replicas: 2
    clusterDomain: cluster.local
    resources:
      requests: {cpu: "2", memory: 512Mi}
  valkey:
    image: valkey/valkey:9.1
    resources:
      requests: {cpu: 250m, memory: 512Mi}

# OpenAI's and Anthropic's APIs, for the first language model of `config`. With several replicas, a
# request goes to the one that has seen most of its prompt.
gateway:
  enabled: false
  # Required: an image of the Dockerfile's target `gateway`.
  image: ""
  # Required: a secret with api-keys, which has a key on each line. The gateway is one caller of the
  # servers, so with `identities` it also needs a token, and with `tls.clientCaSecretName` a tls.crt
  # and a tls.key.
  secretName: ""
  # Each has its own record of prefixes, and its own stored responses.
  replicas: 1
  resources:
    requests: {cpu: "2", memory: 2Gi}

# From `replicas` to `fleet.maxReplicas`. Needs `monitoring`, and an adapter that serves
# Prometheus' series as custom metrics of pods.
autoscaling:
  enabled: false
  # Targets for the mean replica: appends waiting or running, and the share of its tiers in use.
  queuedAppends: 512
  stateOccupancy: 0.5

# A ServiceMonitor and a PrometheusRule for the Prometheus Operator, and the dashboard as a
# ConfigMap for Grafana's sidecar.
monitoring:
  enabled: false
  # For the first two, so that Prometheus selects them.
  labels: {}
