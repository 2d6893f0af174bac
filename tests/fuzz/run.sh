#!/usr/bin/env bash
# usage: ./dev exec tests/fuzz/run.sh safetensors|snapshot|request SECONDS, from the project's root.
# Fuzzes one parser with libFuzzer, ASan and UBSan. Its corpus and findings stay in build-fuzz.
set -euo pipefail

fuzzer=$1_fuzzer
seconds=$2
corpus=build-fuzz/corpus/$1

# The prebuilt libraries are GCC's, and Clang names some templates differently since version 18.
cmake -G Ninja -S . -B build-fuzz --log-level=WARNING -DCMAKE_PREFIX_PATH="$CONDA_PREFIX" \
  -DRONDO_CUDA=OFF -DRONDO_SANITIZER=address -DCMAKE_CXX_COMPILER=clang++-22 \
  -DCMAKE_CXX_FLAGS="-fsanitize=fuzzer-no-link -fclang-abi-compat=17 -w"
cmake --build build-fuzz --parallel "$(nproc)" --target "$fuzzer"

mkdir -p "$corpus"
# The prebuilt Protobuf does not annotate its containers.
ASAN_OPTIONS=detect_container_overflow=0 "build-fuzz/bin/$fuzzer" -max_total_time="$seconds" \
  -artifact_prefix=build-fuzz/ "$corpus"
