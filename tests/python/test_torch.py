import re

import pytest
import torch
import vectors
from servers import serve, write_config

from rondo import SharedStep, Step, errors
from safetensors import safe_open


def load(name, part):
    with safe_open(vectors.FOLDER / name / f"{part}.safetensors", "pt") as file:
        return {key: file.get_tensor(key).requires_grad_() for key in file.keys()}  # noqa: SIM118


def test_the_guides_example_runs(capsys):
    page = (vectors.ROOT / "docs/guide.md").read_text()
    [example] = [each for each in re.findall(r"```python\n(.*?)```", page, re.S) if "torch" in each]
    with serve() as address:
        exec(example.replace("127.0.0.1:50051", address), {})
    assert capsys.readouterr().out == "torch.Size([2, 100, 4, 64])\ntorch.Size([2, 1, 4, 64])\n"


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("kda", torch.bfloat16), ("simple-gla", torch.float16), ("diagonal", torch.float32)],
)
def test_tensors_give_the_same_bits_as_arrays(client, name, dtype):
    with client.import_state(name, vectors.load(name, "initial")["state"]) as session:
        expected = session.append(vectors.load(name, "input"))["output"]
    with client.import_state(name, load(name, "initial")["state"]) as session:
        output = session.append(load(name, "input"))["output"]
    assert output.dtype == dtype
    assert torch.equal(output.float(), torch.from_numpy(expected.astype("f4")))


def test_results_and_partial_outputs_are_tensors(client, decoded):
    inputs = {name: tensor.detach()[:3].clone() for name, tensor in load("kda", "input").items()}
    inputs["v"][2] = torch.nan
    expected = torch.from_numpy(decoded.astype("f4")).bfloat16()
    with client.open("kda") as session:
        [result] = client.append_all([Step(session, {k: v[:1] for k, v in inputs.items()})])
        with pytest.raises(errors.BadValueError) as failure:
            session.append({k: v[1:] for k, v in inputs.items()}, split=[1])
    assert torch.equal(result.outputs["output"], expected[:1])
    assert torch.equal(failure.value.progress.outputs["output"], expected[1:2])


@pytest.mark.parametrize("way", ["append", "step", "shared", "state", "earlier"])
def test_backward_raises_rather_than_skip_the_server(connect, tmp_path, way):
    inputs = {name: tensor.detach()[:2] for name, tensor in load("kda", "input").items()}
    weight = torch.ones((), requires_grad=True)
    scaled = inputs | {"v": inputs["v"] * weight}
    config = write_config(tmp_path, [vectors.model("kda")])
    with serve("--config", config, "--shared-memory") as address:
        client = connect(address)
        session = client.open("kda")
        assert not session.append(inputs)["output"].requires_grad
        if way == "append":
            output = session.append(scaled)["output"]
        elif way == "step":
            output = client.append_all([Step(session, scaled)])[0].outputs["output"]
        elif way == "shared":
            batch = client.share("kda", 2, device="cpu")
            for name, tensor in batch.inputs.items():
                tensor.copy_(scaled[name])
            client.append_shared(batch, [SharedStep(session, 2)])
            output = batch.output
        elif way == "state":
            state = load("kda", "initial")["state"]
            output = client.import_state("kda", state).append(inputs)["output"]
        else:
            session.append(scaled)
            output = session.fork().append(inputs)["output"]
        with torch.no_grad():
            assert not session.append(scaled)["output"].requires_grad
    with pytest.raises(RuntimeError, match="Rondo computes no gradients"):
        (output.sum() + weight).backward()


def test_token_ids_may_be_a_tensor(connect, lm_address):
    client = connect(lm_address)
    with client.open() as plain, client.open() as session:
        expected = plain.append_tokens([1, 2, 3], readout="logits")["logits"]
        logits = session.append_tokens(torch.tensor([1, 2, 3]), readout="logits")["logits"]
        assert torch.equal(logits, torch.from_numpy(expected))
        drawn = list(session.generate(torch.tensor([4]), max_tokens=3))
        assert drawn == list(plain.generate([4], max_tokens=3))


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_tensors_reach_the_kernel_through_shared_memory(connect, tmp_path, device, no_gpu):
    if device != "cpu" and not torch.cuda.is_available():
        no_gpu("needs a GPU, and a PyTorch that can use it")
    config = write_config(tmp_path, [vectors.model("kda")])
    inputs = {name: tensor.detach() for name, tensor in load("kda", "input").items()}
    with serve("--config", config, "--shared-memory", device=device) as address:
        client = connect(address)
        a, b, bad, wired = (client.open("kda") for _ in range(4))
        expected = wired.append({k: v[:2] for k, v in inputs.items()}, split=[1])["output"]
        with client.share("kda", 3, device=device) as batch, client.share("kda", 3, device=device):
            for t in range(2):
                for name, tensor in batch.inputs.items():
                    tensor.copy_(inputs[name][t])
                batch.inputs["v"][1] = torch.nan
                results = client.append_shared(batch, map(SharedStep, [a, bad, b]))
                assert isinstance(results[1].error, errors.BadValueError)
                assert batch.output.device == torch.device(device)
                assert torch.equal(batch.output[::2].cpu(), expected[[t, t]])
        assert [session.info().position for session in (a, bad, b)] == [2, 0, 2]
