# OpenAI's and Anthropic's APIs at 127.0.0.1:8000. Goes after compose.yaml, and after gpu.yaml if
# that is given. User 10001 must be able to read the checkpoint's folder and the keys' file.
x-checkpoint: &checkpoint
  type: bind
  source: ${RONDO_CHECKPOINT:?name a checkpoint's folder}
  target: /checkpoint
  read_only: true

services:
  rondo:
    command: [--allow-unauthenticated, --checkpoint, /checkpoint, --name, "${RONDO_MODEL_NAME:-chat}"]
    volumes: [*checkpoint]

  gateway:
    image: rondo:gateway
    pull_policy: build
    build: {context: ../.., target: gateway}
    command: [/checkpoint, --server, "rondo:50051", --api-key-file, /etc/rondo/api-keys]
    ports: ["127.0.0.1:8000:8000"]
    volumes:
      - *checkpoint
      - type: bind
        source: ${RONDO_API_KEY_FILE:?name a file with an API key}
        target: /etc/rondo/api-keys
        read_only: true
    depends_on: [rondo] # So it also stops first.
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    restart: unless-stopped
    stop_grace_period: 20s
