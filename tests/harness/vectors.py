"""The test vectors, and comparisons with them."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches NumPy the name of bf16)
import numpy as np
from safetensors.numpy import load_file

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "tests/data/vectors"
NAMES = sorted(path.name for path in FOLDER.iterdir())


def model(name):
    [config] = json.loads((FOLDER / name / "config.json").read_text())["models"]
    operator = config["operator"]
    if "parameters" in operator:
        operator["parameters"] = str(FOLDER / name / operator["parameters"])
    return {"name": name, "operator": operator}


def load(name, part):
    return load_file(FOLDER / name / f"{part}.safetensors")


def tokens(start, stop):
    """Some of the 83 input tokens of `kda`."""
    return {name: array[start:stop] for name, array in load("kda", "input").items()}


def poisoned(inputs, token):
    """A copy with NaN in one token's `v`, which the server refuses."""
    inputs = {name: array.copy() for name, array in inputs.items()}
    inputs["v"][token] = np.nan
    return inputs


def relative_error(got, expected):
    assert got.shape == expected.shape
    return np.linalg.norm(got.astype(np.float64) - expected) / np.linalg.norm(expected)


def assert_same_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(got.view(np.uint8), expected.view(np.uint8))
