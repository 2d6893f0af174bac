# shellcheck shell=bash
# Installs rondo-serve, with SMG and the stock clients. Source it from the root of the project.

# ensure_gateway VENV
ensure_gateway() {
  local venv=$1 wheels
  local install=(python -m pip --python "$venv" install --quiet --no-compile)
  wheels=$(mktemp -d)
  python -m venv --without-pip "$venv"
  python -m pip wheel --quiet --no-deps --wheel-dir "$wheels" client/python
  # As constraints, which may not have extras, the client's pins add no package.
  sed 's/\[.*\]//' tests/python/requirements.txt >"$wheels/pins"
  "${install[@]}" --constraint "$wheels/pins" --requirement tests/gateway/requirements.txt \
    "$(echo "$wheels"/*.whl)[serve]"
  "${install[@]}" --force-reinstall --no-deps "$wheels"/*.whl # Replaces an older build.
  rm -rf "$wheels"
}
