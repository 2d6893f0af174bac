"""Writes checkpoints with random weights, for the benchmarks that start a server."""

import json
import subprocess
from pathlib import Path
from typing import Any

BF16_MINUS_ONE = b"\x80\xbf"


def read_shape(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "config.json").read_text()))


def write_checkpoint(
    programs: Path, shape: dict[str, Any], folder: Path, quantize: str | None = None
) -> None:
    config = folder / "shape.json"
    config.write_text(json.dumps(shape))
    flags = [
        f"--config={config}",
        "--dtype=bf16",
        *([f"--quantize={quantize}"] if quantize else []),
    ]
    subprocess.run([programs / "rondo-random-checkpoint", folder, *flags], check=True)


def flatten_logits(folder: Path) -> None:
    """Makes all logits 0, in a Qwen3.5 and in its MTP head, by zeroing their last norms' outputs.

    A greedy draw is then always token 0, so every guess of the head is right. A sampled one is
    uniform, so hardly any is. Either way a step reads all the weights.
    """
    for path in folder.glob("*.safetensors"):
        with path.open("r+b") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
            for name in header.keys() & {"model.norm.weight", "mtp.norm.weight"}:
                begin, end = header[name]["data_offsets"]
                file.seek(data_start + begin)
                file.write(BF16_MINUS_ONE * ((end - begin) // 2))  # It multiplies by 1 + weight.
