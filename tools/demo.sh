#!/usr/bin/env bash
# Starts a server with the built-in example models, and drives it with the `rondo` command.
set -euo pipefail

bin=${1:?usage: tools/demo.sh BIN_DIR}
scratch=$(mktemp -d)
export XDG_STATE_HOME=$scratch
"$bin/rondo-server" --listen 127.0.0.1:0 --metrics-listen 127.0.0.1:0 2>"$scratch/server.log" &
server_pid=$!
trap 'kill "$server_pid" 2>/dev/null || true; rm -rf "$scratch"' EXIT

heading() { printf '\n== %s\n' "$*"; }
rondo() { "$bin/rondo" "$@" --server "$address"; }

# append MODEL SESSION TOKENS SEED [FLAG]...
append() {
  rondo sample --model "$1" --tokens "$3" --seed "$4" --output "$scratch/input"
  rondo append --model "$1" --session "$2" --input "$scratch/input" --output "$scratch/output" \
    "${@:5}"
  "$bin/rondo" inspect --input "$scratch/output" | sed 's/^/  /'
}

heading "Starting rondo-server"
until address=$(grep -oP 'serving gRPC on \K[^,]+(?=,)' "$scratch/server.log" 2>/dev/null); do
  kill -0 "$server_pid" 2>/dev/null || { cat "$scratch/server.log" >&2 && exit 1; }
  sleep 0.05
done
cat "$scratch/server.log"
rondo status

for model in example-kda example-ssd; do
  heading "$model: each session prefills a prompt, then decodes 16 tokens one at a time"
  seed=0
  for session in ada grace edsger; do
    seed=$((seed + 1))
    append "$model" "$session" $((128 * seed)) "$seed"
    append "$model" "$session" 16 0 --split 1
  done
done

heading "A snapshot and a fork of a session go on exactly as the original does"
rondo export --model example-kda --session ada --output "$scratch/state"
rondo import --model example-kda --session copy --input "$scratch/state"
rondo fork --model example-kda --session ada --to branch
for session in ada copy branch; do
  append example-kda "$session" 1 4
done
rondo sessions --model example-kda

heading "Latency with 16 sessions decoding while 2 prefill 256 tokens at a time"
for model in example-kda example-ssd; do
  rondo bench --model "$model" --duration 1 --prefill-rate 10
done

heading "Stopping rondo-server"
kill "$server_pid"
wait "$server_pid"
trap 'rm -rf "$scratch"' EXIT
tail -n 1 "$scratch/server.log"
