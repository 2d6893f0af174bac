"""Checkpoints that transformers saves give the results that it gives, in fp32."""

import pytest
import torch
from configs import LANGUAGE_MODELS, LAYERS, VOCABULARY
from oracle import build, check_language_model, save, write_random
from served import (
    DECODED,
    MIXED,
    WHOLE,
    assert_close,
    errors_by_token,
    random_ids,
    randomize,
    serve,
)

pytestmark = pytest.mark.usefixtures("without_gpu_kernels")

TOKENS = 150  # Three pages.
# Also saved in the in-memory layout of transformers, which stacks the experts in two tensors. The
# published layout mostly has a module for each expert.
IN_MEMORY = [
    "olmo-hybrid",
    "qwen3.5-moe-text",
    "granite-experts",
    "nemotron-h-latent",
    "kimi-linear",
]


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, tmp_path):
    config, path = LAYERS[name]
    model = write_random(
        tmp_path, config, max_shard_size="100KB", save_original_format="in-memory" not in name
    )
    hidden = torch.randn(TOKENS, model.config.get_text_config().hidden_size)
    expected = model.get_submodule(path)(hidden[None])[0]

    with serve(tmp_path, "layer", index=1) as client:
        for split in WHOLE, DECODED, MIXED:
            with client.open("model") as session:
                output = session.append({"hidden": hidden}, split=split)["output"]
            assert_close(f"split {split}", output, expected)


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_language_model(name, tmp_path):
    model = write_random(tmp_path, LANGUAGE_MODELS[name])
    check_language_model(tmp_path, model, random_ids(TOKENS, VOCABULARY))


@pytest.mark.parametrize("name", ["qwen3-window", "qwen3-window-old"])
def test_a_session_far_longer_than_its_window_grows_only_by_the_full_layer(name, tmp_path):
    model = write_random(tmp_path, LANGUAGE_MODELS[name])
    ids = random_ids(500, VOCABULARY)
    expected = model.base_model(ids[None], use_cache=False).last_hidden_state[0]
    assert sorted(model.config.layer_types) == ["full_attention", "sliding_attention"]
    token_bytes = 2 * model.config.num_key_value_heads * model.config.head_dim * 4

    with serve(tmp_path, "language_model") as client:
        for split in WHOLE, DECODED, (5, 70, 8, 200):
            with client.open("model") as session:
                assert session.model.state_bytes_per_token == token_bytes
                hidden = session.append_tokens(ids, readout="hidden", split=split)["hidden"]
            assert_close(f"split {split}", hidden, expected)


@pytest.mark.parametrize("name", IN_MEMORY)
def test_a_config_and_tensors_as_transformers_has_them_in_memory(name, tmp_path):
    model = randomize(build(tmp_path, LANGUAGE_MODELS[name]))
    model.save_pretrained(tmp_path, save_original_format=False)
    check_language_model(tmp_path, model, random_ids(TOKENS, VOCABULARY))


@pytest.mark.parametrize("name", ["mamba2", "qwen3.5-multimodal"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_checkpoint_runs_in_its_own_dtype_or_in_fp32(name, dtype, tmp_path):
    model = randomize(build(tmp_path, LANGUAGE_MODELS[name]))
    # Only the parameters: RoPE's frequencies stay fp32, as they do when transformers loads a model.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    save(model, tmp_path)
    ids = random_ids(TOKENS, VOCABULARY)
    rounded = model.base_model(ids[None], use_cache=False).last_hidden_state[0]
    expected = model.float().base_model(ids[None], use_cache=False).last_hidden_state[0]
    # The worst token's error is noisy, so the bound is twice that of transformers in this dtype.
    tolerance = 2 * errors_by_token(rounded, expected).max()

    for options, served, bound in ({}, dtype, tolerance), ({"dtype": "fp32"}, torch.float32, 1e-4):
        with (
            serve(tmp_path, "language_model", **options) as client,
            client.open("model") as session,
        ):
            hidden = session.append_tokens(ids, readout="hidden")["hidden"]
        assert hidden.dtype == served
        assert_close(f"in {served}", hidden, expected, bound)
