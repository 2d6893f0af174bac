"""The memory that a checkpoint takes, and that a server no longer needs its files once loaded."""

import json
import os
import re
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from configs import LLAMA, VOCABULARY
from oracle import build, write_random
from processes import PATIENCE_SECONDS
from served import random_ids, serve, server_of
from servers import program
from smollm import download

import rondo

pytestmark = pytest.mark.usefixtures("without_gpu_kernels")

MIB = 1 << 20


def write_sparse(folder, config):
    """A checkpoint of zeros in bf16, which take no room on the disk. Returns their size."""
    with torch.device("meta"):
        tensors = build(folder, config).state_dict()
    header, size = {}, 0
    for name, tensor in tensors.items():
        offsets = [size, size := size + 2 * tensor.numel()]
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + size)
    return size


@pytest.mark.parametrize("device", ["cpu", "auto"])
def test_a_model_that_does_not_fit_is_refused_before_it_is_read(device, tmp_path):
    size = write_sparse(
        tmp_path, LLAMA | {"vocab_size": 1 << 22, "hidden_size": 1 << 18, "head_dim": 64}
    )
    command = [program("rondo-server"), "--checkpoint", tmp_path, "--device", device]
    command += ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
    server = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)

    assert server.returncode == 1
    refusal = re.search(r"weights need (\d+) MiB, but .+ has (\d+) MiB free", server.stderr)
    assert refusal, server.stderr
    assert int(refusal[1]) == pytest.approx(size / MIB, rel=0.001)
    assert 0 < int(refusal[2]) < int(refusal[1])
    assert "reading weights" not in server.stderr


def test_the_cpu_holds_the_weights_once_and_as_narrow_as_they_are_stored(tmp_path):
    folder = download()
    with (
        server_of(
            tmp_path, "language_model", "cpu", checkpoint=str(folder), dtype="fp32"
        ) as server,
        rondo.Client(server.address) as client,
        client.open("model") as session,
    ):
        session.append_tokens(list(range(64)), readout="logits")
        status, log = Path(f"/proc/{server.process.pid}/status").read_text(), server.process.log
    resident = 1024 * int(re.search(r"VmRSS:\s*(\d+)", status)[1])
    assert resident < 1.2 * (folder / "model.safetensors").stat().st_size + 200 * MIB
    assert re.search(r"loading weights: (.+) of \1\n", log)  # The progress reaches its total.


def test_changing_the_files_under_a_server_changes_nothing(tmp_path):
    write_random(tmp_path, LLAMA)
    path = tmp_path / "model.safetensors"

    def logits_of(client):
        with client.open("model") as session:
            return session.append_tokens(random_ids(20, VOCABULARY), readout="logits")["logits"]

    with serve(tmp_path, "language_model") as client:
        before = logits_of(client)
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
        assert torch.equal(logits_of(client), before)
        os.truncate(path, 0)
        assert torch.equal(logits_of(client), before)
