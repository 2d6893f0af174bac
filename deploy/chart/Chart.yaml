apiVersion: v2
name: rondo
description: A gRPC server that keeps the state of recurrent layers and language models on the GPU
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
