"""Writes a GGUF file for llama.cpp with the shapes and widths of a checkpoint, and random values.

FP8 becomes Q8_0 and 4-bit integers become Q4_0. Other matrices stay bf16.
"""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from random_model import read_headers, read_shape

NAMES = {
    "embed_tokens.weight": "token_embd.weight",
    "embeddings.weight": "token_embd.weight",
    "norm_f.weight": "output_norm.weight",
    "norm.weight": "output_norm.weight",
}
LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "norm": "attn_norm",
    "mixer.in_proj": "ssm_in",
    "mixer.D": "ssm_d",
} | {
    f"{mixer}.{name}": twin
    for mixer in ("linear_attn", "mixer")
    for name, twin in {
        "conv1d": "ssm_conv1d",
        "dt_bias": "ssm_dt.bias",
        "A_log": "ssm_a",
        "norm": "ssm_norm",
        "out_proj": "ssm_out",
    }.items()
}
TYPES = {
    "BF16": gguf.GGMLQuantizationType.BF16,
    "F8_E4M3": gguf.GGMLQuantizationType.Q8_0,
    "I32": gguf.GGMLQuantizationType.Q4_0,
}


def tensors_of(folder: Path) -> dict[str, tuple[str, list[int]]]:
    """The dtype and the shape of each weight, as if none were packed."""
    tensors = {}
    for _, header, _ in read_headers(folder):
        for name, entry in header.items():
            if name.endswith("_packed"):
                rows, words = entry["shape"]
                tensors[name.removesuffix("_packed")] = entry["dtype"], [rows, 8 * words]
            elif name != "__metadata__" and ".weight_" not in name:
                tensors[name] = entry["dtype"], [size for size in entry["shape"] if size > 1]
    return tensors


def twin_name(name: str) -> str:
    if ".layers." not in name:
        return NAMES[name.split(".", 1)[1]]
    _, _, layer, rest = name.split(".", 3)
    module = rest.removesuffix(".weight").removesuffix(".bias")
    return f"blk.{layer}.{LAYER_NAMES[module]}{rest.removeprefix(module)}"


def settings_of(config: dict[str, Any]) -> dict[str, Any]:
    settings = {
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "block_count": config["num_hidden_layers"],
        "vocab_size": config["vocab_size"],
        "feed_forward_length": config.get("intermediate_size", 0),
        "attention.head_count": config.get("num_attention_heads") or config["num_heads"],
        "attention.layer_norm_rms_epsilon": 1e-6,
        "ssm.conv_kernel": 4,
    }
    if config["model_type"] == "mamba2":
        return settings | {
            "ssm.inner_size": config["num_heads"] * config["head_dim"],
            "ssm.state_size": config["state_size"],
            "ssm.time_step_rank": config["num_heads"],
            "ssm.group_count": config["n_groups"],
        }
    return settings | {
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.value_length": config["head_dim"],
        "rope.dimension_count": config["head_dim"] // 4,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": config["full_attention_interval"],
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.time_step_rank": config["linear_num_value_heads"],
        "ssm.group_count": config["linear_num_key_heads"],
    }


def write_twin(folder: Path, path: Path) -> None:
    """Of a Mamba-2 with one group, or a dense Qwen3.5. Its head must be tied."""
    config = read_shape(folder)
    architecture = "mamba2" if config["model_type"] == "mamba2" else "qwen35"
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("none")
    for key, value in settings_of(config).items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
        add[type(value)](f"{architecture}.{key}", value)

    random = np.random.default_rng(1)
    for name, (dtype, shape) in tensors_of(folder).items():
        twin = twin_name(name)
        if len(shape) == 2 and "conv" not in twin:
            rows = random.normal(0, shape[1] ** -0.5, [61, shape[1]]).astype(np.float32)
            stored = gguf.quantize(rows, TYPES[dtype])
            data = np.resize(stored, [shape[0], stored.shape[1]])
            writer.add_tensor(twin, data, raw_dtype=TYPES[dtype])
            continue
        if architecture == "mamba2" and twin.endswith(("ssm_a", "ssm_d")):
            shape = [*shape, 1]
        sign = -1 if twin.endswith("ssm_a") else 1
        writer.add_tensor(twin, sign * random.uniform(0.1, 0.5, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
