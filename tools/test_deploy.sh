#!/usr/bin/env bash
# Tries the chart, the proxy, the dashboard, the alerts and the Compose file on real programs, which
# it installs. It needs no cluster and no container engine. Call it through ./dev.
set -euo pipefail

bin=$(realpath "${1:?usage: tools/test_deploy.sh BIN_DIR [PYTEST_ARG]...}")
cd "$(dirname "${BASH_SOURCE[0]}")/.."
# shellcheck source=tools/toolchain.sh
source tools/toolchain.sh
# shellcheck source=tools/debian.sh
source tools/debian.sh
# shellcheck source=tools/gateway.sh
source tools/gateway.sh
prefix=$PWD/.toolchain/deploy

ensure_environment "$PWD" tests/deploy/environment.yml "$prefix" "200 MB to download, 1 GB on disk"
ensure_debian_programs "$PWD/.toolchain/debian" haproxy prometheus
ensure_gateway .toolchain/gateway

XDG_STATE_HOME=$(mktemp -d) # Where the command notes its sessions.
export XDG_STATE_HOME
trap 'rm -rf "$XDG_STATE_HOME"' EXIT

PATH=$bin:$prefix/bin:$PWD/.toolchain/debian/bin:$PATH:$PWD/.toolchain/gateway/bin \
  "$prefix/bin/python" -m pytest --quiet -p no:cacheprovider tests/deploy "${@:2}"
