"""Checkpoints that transformers saves give the results that it gives, in fp32."""

import sys

import pytest
import torch
import transformers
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

TOKENS = 150
VOCABULARY = 97

# Epsilons are large, so that a wrong one shows.
COMMON = {
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "vocab_size": VOCABULARY,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
HYBRID = COMMON | {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "intermediate_size": 16,
    "layer_types": ["full_attention", "linear_attention"],
}
EXPERTS = {"num_experts_per_tok": 1, "moe_intermediate_size": 8}
MAMBA2 = COMMON | {
    "num_heads": 6,
    "head_dim": 16,
    "state_size": 16,
    "n_groups": 1,
    "chunk_size": 32,
    "layer_norm_epsilon": 0.01,
}
MAMBA2_VARIANTS = {
    "plain": MAMBA2,
    "grouped": MAMBA2 | {"n_groups": 3, "tie_word_embeddings": True},
    "odd": MAMBA2
    | {"hidden_size": 21, "num_heads": 6, "head_dim": 7, "state_size": 5, "n_groups": 2}
    | {"conv_kernel": 3, "use_bias": True, "use_conv_bias": False, "time_step_limit": (0.05, 0.6)},
}
NEMOTRON = HYBRID | {
    "mamba_num_heads": 4,
    "mamba_head_dim": 20,
    "ssm_state_size": 12,
    "n_groups": 2,
    "chunk_size": 32,
    "layer_norm_epsilon": 0.01,
}
GRANITE = HYBRID | {
    "mamba_n_heads": 6,
    "mamba_d_state": 16,
    "mamba_n_groups": 2,
    "mamba_proj_bias": True,
    "mamba_chunk_size": 32,
    "num_local_experts": 0,
    "shared_intermediate_size": 16,
    "rms_norm_eps": 0.01,
}
QWEN = HYBRID | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
    "rms_norm_eps": 0.01,
}
QWEN_EXPERTS = QWEN | EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 8}
VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}
KIMI = HYBRID | EXPERTS | {"num_local_experts": 2, "rms_norm_eps": 0.01}
KIMI_AS_PUBLISHED = KIMI | {
    "layer_types": None,
    "linear_attn_config": {
        "num_heads": 3,
        "head_dim": 16,
        "short_conv_kernel_size": 3,
        "full_attn_layers": [1],
        "kda_layers": [2],
    },
}

# The class, its settings, and the path of layer 1's mixer.
LAYERS = {
    **{
        f"mamba2-{name}": ("Mamba2ForCausalLM", settings, "backbone.layers.1.mixer")
        for name, settings in MAMBA2_VARIANTS.items()
    },
    "nemotron-h": ("NemotronHForCausalLM", NEMOTRON, "model.layers.1.mixer"),
    "granite": ("GraniteMoeHybridForCausalLM", GRANITE, "model.layers.1.mamba"),
    "qwen3-next": ("Qwen3NextForCausalLM", QWEN_EXPERTS, "model.layers.1.linear_attn"),
    "qwen3.5-text": ("Qwen3_5ForCausalLM", QWEN, "model.layers.1.linear_attn"),
    "qwen3.5-moe-text": ("Qwen3_5MoeForCausalLM", QWEN_EXPERTS, "model.layers.1.linear_attn"),
    "qwen3.5": (
        "Qwen3_5ForConditionalGeneration",
        {"text_config": QWEN, "vision_config": VISION},
        "model.language_model.layers.1.linear_attn",
    ),
    "qwen3.5-moe": (
        "Qwen3_5MoeForConditionalGeneration",
        {"text_config": QWEN_EXPERTS, "vision_config": VISION},
        "model.language_model.layers.1.linear_attn",
    ),
    "kimi-linear": ("KimiLinearForCausalLM", KIMI_AS_PUBLISHED, "model.layers.1.self_attn"),
    "kimi-linear-in-memory": (
        "KimiLinearForCausalLM",
        KIMI | {"linear_num_heads": 3, "linear_head_dim": 10},
        "model.layers.1.self_attn",
    ),
}


class GroupedNorm(torch.nn.Module):
    """Mamba-2's gated norm as its authors define it. That of transformers ignores the groups."""

    def __init__(self, norm, groups):
        super().__init__()
        self.weight, self.epsilon, self.groups = norm.weight, norm.variance_epsilon, groups

    def forward(self, x, gate):
        x = (x * torch.nn.functional.silu(gate)).unflatten(-1, (self.groups, -1))
        x = torch.nn.functional.rms_norm(x, x.shape[-1:], eps=self.epsilon)
        return x.flatten(-2) * self.weight


@pytest.fixture(autouse=True)
def hide_gpu_kernels(monkeypatch):
    """If it can import these, transformers calls them even for tensors on the CPU."""
    for package in "fla", "mamba_ssm", "causal_conv1d":
        monkeypatch.setitem(sys.modules, package, None)


def build(class_name, settings):
    model_class = getattr(transformers, class_name)
    model = randomize(model_class(model_class.config_class(**settings)))
    for module in list(model.modules()):
        kind = type(module).__name__
        if kind == "Mamba2Mixer" and model.config.n_groups > 1:
            module.norm = GroupedNorm(module.norm, model.config.n_groups)
        if kind == "NemotronHMamba2Mixer":  # It mistakes a bound of initialisation for the limit.
            module.time_step_limit = model.config.time_step_limit
    return model


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, tmp_path):
    class_name, settings, path = LAYERS[name]
    model = build(class_name, settings)
    model.save_pretrained(
        tmp_path, max_shard_size="100KB", save_original_format="in-memory" not in name
    )
    hidden = torch.randn(TOKENS, model.config.get_text_config().hidden_size)
    expected = model.get_submodule(path)(hidden[None])[0]

    with serve(tmp_path, "layer", index=1) as client:
        for split in WHOLE, DECODED, MIXED:
            with client.open("model") as session:
                output = session.append({"hidden": hidden}, split=split)["output"]
            assert_close(f"split {split}", output, expected)


@pytest.mark.parametrize("name", MAMBA2_VARIANTS)
def test_mamba2_language_model(name, tmp_path):
    model = build("Mamba2ForCausalLM", MAMBA2_VARIANTS[name])
    model.save_pretrained(tmp_path)

    # In one call, since the one-token step of transformers ignores time_step_limit.
    def hidden_of(ids):
        return model.backbone(ids[None], use_cache=False).last_hidden_state[0]

    def logits_of(ids):
        return model(ids[None], use_cache=False).logits[0]

    ids = random_ids(TOKENS, VOCABULARY)
    with serve(tmp_path, "language_model") as client:
        for split in WHOLE, DECODED, MIXED:
            check_readouts(client, ids, hidden_of(ids), logits_of(ids), split)
        check_greedy(client, ids[:20], logits_of)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 5e-2), (torch.float16, 6e-3)])
def test_a_16_bit_checkpoint_runs_in_its_own_dtype_or_in_fp32(dtype, tolerance, tmp_path):
    model = build("Mamba2ForCausalLM", MAMBA2).to(dtype)
    model.save_pretrained(tmp_path)
    ids = random_ids(TOKENS, VOCABULARY)
    expected = model.float().backbone(ids[None], use_cache=False).last_hidden_state[0]

    for options, served, bound in ({}, dtype, tolerance), ({"dtype": "fp32"}, torch.float32, 1e-4):
        with (
            serve(tmp_path, "language_model", **options) as client,
            client.open("model") as session,
        ):
            hidden = session.append_tokens(ids, readout="hidden")["hidden"]
        assert hidden.dtype == served
        assert_close(f"in {served}", hidden, expected, bound)
