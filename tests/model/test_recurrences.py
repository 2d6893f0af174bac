"""RWKV-7, Mamba-3 and Echo-DSRN match plain references."""

import json

import pytest
import torch
from recurrent_references import Echo, Mamba3, Rwkv7
from safetensors.torch import load_file, save_file
from served import LIMITS, WHOLE, assert_close, check_model, check_readouts, random_ids, serve
from servers import Server, write_config, write_random_checkpoint

import rondo

COMMON = {"vocab_size": 97, "tie_word_embeddings": False}
RWKV7 = COMMON | {"model_type": "rwkv7", "hidden_size": 128, "num_hidden_layers": 3}
RWKV7 |= {"head_dim": 64, "norm_eps": 1e-3}
MAMBA3 = COMMON | {"model_type": "mamba3", "hidden_size": 64, "num_hidden_layers": 2}
MAMBA3 |= {"head_dim": 32, "state_size": 16, "n_groups": 2, "rope_fraction": 0.5, "A_floor": 0.4}
MAMBA3 |= {"norm_eps": 0.01, "is_mimo": False, "is_outproj_norm": False}
ECHO = COMMON | {"model_type": "echo", "hidden_size": 64, "num_layers": 2, "num_heads": 2}

CONFIGS = {
    "rwkv7": RWKV7,
    "rwkv7-odd": RWKV7
    | {"hidden_size": 30, "head_dim": 10, "value_dim": [60] * 3, "v_low_rank_dim": 5}
    | {"norm_bias": False, "norm_first": False, "tie_word_embeddings": True},
    "mamba3": MAMBA3,
    "mamba3-norm": MAMBA3 | {"is_outproj_norm": True, "rope_fraction": 1.0, "use_bias": True},
    "mamba3-mimo": MAMBA3 | {"is_mimo": True},
    "mamba3-mimo-odd": MAMBA3
    | {"hidden_size": 21, "head_dim": 7, "state_size": 6, "n_groups": 3}
    | {"is_mimo": True, "mimo_rank": 3, "is_outproj_norm": True},
    "echo": ECHO,
    "echo-biased": ECHO | {"mlp_bias": True, "window_size": 20, "rope_theta": 100.0},
}


def write_checkpoint(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    write_random_checkpoint(folder, "--config", folder / "config.json")
    reference = {"rwkv7": Rwkv7, "mamba3": Mamba3, "echo": Echo}[config["model_type"]]
    if not config["tie_word_embeddings"]:
        # Or slow memories drown the token out, and the model keeps repeating itself.
        tensors = load_file(folder / "model.safetensors")
        tensors[reference.embedding + ".weight"] *= 8
        save_file(tensors, folder / "model.safetensors")
    return reference(folder)


@pytest.mark.parametrize("name", CONFIGS)
def test_matches_the_reference(name, tmp_path):
    check_model(tmp_path, write_checkpoint(tmp_path, CONFIGS[name]))


def test_echo_matches_the_reference_once_its_window_ring_has_wrapped(tmp_path):
    check_model(tmp_path, write_checkpoint(tmp_path, ECHO), tokens=600)


def test_reads_the_stacked_shifts_of_older_rwkv7_checkpoints(tmp_path):
    reference = write_checkpoint(tmp_path, RWKV7)
    tensors = load_file(tmp_path / "model.safetensors")
    for stem in [name[:-1] for name in tensors if name.endswith("attn.x_r")]:
        tensors[stem + "x"] = torch.stack([tensors.pop(stem + letter) for letter in "rwkvag"])
    save_file(tensors, tmp_path / "model.safetensors")

    ids = random_ids(20, COMMON["vocab_size"])
    with serve(tmp_path, "language_model") as client:
        check_readouts(client, ids, reference.hidden(ids), reference.logits(ids), WHOLE)


def test_a_mamba3_layer_carries_its_last_token_through_a_snapshot(tmp_path):
    reference = write_checkpoint(tmp_path, CONFIGS["mamba3-mimo"])
    x = torch.randn(30, MAMBA3["hidden_size"], generator=torch.Generator().manual_seed(3))
    with serve(tmp_path, "layer", index=1) as client, client.open("model") as session:
        first = session.append({"hidden": x[:25]})["output"]
        second = session.append({"hidden": x[25:27]})["output"]
        session.export_to(tmp_path / "snapshot")
        with client.import_snapshot("model", tmp_path / "snapshot") as twin:
            third = twin.append({"hidden": x[27:]})["output"]
    expected = reference.mixer("backbone.layers.1.mixer.", x.double())
    assert_close("output", torch.cat([first, second, third]), expected)


def test_operators_take_gates_as_logits_or_as_given(tmp_path):
    torch.manual_seed(4)
    save_file({name: torch.randn(2, 8) for name in ("k_k", "k_a")}, tmp_path / "parameters")
    shared = {"family": "rwkv7", "dtype": "fp32", "parameters": "parameters"}
    shared |= {"key_heads": 2, "value_heads": 2, "key_dim": 8, "value_dim": 8}
    models = [
        {"name": "logits", "operator": shared | {"gate": "sigmoid"}},
        {"name": "given", "operator": shared | {"gate": "log", "beta": "given"}},
    ]
    config = write_config(tmp_path, models, **LIMITS)
    logits = {name: torch.randn(20, 2, 8) for name in "rkvwa"}
    given = logits | {"w": -0.60653066 * logits["w"].sigmoid(), "a": logits["a"].sigmoid()}

    with (
        Server("--config", config) as server,
        rondo.Client(server.address) as client,
    ):
        expected = client.open("logits").append(logits)["output"]
        session = client.open("given")
        with pytest.raises(rondo.errors.BadValueError, match="'a'"):
            session.append(given | {"a": logits["a"]})
        assert_close("output", session.append(given)["output"], expected, 1e-5)
