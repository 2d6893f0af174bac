"""Trained weights have what random ones lack: outliers, sharp attention and saturated gates."""

import math
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from configs import QWEN35
from harness import serve
from huggingface_hub import snapshot_download
from oracle import build, check_language_model, save

pytestmark = pytest.mark.usefixtures("without_gpu_kernels")

# Python's language reference.
TEXT = "\n".join(topics[name] for name in sorted(topics))


def test_a_published_checkpoint_has_the_perplexity_of_transformers(tmp_path):
    name, files = "HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "model.safetensors"]
    folder = Path(snapshot_download(name, allow_patterns=files, ignore_patterns="*/*"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(TEXT[:30_000], return_tensors="pt").input_ids[0, :4096]
    assert len(ids) == 4096

    with (
        serve(tmp_path, "language_model", checkpoint=str(folder), dtype="bf16") as client,
        client.open("model") as session,
    ):
        # In pieces, each of which a slow CPU finishes within the client's deadline.
        scores = session.append_tokens(ids, readout="log_probabilities", split=(512,))
    served = scores["log_probabilities"][1:].double()

    # The same weights in fp32, which is both closer to the truth and far quicker on a CPU.
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        hidden = model.base_model(ids[None], use_cache=False).last_hidden_state[0]
        expected = torch.cat(
            [
                model.lm_head(rows).log_softmax(-1)[range(len(rows)), targets]
                for rows, targets in zip(hidden[:-1].split(512), ids[1:].split(512), strict=True)
            ]
        ).double()

    perplexity, reference = (math.exp(-x.mean()) for x in (served, expected))
    difference = (served - expected).abs().mean()
    print(f"perplexity {perplexity:.4f} against {reference:.4f}; {difference:.4f} nats a token")
    assert reference < 20, "a trained model predicts this text"
    assert perplexity == pytest.approx(reference, rel=0.005)
    assert difference < 0.05, "errors of both signs would cancel in the perplexity"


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
    assert loss < math.log(128) / 2
    assert min(shares) > 0.2

    save(model, tmp_path)
    check_language_model(tmp_path, model, held_out)
