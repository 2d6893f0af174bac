"""Tiny checkpoints and tokenizers, for tests that must know what a model will say."""

import json
from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

START, END = "<|start|>", "<|end|>"
TEMPLATE = """\
{% for message in messages %}
{% set sign = '=' if message.role == 'assistant' else ':' %}
{% generation %}<|start|>{{ message.role }}{{ sign }}{{ message.content }}{{ eos_token }}
{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant={% endif %}
"""


def byte_level():
    """Has one token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece():
    """Llama 2's kind: a space goes before each text, and all but letters fall back to bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return tokenizer


def write(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({k: v.astype("f4") for k, v in tensors.items()}, folder / "model.safetensors")
    return folder


def write_scripted(folder, vocabulary_size, script, **config):
    """A Mamba-2 whose mixer adds nothing, and that follows each token of `script` with the next."""
    hidden, heads, state = 320, 10, 16
    head = np.zeros((vocabulary_size, hidden))
    for token, successor in pairwise(script):
        head[successor, token] = 10
    convolved = hidden + 2 * state
    mixer = {
        "in_proj.weight": (hidden + convolved + heads, hidden),
        "conv1d.weight": (convolved, 1, 4),
        "conv1d.bias": convolved,
        "norm.weight": hidden,
        "out_proj.weight": (hidden, hidden),
    } | dict.fromkeys(["A_log", "dt_bias", "D"], heads)
    tensors = {f"backbone.layers.0.mixer.{name}": np.zeros(size) for name, size in mixer.items()}
    tensors |= {f"backbone.{name}.weight": np.ones(hidden) for name in ("layers.0.norm", "norm_f")}
    tensors["backbone.embeddings.weight"] = np.eye(vocabulary_size, hidden)
    tensors["lm_head.weight"] = head
    config |= {"model_type": "mamba2", "vocab_size": vocabulary_size, "num_hidden_layers": 1}
    config |= {"hidden_size": hidden, "expand": 1, "num_heads": heads, "head_dim": hidden // heads}
    config |= {"n_groups": 1, "state_size": state, "conv_kernel": 4, "tie_word_embeddings": False}
    return write(folder, config, tensors)


def write_llama(folder, context, vocabulary_size=256):
    """A Llama of one layer, with random weights and no EOS token."""
    random = np.random.default_rng(1)
    shapes = dict.fromkeys(["model.embed_tokens", "lm_head"], (vocabulary_size, 64))
    shapes |= {f"model.layers.0.self_attn.{letter}_proj": (64, 64) for letter in "qkvo"}
    shapes |= {f"model.layers.0.mlp.{name}_proj": (64, 64) for name in ("gate", "up", "down")}
    tensors = {f"{name}.weight": random.normal(0, 0.2, shape) for name, shape in shapes.items()}
    for norm in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[f"model.{norm}.weight"] = np.ones(64)
    config = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 64}
    config["vocab_size"] = vocabulary_size
    config |= {"intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config |= {"max_position_embeddings": context, "eos_token_id": None}
    return write(folder, config, tensors)
