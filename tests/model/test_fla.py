"""FLA's language models match a plain reference anywhere, and FLA itself where there is a GPU."""

import json

import pytest
import torch
from fla_reference import Reference
from safetensors.torch import load_file, save_file
from served import (
    DECODED,
    MIXED,
    WHOLE,
    assert_close,
    check_model,
    check_readouts,
    random_ids,
    randomize,
    serve,
)
from servers import write_random_checkpoint

COMMON = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "vocab_size": 97,
    "tie_word_embeddings": False,
}
MLP = {"intermediate_size": 44}
DELTA_NET = COMMON | MLP | {"model_type": "gated_deltanet", "use_short_conv": True}
DELTA_NET |= {"num_heads": 2, "num_v_heads": 4, "head_dim": 32}
GLA = COMMON | MLP | {"model_type": "gla", "use_short_conv": False, "num_heads": 4}
MAMBA2 = COMMON | {"model_type": "mamba2", "num_heads": 8, "head_dim": 32, "state_size": 16}
MAMBA2 |= {"n_groups": 2, "norm_eps": 0.01, "dt_limit": [0.001, 0.1], "chunk_size": 32}
ODD = {"hidden_size": 30, "intermediate_size": 21, "num_heads": 3, "use_short_conv": True}

# These are also run by FLA itself.
CONFIGS = {
    "delta-net-hybrid": DELTA_NET
    | {"allow_neg_eigval": True, "output_gate_activation": "sigmoid"}
    | {"attn": {"layers": [1], "num_heads": 4, "num_kv_heads": 2, "qkv_bias": True}},
    "gla-hybrid": GLA
    | {"num_hidden_layers": 3, "num_kv_heads": 2, "use_short_conv": True, "clamp_min": -0.08}
    | {
        "attn": [
            {"layers": [0], "num_heads": 2, "window_size": 20, "rope_theta": 100.0},
            {"layers": [2], "num_heads": 4, "num_kv_heads": 1, "rotary_dim": 16, "o_bias": True},
        ]
    },
    # One group, since without mamba_ssm FLA deals groups to heads in another order in a prompt than
    # in its own decoding.
    "mamba2-norm-first": MAMBA2 | {"n_groups": 1, "rmsnorm": True, "norm_before_gate": True},
}
VARIANTS = CONFIGS | {
    "delta-net": DELTA_NET,
    "delta-net-odd": DELTA_NET
    | ODD
    | {"num_heads": 1, "num_v_heads": 3, "head_dim": 5, "expand_v": 1.4, "conv_size": 2}
    | {"use_gate": False, "norm_eps": 0.01, "tie_word_embeddings": True},
    "gla": GLA | {"tie_word_embeddings": True},
    "gla-odd": GLA | ODD | {"num_kv_heads": 1, "expand_v": 0.7, "use_output_gate": False},
    "mamba2-gate-first": MAMBA2 | {"rmsnorm": True, "norm_before_gate": False},
    "mamba2-no-norm": MAMBA2 | {"rmsnorm": False, "norm_before_gate": False},
}


def write_checkpoint(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    write_random_checkpoint(folder, "--config", folder / "config.json")
    return Reference(folder)


@pytest.mark.parametrize("name", VARIANTS)
def test_matches_the_reference(name, tmp_path):
    check_model(tmp_path, write_checkpoint(tmp_path, VARIANTS[name]))


def test_reads_the_fused_mlp_of_older_checkpoints(tmp_path):
    reference = write_checkpoint(tmp_path, VARIANTS["gla"])
    tensors = load_file(tmp_path / "model.safetensors")
    for up in [name for name in tensors if "up_proj" in name]:
        gate = up.replace("up_proj", "gate_proj")
        tensors[gate] = torch.cat([tensors[gate], tensors.pop(up)])
    save_file(tensors, tmp_path / "model.safetensors")

    ids = random_ids(20, reference.config["vocab_size"])
    with serve(tmp_path, "language_model") as client:
        check_readouts(client, ids, reference.hidden(ids), reference.logits(ids), WHOLE)


def plain_attention(q, k, v, causal, window_size):
    """In place of flash_attn_func, which is hard to install and has no fp32. FLA's own layer still
    does the projections and the rotation, and says what the window is."""
    assert causal
    distance = torch.arange(q.shape[1], device=q.device)
    distance = distance[:, None] - distance
    seen = (distance >= 0) & ((distance <= window_size[0]) | (window_size[0] < 0))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    output = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
    return output.transpose(1, 2)


@pytest.fixture(scope="module", params=CONFIGS)
def from_fla(request, tmp_path_factory, no_gpu):
    """A checkpoint of FLA's own class, some ids, and FLA's hidden states and logits for them."""
    if not torch.cuda.is_available():
        no_gpu("FLA's kernels need a GPU")
    try:
        from fla import models
        from fla.layers import attn
    except ImportError as error:
        no_gpu(f"FLA cannot be imported: {error}")
    attn.flash_attn_func = plain_attention
    settings = dict(CONFIGS[request.param])
    name = {"gated_deltanet": "GatedDeltaNet", "gla": "GLA", "mamba2": "Mamba2"}[
        settings.pop("model_type")
    ]
    config = getattr(models, name + "Config")(**settings)
    model = randomize(getattr(models, name + "ForCausalLM")(config))
    folder = tmp_path_factory.mktemp(request.param)
    config.save_pretrained(folder)
    save_file(model.state_dict(), folder / "model.safetensors")

    # Up to 64 tokens take FLA's recurrent kernels, which compute in full fp32.
    ids = random_ids(64, config.vocab_size)
    model.cuda()
    with torch.no_grad():
        hidden = model.base_model(ids[None].cuda(), use_cache=False).last_hidden_state[0]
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
