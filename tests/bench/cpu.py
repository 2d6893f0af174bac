"""Times language models on the CPU beside llama.cpp, with random weights of 16, 8 and 4 bits.

Prints rows of case, peer and ms, and Rondo's memory as comments. Needs the Python client, `gguf`,
and llama.cpp's llama-bench. docs/speed.md has the method.
"""

import argparse
import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gguf_twin import write_twin
from random_model import read_shape, write_checkpoint

import rondo
from rondo._server import serve

SHAPES = Path(__file__).parent / "shapes"
WIDTHS = {"16": None, "8": "fp8", "4": "int4"}
TWIN = "twin.gguf"
MIB = 1 << 20
POOL_MIB = 3072  # Larger than any weights here, which tells its mapping from theirs.


class Times(NamedTuple):
    """The best of a program's runs."""

    prefill_ms: float
    step_ms: float


def configs() -> dict[str, dict[str, Any]]:
    small = {"hidden_size": 768, "num_hidden_layers": 24, "num_heads": 24}
    return {
        "qwen3.5-0.8b": read_shape(SHAPES / "qwen3.5-0.8b"),
        "mamba2-130m": read_shape(SHAPES / "mamba2-2.7b") | small,
    }


def write_model(programs: Path, config: dict[str, Any], quantize: str | None, folder: Path) -> None:
    """Writes a checkpoint, a config that serves it, and its twin for llama.cpp."""
    write_checkpoint(programs, config, folder, quantize)
    # A random model repeats itself, which would flatter speculation.
    model = {"name": "m", "language_model": {"checkpoint": ".", "speculation": False}}
    limits = {"state_pool_bytes": POOL_MIB * MIB}
    (folder / "rondo.json").write_text(json.dumps({"models": [model], "limits": limits}))
    write_twin(folder, folder / TWIN)


def describe_memory(folder: Path, process: int) -> str:
    smaps = Path(f"/proc/{process}/smaps").read_text()
    mappings = re.findall(r"\nSize: *(\d+).*?\nRss: *(\d+).*?VmFlags:([^\n]*)", smaps, re.DOTALL)
    resident = pool = 0.0
    for kib, resident_kib, flags in mappings:
        # Only the pool and the weights ask for huge pages.
        if " hg" in flags and int(kib) / 1024 >= POOL_MIB:
            pool += int(resident_kib) / 1024
        else:
            resident += int(resident_kib) / 1024
    stored = sum(file.stat().st_size for file in folder.glob("*.safetensors")) / MIB
    return f"{stored:.0f} MiB stored, {resident:.0f} resident, and {pool:.0f} in the pool"


def time_rondo(flags: argparse.Namespace, folder: Path, name: str) -> Times:
    program = str(flags.programs / "rondo-server")
    arguments = [f"--config={folder / 'rondo.json'}", "--no-state-dir"]
    arguments += ["--device=cpu", f"--threads={flags.threads}"]
    with serve(program, arguments, is_quiet=True) as server, rondo.Client(server.address) as client:

        def prefill() -> float:
            with client.open() as session:
                # Each differs from its first token on, so that no prefix is cached.
                ids = random.sample(range(50_000), flags.prompt)
                start = time.perf_counter()
                session.append_tokens(ids, readout="logits")
                return time.perf_counter() - start

        def step() -> float:
            with client.open() as session:
                session.append_tokens([1])
                start = time.perf_counter()
                tokens = session.generate(max_tokens=flags.steps, temperature=0, ignore_eos=True)
                steps = len(list(tokens))
                return (time.perf_counter() - start) / steps

        times = Times(*(1e3 * min(case() for _ in range(flags.runs)) for case in (prefill, step)))
        print(f"# {name}: {describe_memory(folder, server.process.pid)}")
    return times


def time_llama_cpp(flags: argparse.Namespace, folder: Path, program: str) -> Times:
    command = [program, "-m", folder / TWIN, "-t", flags.threads, "-ngl", 0, "-o", "json"]
    command += ["-p", flags.prompt, "-n", flags.steps, "-r", flags.runs, "--no-warmup"]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{program} failed:\n{result.stderr}")
    prefill_ms, decode_ms = (min(test["samples_ns"]) / 1e6 for test in json.loads(result.stdout))
    return Times(prefill_ms, decode_ms / flags.steps)


def compare(flags: argparse.Namespace, folder: Path, name: str) -> None:
    """The programs take turns, so that a slow spell of the machine does not fall on one alone."""
    peers: dict[str, Callable[[], Times]] = {"rondo": partial(time_rondo, flags, folder, name)}
    for label, program in flags.peer:
        peers[label] = partial(time_llama_cpp, flags, folder, program)
    rounds = [{label: measure() for label, measure in peers.items()} for _ in range(flags.rounds)]
    for index, case in enumerate((f"prefill 1x{flags.prompt}", "decode 1x0")):
        for label in peers:
            best = min(times[label][index] for times in rounds)
            print(f"{name} {case}\t{label}\t{best:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, default=Path("build/bin"))
    parser.add_argument(
        "--peer",
        nargs=2,
        metavar=("LABEL", "LLAMA_BENCH"),
        action="append",
        default=[],
        help="a build of llama.cpp; may be repeated",
    )
    parser.add_argument("--models", default="", help="a regular expression that picks some")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt", type=int, default=256, help="tokens of a prefill")
    parser.add_argument("--steps", type=int, default=32, help="of a decode")
    parser.add_argument("--rounds", type=int, default=2, help="how often each program is started")
    parser.add_argument("--runs", type=int, default=2, help="of each case in a round")
    flags = parser.parse_args()

    print("case\tpeer\tms", flush=True)
    for (shape, config), (bits, quantize) in itertools.product(configs().items(), WIDTHS.items()):
        if re.search(flags.models, name := f"{shape} {bits}-bit"):
            with tempfile.TemporaryDirectory() as folder:
                write_model(flags.programs, config, quantize, Path(folder))
                compare(flags, Path(folder), name)


if __name__ == "__main__":
    main()
