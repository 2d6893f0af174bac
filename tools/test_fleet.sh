#!/usr/bin/env bash
# Runs fleets of real servers behind real HAProxy, with real Valkey, all on loopback. It installs
# those two. Call it through ./dev.
set -euo pipefail

bin=$(realpath "${1:?usage: tools/test_fleet.sh BIN_DIR [PYTEST_ARG]...}")
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=tools/toolchain.sh
source tools/toolchain.sh
# shellcheck source=tools/debian.sh
source tools/debian.sh
venv=.toolchain/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

install() { python -m pip --python "$venv" install --quiet --no-compile "$@"; }

ensure_environment "$PWD" tests/fleet/environment.yml "$PWD/.toolchain/fleet" "10 MB to download"
ensure_debian_programs "$PWD/.toolchain/debian" haproxy prometheus
python -m venv --without-pip "$venv"
python -m pip wheel --quiet --no-deps --wheel-dir "$scratch" client/python
install --requirement tests/python/requirements.txt
install --force-reinstall --no-deps "$scratch"/*.whl

RONDO_SERVER=$bin/rondo-server PATH=$PWD/.toolchain/fleet/bin:$PWD/.toolchain/debian/bin:$PATH \
  "$venv/bin/python" -m pytest --quiet -p no:cacheprovider tests/fleet "${@:2}"
