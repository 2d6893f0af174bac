"""The rwkv7, mamba3 and mamba1 operators match their authors' kernels, where there is a GPU."""

import json
from importlib.util import find_spec

import authors
import pytest
import served
import torch
from safetensors.torch import save_file
from servers import Server

import rondo

HEADS, TOKENS = 8, 150  # The last chunk is ragged.
RANK = 4
CHANNELS = 128  # Of mamba1. Fewer would not reach its tuned kernel.
MAMBA3 = {"family": "mamba3", "key_heads": 1, "key_dim": 128, "gate": "softplus", "angles": 32}
OPERATORS = {
    "rwkv7": {"family": "rwkv7", "key_heads": HEADS, "key_dim": 64, "gate": "sigmoid"},
    "mamba3": MAMBA3,
    "mamba3_mimo": MAMBA3 | {"mimo_rank": RANK},
    "mamba1": {"family": "mamba1", "key_heads": 1, "value_heads": 1, "key_dim": 16}
    | {"value_dim": CHANNELS},
}
PARAMETERS = {
    "rwkv7": {"k_k": (HEADS, 64), "k_a": (HEADS, 64)},
    "mamba3": {"dt_bias": (HEADS,), "D": (HEADS,)}
    | {"B_bias": (HEADS, 1, 128), "C_bias": (HEADS, 1, 128)},
    "mamba3_mimo": {"dt_bias": (HEADS,), "D": (HEADS,), "mimo_x": (HEADS, RANK, 64)}
    | {"B_bias": (HEADS, RANK, 128), "C_bias": (HEADS, RANK, 128)},
    "mamba1": {"A_log": (1, CHANNELS, 16), "dt_bias": (1, CHANNELS), "D": (1, CHANNELS)},
}
STATES = {
    "rwkv7": [(1, HEADS, 64, 64)],
    "mamba3": [(1, HEADS, 32), (1, HEADS, 64, 128), (1, HEADS, 128), (1, HEADS, 64)],
    "mamba3_mimo": [(1, HEADS, 32), (1, HEADS, 64, 128)],
    "mamba1": [(1, CHANNELS, 16)],
}
BF16_STATES = {"mamba3_mimo": [(1, RANK, HEADS, 128), (1, HEADS, 64)]}  # They follow the others.
# How many tokens each call of the authors' kernels gets.
PIECES = {"rwkv7": (1, 100), "mamba3": (1, 100), "mamba3_mimo": (1, TOKENS), "mamba1": (1,)}
PACKAGES = {"rwkv7": ["fla"], "mamba3_mimo": ["mamba_ssm", "tilelang", "cutlass", "quack"]}
PACKAGES |= {"mamba3": ["mamba_ssm"], "mamba1": ["mamba_ssm"]}
DECAY_INPUTS = {"rwkv7": "w", "mamba3": "A", "mamba3_mimo": "A", "mamba1": "dt"}
DECAY_SHIFTS = {"strong decay": 6, "slow decay": -6}
# The authors round gates, keys and products to bf16, except in mamba1.
TOLERANCES = {"rwkv7": 8e-3, "mamba3": 1.2e-2, "mamba3_mimo": 1.2e-2, "mamba1": 5e-4}


def make_inputs(model, family, kind):
    inputs = {tensor.name: torch.randn(TOKENS, *tensor.shape) for tensor in model.inputs}
    inputs[DECAY_INPUTS[family]] += DECAY_SHIFTS.get(kind, 0)
    if kind == "repeated keys":
        keys = inputs["k" if family == "rwkv7" else "B"]
        keys[1:] = keys[0]
    return {name: tensor.bfloat16() for name, tensor in inputs.items()}


def run_authors(family, inputs, parameters, piece):
    parameters = {name: tensor.cuda() for name, tensor in parameters.items()}
    state = tuple(torch.zeros(shape).cuda() for shape in STATES[family])
    state += tuple(torch.zeros(shape).cuda().bfloat16() for shape in BF16_STATES.get(family, ()))
    outputs = []
    for first in range(0, TOKENS, piece):
        tokens = {name: x[None, first : first + piece].cuda() for name, x in inputs.items()}
        output, state = getattr(authors, family)(tokens, parameters, state)()
        outputs.append(output[0].cpu())
    return torch.cat(outputs).double()


@pytest.mark.parametrize("kind", ["ordinary", *DECAY_SHIFTS, "repeated keys"])
@pytest.mark.parametrize("family", OPERATORS)
def test_matches_its_authors_kernels(family, kind, tmp_path, no_gpu):
    if not torch.cuda.is_available() or not all(map(find_spec, PACKAGES[family])):
        no_gpu(f"this needs a GPU and {' and '.join(PACKAGES[family])}")
    torch.manual_seed(5)
    parameters = {name: torch.randn(shape) / 2 for name, shape in PARAMETERS[family].items()}
    save_file(parameters, tmp_path / "parameters")
    operator = {"dtype": "bf16", "parameters": "parameters"}
    operator |= {"value_heads": HEADS, "value_dim": 64} | OPERATORS[family]
    config = {"models": [{"name": family, "operator": operator}]}
    config["limits"] = served.LIMITS
    (tmp_path / "server.json").write_text(json.dumps(config))

    with (
        Server("--config", tmp_path / "server.json", device=served.DEVICE) as server,
        rondo.Client(server.address) as client,
        client.open(family) as session,
    ):
        inputs = make_inputs(session.model, family, kind)
        actual = session.append(inputs, split=served.MIXED)["output"].double()

    for piece in PIECES[family]:
        expected = run_authors(family, inputs, parameters, piece)
        assert actual.shape == expected.shape
        error = (actual - expected).norm() / expected.norm()
        print(f"{family}, {kind}, {piece} at a time: relative error {error:.1e}")
        assert error < TOLERANCES[family]
