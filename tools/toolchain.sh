# shellcheck shell=bash
# Installs environment.yml into .toolchain/ and activates it. Sourced by ./dev.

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

install_toolchain() {
  local root=$1 prefix=$2 installer
  installer=$(find_installer "$root")
  echo "Installing the toolchain into $prefix (1 GB to download, 3 GB on disk)." >&2
  rm -rf "$prefix"
  CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
    "$installer" env create --prefix "$prefix" --file "$root/environment.yml" >&2
  cp "$root/environment.yml" "$prefix/installed.yml"
}

activate_toolchain() {
  local root=$1 prefix=$1/.toolchain/env script
  cmp -s "$root/environment.yml" "$prefix/installed.yml" || install_toolchain "$root" "$prefix"

  export CONDA_PREFIX=$prefix PATH=$prefix/bin:$PATH
  set +u # The packages' own scripts read unset variables.
  for script in "$prefix"/etc/conda/activate.d/*.sh; do
    # shellcheck source=/dev/null
    source "$script"
  done
  set -u
}
