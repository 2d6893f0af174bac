"""FLA's language models match a plain reference anywhere, and FLA itself where there is a GPU."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from fla_reference import Reference
from harness import (
    DECODED,
    MIXED,
    WHOLE,
    assert_close,
    check_greedy,
    check_readouts,
    random_ids,
    randomize,
    serve,
)
from safetensors.torch import load_file, save_file

ODD_SIZES = "--hidden-size 30 --key-heads 1 --value-heads 3 --key-dim 5 --value-dim 7 --mlp-size 21"

# The flags of rondo-random-checkpoint, and settings to add.
VARIANTS = {
    "delta-net": ("--model-type gated_deltanet", {}),
    "delta-net-odd": (
        f"--model-type gated_deltanet --tied --taps 2 {ODD_SIZES}",
        {"allow_neg_eigval": True, "use_gate": False, "norm_eps": 0.01},
    ),
    "gla": ("--model-type gla --tied --taps 0 --key-heads 4", {}),
    "gla-shared-heads": ("--model-type gla", {"clamp_min": -0.08, "norm_eps": 0.01}),
    "gla-odd": (f"--model-type gla {ODD_SIZES}", {"use_output_gate": False}),
}

# FLA's configs, and settings that differ from their defaults.
FLA_MODELS = {
    "GatedDeltaNet": {"num_heads": 2, "num_v_heads": 4, "head_dim": 32, "allow_neg_eigval": True},
    "GLA": {"num_heads": 4, "num_kv_heads": 2, "use_short_conv": True, "clamp_min": -0.08},
}


def write_checkpoint(folder, flags, settings):
    command = Path(os.environ["RONDO_SERVER"]).with_name("rondo-random-checkpoint")
    subprocess.run([command, folder, *flags.split()], check=True)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return Reference(folder)


@pytest.mark.parametrize("name", VARIANTS)
def test_matches_the_reference(name, tmp_path):
    reference = write_checkpoint(tmp_path, *VARIANTS[name])
    ids = random_ids(100, reference.config["vocab_size"])
    hidden, logits = reference.hidden(ids), reference.logits(ids)
    with serve(tmp_path, "language_model") as client:
        for split in WHOLE, DECODED, MIXED:
            check_readouts(client, ids, hidden, logits, split)
        check_greedy(client, ids[:20], reference.logits)


def test_reads_the_fused_mlp_of_older_checkpoints(tmp_path):
    reference = write_checkpoint(tmp_path, *VARIANTS["gla"])
    tensors = load_file(tmp_path / "model.safetensors")
    for up in [name for name in tensors if "up_proj" in name]:
        gate = up.replace("up_proj", "gate_proj")
        tensors[gate] = torch.cat([tensors[gate], tensors.pop(up)])
    save_file(tensors, tmp_path / "model.safetensors")

    ids = random_ids(20, reference.config["vocab_size"])
    with serve(tmp_path, "language_model") as client:
        check_readouts(client, ids, reference.hidden(ids), reference.logits(ids), WHOLE)


@pytest.fixture(scope="module", params=FLA_MODELS)
def from_fla(request, tmp_path_factory, no_gpu):
    """A checkpoint of FLA's own class, some ids, and FLA's hidden states and logits for them."""
    if not torch.cuda.is_available():
        no_gpu("FLA's kernels need a GPU")
    try:
        from fla import models
    except ImportError as error:
        no_gpu(f"FLA cannot be imported: {error}")
    config = getattr(models, request.param + "Config")(
        hidden_size=128, num_hidden_layers=2, vocab_size=97, **FLA_MODELS[request.param]
    )
    model = randomize(getattr(models, request.param + "ForCausalLM")(config))
    folder = tmp_path_factory.mktemp(request.param)
    config.save_pretrained(folder)
    save_file(model.state_dict(), folder / "model.safetensors")

    # Up to 64 tokens take FLA's recurrent kernels, which compute in full fp32.
    ids = random_ids(64, config.vocab_size)
    model.cuda()
    with torch.no_grad():
        hidden = model.model(ids[None].cuda(), use_cache=False).last_hidden_state[0]
        return folder, ids, hidden.cpu(), model.lm_head(hidden).cpu()


def test_the_reference_matches_fla(from_fla):
    folder, ids, hidden, logits = from_fla
    assert_close("hidden", Reference(folder).hidden(ids), hidden)
    assert_close("logits", Reference(folder).logits(ids), logits)


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_the_server_matches_fla(from_fla, device):
    folder, ids, hidden, logits = from_fla
    with serve(folder, "language_model", device) as client:
        for split in DECODED, WHOLE, MIXED:
            check_readouts(client, ids, hidden, logits, split)
