"""rondo.torch stands in for a layer of a PyTorch model."""

import copy
import gc
import re
from pathlib import Path

import pytest
import torch
from configs import LAYERS, VOCABULARY
from oracle import write_random
from served import assert_close, random_ids, serve, server_of

import rondo.torch
from rondo import errors

pytestmark = pytest.mark.usefixtures("without_gpu_kernels")

CONFIG, PATH = LAYERS["qwen3.5-text"]


def test_the_example_in_the_docs_changes_no_token(tmp_path):
    original = write_random(tmp_path, CONFIG)
    ids = random_ids(40, VOCABULARY).reshape(2, 20)
    padded = {"input_ids": ids, "attention_mask": torch.arange(20) >= torch.tensor([[0], [7]])}
    page = (Path(__file__).parents[2] / "docs/pytorch.md").read_text()
    [example] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)

    with serve(tmp_path, "layer", index=1) as client:
        example = example.replace('rondo.Client("127.0.0.1:50051")', "CLIENT")
        names = {"FOLDER": tmp_path, "CLIENT": client}
        exec(example.replace('"mixer"', '"model"'), names)
        model = names["model"]
        for options in {}, {"num_beams": 3}, {"use_cache": False}:
            settings = {**padded, **options, "min_new_tokens": 8, "max_new_tokens": 8}
            assert torch.equal(model.generate(**settings), original.generate(**settings))

        with torch.no_grad():
            result = model(ids)
            assert len(client.sessions()) >= len(ids)
            with pytest.raises(RuntimeError, match="cannot be copied"):
                model(ids, cache=copy.deepcopy(result.past_key_values))
        del result
        gc.collect()
        assert client.sessions() == []


@pytest.mark.parametrize("flags", [(), ("--shared-memory",)])
def test_a_layer_keeps_a_state_for_each_row(tmp_path, flags):
    mixer = write_random(tmp_path, CONFIG).get_submodule(PATH)
    hidden = torch.randn(3, 30, CONFIG["hidden_size"])
    order = [2, 0, 2]
    expected = mixer(torch.cat([hidden[order, :20], hidden[:, 20:]], 1))

    with serve(tmp_path, "layer", flags=flags, index=1) as client:
        layer = rondo.torch.Layer(client)
        with pytest.raises(errors.BadTensorError):
            layer(hidden.double())
        first = layer(hidden[:, :20])
        layer.select(order)
        output = torch.cat([first[order], layer(hidden=hidden[:, 20:])], 1)
        assert_close("output", output.flatten(0, 1), expected.flatten(0, 1))
        assert len(client.sessions()) == len(order)
        assert any(layer._batches.values()) == bool(flags)

        hidden[1, 0] = torch.nan
        with pytest.raises(errors.BadValueError):
            layer(hidden)
        with pytest.raises(RuntimeError, match="out of step"):
            layer(hidden[:, 1:])
        layer.reset()
        assert_close("after a reset", layer(hidden[:1])[0], mixer(hidden[:1])[0])


def test_a_layer_goes_on_after_a_restart_has_forgotten_its_shared_memory(tmp_path):
    mixer = write_random(tmp_path, CONFIG).get_submodule(PATH)
    hidden = torch.randn(2, 30, CONFIG["hidden_size"])
    flags = ["--shared-memory", "--state-dir", tmp_path / "state"]
    with (
        server_of(tmp_path, "layer", flags=flags, index=1) as server,
        rondo.Client(server.address) as client,
    ):
        layer = rondo.torch.Layer(client)
        outputs = [layer(hidden[:, :10])]
        server.restart(clean=True)
        outputs += [layer(hidden[:, 10:20]), layer(hidden[:, 20:])]
        assert_close("output", torch.cat(outputs, 1).flatten(0, 1), mixer(hidden).flatten(0, 1))
        assert any(layer._batches.values())


def test_layers_past_the_servers_limit_on_regions_use_the_wire(tmp_path):
    write_random(tmp_path, CONFIG)
    hidden = torch.randn(1, 3, CONFIG["hidden_size"])
    with serve(tmp_path, "layer", flags=["--shared-memory"], index=1) as client:
        layers = [rondo.torch.Layer(client) for _ in range(65)]
        outputs = [layer(hidden) for layer in layers]
        assert torch.equal(outputs[-1], outputs[0])
        assert [any(layer._batches.values()) for layer in layers[-2:]] == [True, False]
