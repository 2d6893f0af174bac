#!/usr/bin/env bash
# Builds an image with buildah, on a base from debootstrap, and serves requests from it. Needs root
# on Debian or Ubuntu, and no container engine or registry. Call it through ./dev.
#
# With BIN_DIR the image takes those programs, which is quick. Without, it installs the toolchain
# and compiles them, as `docker build` does. The gateway's image needs BIN_DIR, for a server.
set -euo pipefail

target=${1:?usage: tools/test_image.sh cpu|gpu|gateway [BIN_DIR]}
bin=${2:+$(realpath "$2")}
cd "$(dirname "${BASH_SOURCE[0]}")/.."
base=$PWD/.toolchain/debootstrap
scratch=$(mktemp -d)
trap 'rm -rf --one-file-system "$scratch"' EXIT

fail() { echo "test_image.sh: $*" >&2 && exit 1; }
((EUID == 0)) || fail "debootstrap and buildah need root"

if ! hash buildah debootstrap ip 2>/dev/null; then
  apt-get -qq update
  apt-get -qq install --no-install-recommends buildah debootstrap iproute2 >/dev/null
fi
if [[ ! -f $base.tar ]]; then
  rm -rf --one-file-system "$base"
  debootstrap --variant=minbase bookworm "$base" >/dev/null
  tar --create --file "$base.part" --directory "$base" --exclude '*.deb' .
  rm -rf --one-file-system "$base"
  mv "$base.part" "$base.tar"
fi

export BUILDAH_ISOLATION=chroot BUILDAH_FORMAT=docker # OCI's format has no health check.
export CONTAINERS_STORAGE_CONF=$scratch/storage.conf TMPDIR=$scratch
cat >"$CONTAINERS_STORAGE_CONF" <<CONF
[storage]
driver = "vfs"
graphroot = "$scratch/graph"
runroot = "$scratch/run"
CONF

container=$(buildah from scratch)
buildah add --quiet "$container" "$base.tar" /
buildah commit --quiet --rm "$container" base >/dev/null

if [[ -n $bin && $target != gateway ]]; then
  deploy/image/pack.sh "$bin" "$scratch/programs/opt/rondo"
  options=(--quiet --build-context "build-$target=$scratch/programs")
else
  # The downloads trust whatever this machine trusts.
  options=(--volume /usr/local/share/ca-certificates:/usr/local/share/ca-certificates:ro)
fi
buildah build --pull-never --target "$target" --tag rondo "${options[@]}" \
  --build-arg BUILD_BASE=localhost/base --build-arg RUNTIME_BASE=localhost/base .

# The image listens on every address, so it gets a network with only loopback.
PATH=${bin:+$bin:}$PATH PYTHONPATH=tests/harness \
  unshare --net python tests/deploy/check_image.py rondo "$target"
