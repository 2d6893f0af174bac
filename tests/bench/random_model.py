"""Writes checkpoints with random weights, for the benchmarks that start a server."""

import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

# As the bits of a bf16.
MINUS_ONE = 0xBF80
EXPONENT_UNIT = 0x80


def read_shape(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "config.json").read_text()))


def write_checkpoint(
    programs: Path, shape: dict[str, Any], folder: Path, quantize: str | None = None
) -> None:
    config = folder / "shape.json"
    config.write_text(json.dumps(shape))
    flags = [f"--config={config}", "--dtype=bf16"]
    flags += [f"--quantize={quantize}"] if quantize else []
    subprocess.run([programs / "rondo-random-checkpoint", folder, *flags], check=True)
    if "num_experts" in shape:
        route_evenly(folder)


def read_headers(folder: Path) -> Iterator[tuple[Path, dict[str, Any], int]]:
    """Each safetensors file, its header, and where its data starts."""
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
        yield path, header, data_start


def map_tensors(folder: Path, pattern: str) -> Iterator[np.ndarray]:
    """The bits of each bf16 tensor whose name matches. Writing to them changes the file."""
    for path, header, data_start in read_headers(folder):
        for name in filter(re.compile(pattern).fullmatch, header):
            begin, end = header[name]["data_offsets"]
            yield np.memmap(path, np.uint16, "r+", data_start + begin, (end - begin) // 2)


def route_evenly(folder: Path) -> None:
    """Random layers make tokens alike, so a batch would read too few experts.

    Beside an embedding that is 2^16 times as large, the layers change little, and each token
    chooses independently.
    """
    for bits in map_tensors(folder, r"model\.embed_tokens\.weight"):
        bits += 16 * EXPONENT_UNIT
    for bits in map_tensors(folder, r".*correction_bias"):
        bits[:] = 0


def flatten_logits(folder: Path) -> None:
    """Makes all logits 0, in a Qwen3.5 and in its MTP head, by zeroing their last norms' outputs.

    A greedy draw is then always token 0, so every guess of the head is right. A sampled one is
    uniform, so hardly any is. Either way a step reads all the weights.
    """
    for bits in map_tensors(folder, r"(model|mtp)\.norm\.weight"):
        bits[:] = MINUS_ONE  # The norm multiplies by 1 + weight.
