#!/usr/bin/env bash
# usage: lint.sh check BUILD_DIR | lint.sh format. Called by ./dev, from the root of the project.
set -euo pipefail

files() { git ls-files --cached --others --exclude-standard -- "$@"; }

mapfile -t cxx < <(files '*.cc' '*.h' '*.cu' '*.cuh')
mapfile -t python < <(files '*.py')
# tools/test_python.sh checks the package's types, where its requirements are installed.
mapfile -t scripts < <(files 'proto/*.py' 'tools/*.py' 'tests/bench/*.py')
mapfile -t shell < <(files '*.sh' dev .ci/run)

if [[ $1 == format ]]; then
  clang-format -i "${cxx[@]}"
  ruff format --quiet "${python[@]}"
  buf format --write proto
  exit
fi
build_dir=$2

clang-format --dry-run --Werror "${cxx[@]}"
buf lint proto
buf format --diff --exit-code proto
ruff format --check "${python[@]}"
ruff check "${python[@]}"
mypy "${scripts[@]}"
shellcheck --external-sources "${shell[@]}"
python tools/check_layers.py

# Sources go to clang-tidy in the groups in which they are compiled, and the rest one by one.
mapfile -t groups < <(grep -oP '"file": "\K.*\.cxx' "$build_dir/compile_commands.json")
{
  printf '%s\n' "${groups[@]}"
  files '*.cc' | grep -vxFf <(grep -ohP "#include \"\Q$PWD/\E\K[^\"]*" /dev/null "${groups[@]}")
} | xargs -P "$(nproc)" -n 1 clang-tidy --quiet -p "$build_dir"

# The build's commands for CUDA are nvcc's, which clang does not understand.
cuda=$CONDA_PREFIX/targets/x86_64-linux
files '*.cu' | xargs -P "$(nproc)" -I {} clang-tidy --quiet {} -- -x cuda -std=c++20 -I. \
  --cuda-host-only -nocudalib --cuda-path="$cuda" -Wno-unknown-cuda-version \
  -isystem "$CONDA_PREFIX/include" -isystem "$cuda/include/cccl"
