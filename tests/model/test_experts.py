"""Mixtures of experts in FP8, and with the prefix cache, speculation and snapshots."""

import json
import re

import pytest
import torch
import transformers
from configs import MIXTURES, VOCABULARY
from oracle import write_random
from safetensors.torch import load_file, save_file
from served import MIXED, assert_close, random_ids, serve, server_of

import rondo

pytestmark = pytest.mark.usefixtures("without_gpu_kernels")

IDS = random_ids(150, VOCABULARY)


@pytest.mark.parametrize(
    ("name", "quantised"),
    [
        ("qwen3-next", r"\.experts\.\d|\.shared_expert\."),
        ("qwen3-next", r"\.experts\.\d"),
        ("kimi-linear", r"\.experts\.\d|\.shared_experts\.|\.kv_b_proj\."),
    ],
    ids=["shared-in-fp8", "shared-in-floats", "latent-attention"],
)
def test_fp8_experts_match_their_dequantised_weights(name, quantised, tmp_path):
    write_random(tmp_path, MIXTURES[name])
    path = tmp_path / "model.safetensors"
    wide, narrow = load_file(path), {}
    for tensor in filter(re.compile(quantised).search, list(wide)):
        blocks = wide[tensor].split(128)
        scales = torch.stack([block.abs().amax()[None] / 448 for block in blocks])
        by_row = scales.repeat_interleave(128, 0)[: len(wide[tensor])]
        codes = (wide[tensor] / by_row).to(torch.float8_e4m3fn)
        narrow[tensor] = codes
        narrow[f"{tensor}_scale_inv"] = scales.repeat(1, -(-codes.shape[1] // 128))
        wide[tensor] = codes.float() * by_row
    assert narrow
    save_file(wide, path, {"format": "pt"})
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    with torch.no_grad():
        expected = reference.base_model(IDS[None], use_cache=False).last_hidden_state[0]

    save_file(wide | narrow, path)
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    (tmp_path / "config.json").write_text(json.dumps(MIXTURES[name] | fp8))
    with serve(tmp_path, "language_model", dtype="fp32") as client, client.open("model") as session:
        hidden = session.append_tokens(IDS, readout="hidden", split=MIXED)["hidden"]
    assert_close("hidden", hidden, expected)


@pytest.mark.parametrize(
    "name",
    [
        "qwen3.5-moe-text",
        "qwen3-next",
        "granite-experts",
        "nemotron-h-latent",
        "lfm2-moe",
        "kimi-linear",
    ],
)
def test_the_cache_speculation_and_a_snapshot_change_no_token(name, tmp_path):
    write_random(tmp_path, MIXTURES[name])
    # With so few tokens phrases recur, and the server has guesses to try.
    prompt = IDS % 5
    controls = {"temperature": 0, "ignore_eos": True, "logit_bias": dict.fromkeys(range(5), 50)}

    def reply(session, ids):
        return list(session.generate(ids, max_tokens=30, **controls))

    plain = {"dtype": "bf16", "prefix_cache": False, "speculation": False}
    with serve(tmp_path, "language_model", **plain) as client, client.open("model") as session:
        first = reply(session, prompt)
        snapshot = session.export()
        second = reply(session, prompt[:20])

    with (
        server_of(tmp_path, "language_model", dtype="bf16") as server,
        rondo.Client(server.address) as client,
    ):
        for _ in "miss", "hit":
            with client.open("model") as session:
                assert reply(session, prompt) == first
        with client.import_snapshot("model", snapshot) as session:
            assert reply(session, prompt[:20]) == second
        assert server.process.metric("rondo_prefix_cache_hit_tokens_total") > 0
        assert server.process.metric("rondo_speculative_tokens_total") > 0
