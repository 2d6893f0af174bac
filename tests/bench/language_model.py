"""Times a language model of mamba2-2.7b's shape in mamba_ssm, and then in Rondo through gRPC.

Needs PyTorch, Triton, transformers and `mamba_ssm`. docs/speed.md has the method.
"""

import argparse
import json
import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
import types
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

LAYERS, HIDDEN, VOCABULARY = 64, 2560, 50288
DECODE_SESSIONS = (1, 32, 128)
PREFILL_SESSIONS, PREFILL_TOKENS = 4, 2048
POOL_BYTES = 40 << 30


def seconds_of(call: Callable[[], object], repeats: int) -> float:
    call()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


@torch.inference_mode()  # type: ignore[untyped-decorator]
def time_peer() -> None:
    # Mamba-1's extension, which the package imports and Mamba-2 never calls.
    sys.modules["selective_scan_cuda"] = types.ModuleType("selective_scan_cuda")
    from mamba_ssm.models.config_mamba import MambaConfig
    from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel
    from mamba_ssm.utils.generation import InferenceParams, update_graph_cache

    config = MambaConfig(
        d_model=HIDDEN, n_layer=LAYERS, vocab_size=VOCABULARY, ssm_cfg={"layer": "Mamba2"}
    )
    model = MambaLMHeadModel(config, device="cuda", dtype=torch.bfloat16).eval()

    def time_step(sessions: int) -> float:
        graph = update_graph_cache(model, None, sessions, 16, 1024)
        ids = torch.randint(VOCABULARY, (sessions, 1), device="cuda")
        return seconds_of(lambda: ids.copy_(graph.run(ids, ids, 16).argmax(-1)), 100)

    for sessions in DECODE_SESSIONS:
        print(f"decode: {sessions} sessions, {1e3 * time_step(sessions):.3f} ms a step")
    prompts = torch.randint(VOCABULARY, (PREFILL_SESSIONS, PREFILL_TOKENS), device="cuda")
    cache = InferenceParams(max_seqlen=PREFILL_TOKENS, max_batch_size=PREFILL_SESSIONS)
    took = seconds_of(lambda: model(prompts, inference_params=cache, num_last_tokens=1), 10)
    print(f"prefill: {prompts.numel() / took:.0f} tokens/s", flush=True)


@contextmanager
def serve(programs: Path, folder: Path, same_bits: bool) -> Iterator[tuple[str, str]]:
    """Yields the addresses of gRPC and of the metrics."""
    model = {"name": "m", "language_model": {"checkpoint": ".", "same_bits": same_bits}}
    config = folder / "rondo.json"
    config.write_text(json.dumps({"models": [model], "limits": {"state_pool_bytes": POOL_BYTES}}))
    flags = ["--device", "cuda:0", "--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
    command = [str(programs / "rondo-server"), "--config", str(config), *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr is not None
        try:
            for line in server.stderr:
                if found := re.search(r"serving gRPC on (\S+), metrics on ([\d.:]+)", line):
                    yield found[1], found[2]
                    return
            sys.exit(f"the server did not start: {line}")
        finally:
            server.terminate()


def time_rondo(programs: Path, folder: Path, same_bits: bool) -> None:
    with serve(programs, folder, same_bits) as (address, metrics):

        def bench(sessions: int, prefills: int = 0, tokens: int = 1, seconds: float = 3) -> None:
            flags = f"""--server {address} --sessions {sessions} --prefill-sessions {prefills}
                --prefill-tokens {tokens} --duration {seconds}"""
            subprocess.run([programs / "rondo", "bench", *flags.split()], check=True)

        for sessions in DECODE_SESSIONS:
            bench(sessions)
        bench(0, PREFILL_SESSIONS, PREFILL_TOKENS)
        bench(32, 1, 65536, seconds=0.001)

        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        scrape = direct.open(f"http://{metrics}/metrics").read().decode()
        [used] = re.findall(r"^rondo_device_memory_used_bytes (\S+)", scrape, re.MULTILINE)
        weights = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        beyond = (float(used) - weights - POOL_BYTES) / (1 << 30)
        print(f"GPU memory beyond the weights and the pool: {beyond:.2f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, default=Path("build/bin"))
    programs = parser.parse_args().programs

    print("# mamba_ssm", flush=True)
    peer = multiprocessing.get_context("spawn").Process(target=time_peer)
    peer.start()
    peer.join()
    if peer.exitcode != 0:
        sys.exit("mamba_ssm failed")

    with tempfile.TemporaryDirectory() as folder:
        shape = f"""--dtype bf16 --layers {LAYERS} --hidden-size {HIDDEN} --tied
            --vocabulary-size {VOCABULARY} --key-heads 1 --value-heads 80
            --key-dim 128 --value-dim 64"""
        subprocess.run([programs / "rondo-random-checkpoint", folder, *shape.split()], check=True)
        for same_bits in (False, True):
            print(f"# Rondo, same_bits {same_bits}", flush=True)
            time_rondo(programs, Path(folder), same_bits)


if __name__ == "__main__":
    main()
