#!/usr/bin/env bash
# Copies the server and the command to DESTINATION/bin, and the toolchain's libraries that they load
# to DESTINATION/lib. The result needs only glibc and, for a GPU, the driver. Call it through ./dev.
set -euo pipefail

usage="usage: deploy/image/pack.sh BIN_DIR DESTINATION"
bin=${1:?$usage}
destination=${2:?$usage}

install -D --strip --strip-program "$STRIP" --target-directory "$destination/bin" "$bin"/{rondo-server,rondo}
# The libraries already look for each other in their own folder.
ldd "$destination"/bin/* | awk '$2 == "=>" && !seen[$1]++ { print $1, $3 }' |
  while read -r name path; do
    if [[ $path -ef $CONDA_PREFIX/lib/$name ]]; then
      install -D --mode 644 "$path" "$destination/lib/$name"
    fi
  done
find "$destination/lib" -type f ! -name 'libcublas*' -exec "$STRIP" --strip-unneeded {} +
# shellcheck disable=SC2016 # The loader expands $ORIGIN.
patchelf --force-rpath --set-rpath '$ORIGIN/../lib' "$destination"/bin/*
