#!/usr/bin/env bash
# Runs rondo-serve, with the real SMG, against OpenAI's and Anthropic's own clients. Needs the
# toolchain on PATH: call it through ./dev.
set -euo pipefail

bin=$(realpath "${1:?usage: tools/test_gateway.sh BIN_DIR [PYTEST_ARG]...}")
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=tools/gateway.sh
source tools/gateway.sh
venv=.toolchain/gateway

ensure_gateway "$venv"
# Some tests download a checkpoint of 270 MB, into the usual cache of huggingface_hub.
RONDO_SERVER=$bin/rondo-server "$venv/bin/python" -m pytest --quiet -rs \
  -p no:cacheprovider tests/gateway "${@:2}"
