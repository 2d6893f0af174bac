#!/usr/bin/env bash
# Packs BUILD_DIR/rondo-bundle.tar.zst, which runs from any folder on a host that has glibc 2.34 or
# later, CUDA 13's libcublasLt and, for the GPU, an NVIDIA driver. Called by ./dev bundle.
set -euo pipefail

build_dir=$1
bundle=$build_dir/rondo-bundle
rm -rf "$bundle"
cmake --install "$build_dir" --prefix "$bundle" --component bundle --strip >/dev/null

# The toolchain's libraries travel with the programs; the system's stay behind, and so does
# cuBLASLt, which is half a gigabyte.
mkdir "$bundle/lib"
ldd "$bundle"/bin/* | awk -v prefix="$CONDA_PREFIX/" 'index($3, prefix) == 1 && $1 !~ /cublas/ { print prefix "lib/" $1 }' |
  sort -u | xargs cp --dereference --target-directory "$bundle/lib"
"$STRIP" --strip-unneeded "$bundle"/lib/*
# shellcheck disable=SC2016 # The loader expands $ORIGIN.
patchelf --force-rpath --set-rpath '$ORIGIN/../lib' "$bundle"/bin/* "$bundle"/lib/*

# Ten programs hold the same kernels, which a long window stores once.
tar --create --use-compress-program 'zstd -19 --long -T0' --file "$bundle.tar.zst" \
  --directory "$build_dir" rondo-bundle
echo "$bundle.tar.zst"
