#!/usr/bin/env bash
# Drives the server with Triton's own client and perf_analyzer, both as PyPI has them. Needs the
# toolchain on PATH: call it through ./dev.
set -euo pipefail

bin=$(realpath "${1:?usage: tools/test_triton.sh BIN_DIR [PYTEST_ARG]...}")
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=tools/toolchain.sh
source tools/toolchain.sh
venv=$PWD/.toolchain/triton
glibc=$PWD/.toolchain/glibc

install() { python -m pip --python "$venv" install --quiet --no-compile "$@"; }

python -m venv --without-pip "$venv"
install --requirement tests/triton/requirements.txt

# perf_analyzer runs under the loader of the glibc that it was built for, whichever the host has.
ensure_environment "$PWD" tests/triton/environment.yml "$glibc" "40 MB to download, 500 MB on disk"
install --upgrade --target "$venv/perf" --platform manylinux_2_38_x86_64 --only-binary :all: \
  --no-deps perf-analyzer==2.60.0
lib=$glibc/x86_64-conda-linux-gnu/sysroot/lib64
PERF_ANALYZER=$(printf '%q ' "$lib/ld-linux-x86-64.so.2" --library-path "$lib:$CONDA_PREFIX/lib" \
  "$venv/perf/perf_analyzer/bin/perf_analyzer")
export PERF_ANALYZER

RONDO_SERVER=$bin/rondo-server "$venv/bin/python" -m pytest --quiet -rs \
  -p no:cacheprovider tests/triton "${@:2}"
