#!/usr/bin/env bash
# Runs the tests that need PyTorch, in an environment of their own: the server against transformers
# and other references, and the Python client on tensors. Call it through ./dev.
set -euo pipefail

bin=$(realpath "${1:?usage: tools/test_models.sh BIN_DIR [PYTEST_ARG]...}")
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=tools/toolchain.sh
source tools/toolchain.sh
prefix=$PWD/.toolchain/torch
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

install() { python -m pip --python "$prefix/bin/python" install --quiet --no-compile "$@"; }

ensure_environment "$PWD" tests/model/environment.yml "$prefix" "300 MB to download, 1.3 GB on disk"
python -m pip wheel --quiet --no-deps --wheel-dir "$scratch" client/python
# As constraints, which may not have extras, the pins leave the requirements of transformers alone.
sed 's/\[.*\]//' tests/python/requirements.txt >"$scratch/pins"
install --constraint "$scratch/pins" --requirement tests/model/requirements.txt pytest "$scratch"/*.whl
install --force-reinstall --no-deps "$scratch"/*.whl # Replaces an older build.

# One test downloads a checkpoint of 270 MB, into the usual cache of huggingface_hub.
RONDO_SERVER=$bin/rondo-server "$prefix/bin/python" -m pytest --quiet -rs \
  -p no:cacheprovider tests/model tests/python/test_torch.py "${@:2}"
