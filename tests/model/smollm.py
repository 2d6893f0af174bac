"""A small published model, and the log-probabilities that it gives to some real text."""

import math
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from served import serve

# Python's language reference.
TEXT = "\n".join(topics[name] for name in sorted(topics))


def download():
    name, files = "HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "model.safetensors"]
    return Path(snapshot_download(name, allow_patterns=files, ignore_patterns="*/*"))


def sample_ids(folder, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(TEXT[:30_000], return_tensors="pt").input_ids[0, :count]
    assert len(ids) == count
    return ids


def served_scores(scratch, folder, ids):
    """The server's, in bf16, for each token but the first."""
    with (
        serve(scratch, "language_model", checkpoint=str(folder), dtype="bf16") as client,
        client.open("model") as session,
    ):
        # In pieces, each of which a slow CPU finishes within the client's deadline.
        scores = session.append_tokens(ids, readout="log_probabilities", split=(512,))
    return scores["log_probabilities"][1:].double()


@torch.no_grad()
def expected_scores(folder, ids):
    """Those of transformers in fp32, which is both closer to the truth and far quicker on a CPU."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # A call of the whole model, since that is what widens quantised weights.
    outputs = model(ids[None], use_cache=False, output_hidden_states=True, logits_to_keep=1)
    hidden = outputs.hidden_states[-1][0]
    return torch.cat(
        [
            model.lm_head(rows).log_softmax(-1)[range(len(rows)), targets]
            for rows, targets in zip(hidden[:-1].split(512), ids[1:].split(512), strict=True)
        ]
    ).double()


def check_perplexity(scratch, folder, ids, tolerance):
    served, expected = served_scores(scratch, folder, ids), expected_scores(folder, ids)
    perplexity, reference = (math.exp(-x.mean()) for x in (served, expected))
    difference = (served - expected).abs().mean()
    print(f"perplexity {perplexity:.4f} against {reference:.4f}; {difference:.4f} nats a token")
    assert reference < 20, "a trained model predicts this text"
    assert perplexity == pytest.approx(reference, rel=tolerance)
    assert difference < 0.05, "errors of both signs would cancel in the perplexity"
