#!/usr/bin/env bash
# Builds the Python package's wheel, checks its types, and tests it as installed against the server.
# Needs the toolchain on PATH: call it through ./dev.
set -euo pipefail

bin=$(realpath "${1:?usage: tools/test_python.sh BIN_DIR [PYTEST_ARG]...}")
cd "$(dirname "${BASH_SOURCE[0]}")/.."
venv=.toolchain/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

install() { python -m pip --python "$venv" install --quiet --no-compile "$@"; }

python -m venv --without-pip "$venv"
python -m pip wheel --quiet --no-deps --wheel-dir "$scratch" client/python
# The first checks the wheel's requirements against the pins. The second replaces an older build.
install --requirement tests/python/requirements.txt "$scratch"/*.whl
install --force-reinstall --no-deps "$scratch"/*.whl

mypy --strict --config-file client/python/pyproject.toml --python-executable "$venv/bin/python" \
  --cache-dir "$venv/mypy" client/python/src/rondo client/python/hatch_build.py \
  tests/python/typed_usage.py
# The package must work without PyTorch. test_models.sh runs the tests that need it.
RONDO_SERVER=$bin/rondo-server "$venv/bin/python" -m pytest --quiet -rs -p no:cacheprovider \
  tests/python --ignore tests/python/test_torch.py "${@:2}"
