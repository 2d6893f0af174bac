#!/usr/bin/env bash
# Installs a build, builds the program of docs/cpp.md against it outside the checkout, and runs that
# with the installed server.
set -euo pipefail

build_dir=${1:?usage: package_test.sh BUILD_DIR}
manual=$(dirname "${BASH_SOURCE[0]}")/../../docs/cpp.md
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

first_block() { sed -n "/^\`\`\`$1\$/,\${ /^\`\`\`\$/q; /^\`\`\`/!p }" "$manual"; }

# Moving the prefix shows that nothing in it depends on where it is.
cmake --install "$build_dir" --prefix "$scratch/installed" >/dev/null
prefix=$scratch/moved
mv "$scratch/installed" "$prefix"
test -f "$prefix/share/rondo/proto/rondo/v1/rondo.proto"
if grep -rE "CUDA::|cudart|$build_dir" "$prefix"/lib*/cmake/rondo; then exit 1; fi

mkdir "$scratch/program"
first_block cmake >"$scratch/program/CMakeLists.txt"
first_block cpp >"$scratch/program/main.cc"
# These lines show that every installed header finds the others.
(cd "$prefix/include" && printf '#include "%s"\n' rondo/*/*.h) >>"$scratch/program/main.cc"
cmake -G Ninja -S "$scratch/program" -B "$scratch/build" -DCMAKE_PREFIX_PATH="$prefix" \
  --log-level=WARNING
cmake --build "$scratch/build"

"$prefix/bin/rondo-server" --device cpu --listen 127.0.0.1:0 --metrics-listen 127.0.0.1:0 \
  2>"$scratch/server.log" &
server_pid=$!
trap 'kill "$server_pid" 2>/dev/null || true; rm -rf "$scratch"' EXIT
until address=$(grep -oP 'serving gRPC on \K[^,]+(?=,)' "$scratch/server.log" 2>/dev/null); do
  kill -0 "$server_pid" 2>/dev/null || { cat "$scratch/server.log" >&2 && exit 1; }
  sleep 0.05
done
"$prefix/bin/rondo" status --server "$address"
"$scratch/build/example" "$address" >"$scratch/output"
diff "$scratch/output" - <<<'100 outputs, and a fork at position 100'
