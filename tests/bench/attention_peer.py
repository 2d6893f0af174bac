"""Times PyTorch's attention on the cases of rondo-attention-bench, and prints the same columns.

The peers read dense keys and values. They do not normalise, rotate, append or gate, as Rondo does.
"""

import argparse
import statistics
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

# Query heads, key heads and channels.
SHAPES = {
    "qwen3.5-0.8b": (8, 2, 256),
    "qwen3.5-9b": (16, 4, 256),
    "granite-4.0-h-micro": (32, 8, 64),
    "qwen3-8b": (32, 8, 128),
}
# Sessions, context and new tokens. A causal mask here cannot start after a context.
LOADS = [
    (1, 1024, 1),
    (1, 8192, 1),
    (1, 65536, 1),
    (32, 1024, 1),
    (128, 1024, 1),
    (32, 8192, 1),
    (1, 0, 128),
    (4, 0, 2048),
    (1, 0, 65536),
]
PEERS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash-2": SDPBackend.FLASH_ATTENTION}
ROTATION_BYTES = 400 << 20
WARM_UPS = 3
REPLAYS = 12


def microseconds(enqueue: Callable[[], object]) -> float:
    """The median time of some work, replayed as a graph."""
    enqueue()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        enqueue()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times: list[float] = []
    for _ in range(WARM_UPS + REPLAYS):
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return statistics.median(times[WARM_UPS:])


def measure(model: str, sessions: int, context: int, tokens: int) -> None:
    query_heads, key_heads, dim = SHAPES[model]
    prefill = tokens > 1
    cache_bytes = 4 * key_heads * dim * sessions * (context + tokens)
    operations = 4 * query_heads * dim * sessions * tokens * (context + (tokens + 1) / 2)
    layers = (
        min(max(int(1e12 / operations), 1), 32) if prefill else ROTATION_BYTES // cache_bytes + 1
    )

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    queries = random(sessions, query_heads, tokens, dim)
    caches = random(layers, 2, sessions, key_heads, context + tokens, dim)

    def enqueue() -> None:
        for keys, values in caches:
            scaled_dot_product_attention(queries, keys, values, is_causal=prefill, enable_gqa=True)

    name = f"{model} {'prefill' if prefill else 'decode'} {sessions}x{context}+{tokens}"
    for peer, backend in PEERS.items():
        try:
            with sdpa_kernel(backend):
                time = microseconds(enqueue) / layers
        except RuntimeError as error:
            print(f"# {name}: {peer} refuses: {str(error).splitlines()[0]}", flush=True)
            continue
        rates = f"{cache_bytes / time / 1e6:.2f}\t{operations / time / 1e6:.0f}"
        print(f"{name}\t{peer}\t{time:.1f}\t{rates}", flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("case\tpeer\tus\tTB/s\tTFLOP/s")
    for model in SHAPES:
        for load in LOADS:
            measure(model, *load)


if __name__ == "__main__":
    main()
