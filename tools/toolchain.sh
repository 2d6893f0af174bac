# shellcheck shell=bash
# Installs environment.yml and xgrammar into .toolchain/, and activates it. Sourced by ./dev.

# Prints the path of a program that can create conda environments.
find_installer() {
  local root=$1 bootstrap=$1/.toolchain/bootstrap name
  for name in micromamba mamba conda; do
    command -v "$name" && return
  done
  if [[ ! -x $bootstrap/bin/micromamba ]]; then
    echo "No micromamba, mamba or conda on PATH: getting micromamba through py-rattler." >&2
    python3 -m pip install --quiet --upgrade --target "$bootstrap-python" 'py-rattler==0.30.*' >&2 &&
      PYTHONPATH=$bootstrap-python python3 "$root/tools/get_micromamba.py" "$bootstrap" >&2 ||
      return
  fi
  echo "$bootstrap/bin/micromamba"
}

# ensure_environment ROOT FILE PREFIX SIZE: installs the conda environment FILE unless it is there.
ensure_environment() {
  local root=$1 file=$2 prefix=$3 size=$4 installer
  cmp -s "$file" "$prefix/installed.yml" && return
  installer=$(find_installer "$root")
  echo "Installing $file into $prefix ($size)." >&2
  rm -rf "$prefix"
  CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
    "$installer" env create --prefix "$prefix" --file "$file" >&2
  cp "$file" "$prefix/installed.yml"
}

# ensure_xgrammar ROOT: builds xgrammar into the active toolchain unless it is there. Conda-forge's
# is too old. It takes minutes, so it is built once, and not by each build.
ensure_xgrammar() {
  local recipe=$1/cmake/xgrammar stamp=$CONDA_PREFIX/installed-xgrammar work=$1/.toolchain/xgrammar
  cmp -s <(cat "$recipe"/*.txt) "$stamp" && return
  echo "Building xgrammar into $CONDA_PREFIX." >&2
  rm -rf "$work"
  {
    python3 -m pip download --quiet --no-deps --require-hashes --dest "$work" \
      --requirement "$recipe/requirements.txt"
    tar --extract --file "$work"/*.tar.gz --directory "$work" --strip-components 1 --no-same-owner
    cmake -G Ninja -S "$recipe" -B "$work/rondo" -DXGRAMMAR_SOURCE="$work" \
      -DCMAKE_INSTALL_PREFIX="$CONDA_PREFIX" -DCMAKE_INSTALL_MESSAGE=NEVER --log-level=WARNING
    cmake --build "$work/rondo" --parallel "$(nproc)" --target install
  } >&2
  rm -rf "$work"
  cat "$recipe"/*.txt >"$stamp"
}

activate_toolchain() {
  local root=$1 prefix=$1/.toolchain/env script lock
  # A second ./dev waits here while the first installs.
  mkdir -p "$root/.toolchain"
  exec {lock}>"$root/.toolchain/lock"
  flock "$lock"
  ensure_environment "$root" "$root/environment.yml" "$prefix" "1 GB to download, 3 GB on disk"

  export CONDA_PREFIX=$prefix PATH=$prefix/bin:$PATH
  set +u # The packages' own scripts read unset variables.
  for script in "$prefix"/etc/conda/activate.d/*.sh; do
    # shellcheck source=/dev/null
    source "$script"
  done
  set -u
  ensure_xgrammar "$root"
  exec {lock}>&-
}
