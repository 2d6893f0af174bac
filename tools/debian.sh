# shellcheck shell=bash
# For the test programs that conda-forge lacks. Sourced by scripts that run under ./dev.

# ensure_debian_programs PREFIX PACKAGE...: unpacks the packages, with the libraries that this
# machine lacks, and offers their programs in PREFIX/bin. It needs no root, and starts no service.
ensure_debian_programs() {
  local prefix=$1 archive program
  local apt=(apt-get -qq -o Debug::NoLocking=true -o APT::Sandbox::User="$(id -un)"
    -o Dir::State::Lists="$prefix/apt/lists" -o Dir::Cache="$prefix/apt")
  shift
  [[ -f $prefix/installed && $(<"$prefix/installed") == "$*" ]] && return
  echo "Unpacking $* into $prefix." >&2
  rm -rf "$prefix"
  mkdir -p "$prefix"/{bin,apt/{lists,archives}/partial}
  "${apt[@]}" update
  "${apt[@]}" install --download-only --reinstall --no-install-recommends "$@"
  for archive in "$prefix"/apt/archives/*.deb; do dpkg --extract "$archive" "$prefix"; done
  rm -rf "$prefix/apt"

  for program in "$prefix"/usr/{,s}bin/*; do
    [[ -x $program ]] || continue
    printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' \
      "$prefix/usr/lib/$(uname -m)-linux-gnu" "$program" >"$prefix/bin/${program##*/}"
  done
  chmod +x "$prefix"/bin/*
  echo "$*" >"$prefix/installed"
}
