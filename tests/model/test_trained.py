"""Trained weights have what random ones lack: outliers, sharp attention and saturated gates."""

import math

import pytest
import torch
from configs import QWEN35
from oracle import build, check_language_model, save
from smollm import TEXT, check_perplexity, download, sample_ids

pytestmark = pytest.mark.usefixtures("without_gpu_kernels")


def test_a_published_checkpoint_has_the_perplexity_of_transformers(tmp_path):
    folder = download()
    check_perplexity(tmp_path, folder, sample_ids(folder, 4096), tolerance=0.005)


def saturated_shares(model, ids):
    """How much of the delta rule's beta, and of attention's gate, is within 0.1 of 0 or 1."""
    recurrent, attention = model.model.layers[0].linear_attn, model.model.layers[1].self_attn
    seen = []
    hooks = [
        module.register_forward_hook(lambda _module, _inputs, output: seen.append(output))
        for module in (recurrent.in_proj_b, attention.q_proj)
    ]
    model(ids[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    gates = seen[0], seen[1].unflatten(-1, (-1, 2, attention.head_dim))[..., 1, :]
    return [((gate.sigmoid() - 0.5).abs() > 0.4).float().mean().item() for gate in gates]


def test_a_trained_qwen35_matches_transformers(tmp_path):
    torch.manual_seed(1)
    config = {"vocab_size": 128, "full_attention_interval": 2, "head_dim": 32, "rms_norm_eps": 1e-6}
    model = build(tmp_path, QWEN35 | config | {"linear_num_value_heads": 4})
    text = torch.tensor(list(" ".join(TEXT.split()).encode("ascii", "ignore")))
    held_out, windows = text[:200], text[200:].unfold(0, 64, 64)
    assert max(saturated_shares(model, held_out)) == 0

    optimizer = torch.optim.Adam(model.parameters(), lr=0.02, betas=(0.9, 0.95))
    for _ in range(120):
        batch = windows[torch.randint(len(windows), [8])]
        loss = model(batch, labels=batch, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.requires_grad_(False).eval()
    shares = saturated_shares(model, held_out)
    print(f"loss {loss:.2f}; saturated shares {shares}")
    # Training magnifies rounding, so each kind of processor ends with another model. The loss is
    # 2.2 to 2.4 and the lesser share 0.15 to 0.55, and the limits stand well clear of both.
    assert loss < 0.6 * math.log(128)
    assert min(shares) > 0.02

    save(model, tmp_path)
    check_language_model(tmp_path, model, held_out)
