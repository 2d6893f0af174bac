# Goes after compose.yaml. Needs the NVIDIA Container Toolkit.
services:
  rondo:
    image: rondo:gpu
    build: {target: gpu}
    command: [--allow-unauthenticated, --device, "cuda:0"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
