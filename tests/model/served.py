"""Serves a checkpoint on loopback, and compares the server's results with a reference's."""

import json
from contextlib import contextmanager

import pytest
import torch
from servers import Server

import rondo

DEVICE = "auto"
LIMITS = {"state_pool_bytes": 1 << 28, "host_tier_bytes": 0}  # Not the whole of a GPU.

# The lengths of the appends, the last repeating: whole, decode alone, and both phases mixed.
WHOLE = ()
DECODED = (1,)
MIXED = (2, 1, 9, 8, 1, 65, 3)


def randomize(model):
    """Replaces every parameter, since those that start at 0 or 1 would hide mistakes."""
    torch.manual_seed(1)
    for name, parameter in model.requires_grad_(False).named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-2, 1)
        elif name.endswith("dt_bias"):
            parameter.uniform_(-8, 1)
        elif name.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif parameter.ndim == 1 and "layers." not in name:
            # With only positive weights here, a tied head would keep predicting the last token.
            parameter.uniform_(-1.5, 1.5)
        elif parameter.ndim == 1:
            parameter.uniform_(0.5, 1.5)
        elif "embed" in name:
            parameter.normal_(0, 0.5)  # Or the branches drown the token out.
        else:
            parameter.normal_(0, parameter.shape[-1] ** -0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("bias"):  # Of a router.
            buffer.normal_(0, 0.2)
    return model.eval()


def random_ids(count, vocabulary_size):
    return torch.randint(vocabulary_size, [count], generator=torch.Generator().manual_seed(2))


def server_of(folder, kind, device=None, flags=(), limits=LIMITS, **options):
    """A server that has the checkpoint in `folder` as "model"."""
    config = folder / "server.json"
    model = {"name": "model", kind: {"checkpoint": ".", **options}}
    config.write_text(json.dumps({"models": [model], "limits": limits}))
    return Server("--config", config, *flags, device=device or DEVICE)


@contextmanager
def serve(*arguments, **options):
    """Yields a client of a new `server_of`."""
    with server_of(*arguments, **options) as server, rondo.Client(server.address) as client:
        yield client


def errors_by_token(actual, expected):
    actual, expected = (x.cpu().double().reshape(len(x), -1) for x in (actual, expected))
    return (actual - expected).norm(dim=1) / expected.norm(dim=1)


def assert_close(what, actual, expected, tolerance=1e-4):
    """Bounds the relative error of every token, so that a few wrong ones cannot hide."""
    assert actual.shape == expected.shape, what
    errors = errors_by_token(actual, expected)
    report = f"{what}: relative error {errors.max():.1e} at token {errors.argmax()}"
    print(report)
    assert errors.max() <= tolerance, report


def check_readouts(client, ids, hidden, logits, split, tolerance=1e-4):
    """`hidden` and `logits` are the reference's, for each of `ids`."""

    def read(readout):
        with client.open("model") as session:
            return session.append_tokens(ids, readout=readout, split=split)[readout]

    # Nothing predicts the first token, so all are equally likely.
    predictions = torch.cat([torch.zeros_like(logits[:1]), logits[:-1]]).log_softmax(-1)
    expected = {
        "hidden": hidden,
        "logits": logits[-1:],
        "log_probabilities": predictions[range(len(ids)), ids],
    }
    for readout, values in expected.items():
        assert_close(f"{readout}, split {split}", read(readout), values, tolerance)


def check_greedy(client, prompt, logits_of, count=24, tolerance=1e-3):
    """Generates in two turns. `logits_of` is the reference, from ids to the logits of each.

    A small model's greedy reply often loops, so equal tokens show little. Their log-probabilities
    depend on all that came before, even in a loop.
    """
    ids, served = [], []
    with client.open("model") as session:
        for turn in prompt, []:
            reply = session.generate(turn, max_tokens=count // 2, temperature=0, ignore_eos=True)
            ids += reply
            served += reply.log_probabilities
    logits = logits_of(torch.cat([prompt, torch.tensor(ids[:-1])]))
    predictions = logits[len(prompt) - 1 :].log_softmax(-1)
    assert ids == predictions.argmax(-1).tolist()
    expected = predictions[range(count), ids]
    spread = expected.max() - expected.min()
    assert spread > 20 * tolerance, "the log-probabilities vary too little to show an error"
    assert served == pytest.approx(expected.tolist(), abs=tolerance)


def check_checkpoint(folder, ids, hidden, logits_of):
    """Serves the checkpoint, and compares every readout and a greedy reply with a reference's."""
    logits = logits_of(ids)
    with serve(folder, "language_model") as client:
        for split in WHOLE, DECODED, MIXED:
            check_readouts(client, ids, hidden, logits, split)
        check_greedy(client, ids[:55], logits_of)  # It crosses the end of a page.


def check_model(folder, reference, tokens=150):
    """`check_checkpoint` with a plain `Reference`."""
    ids = random_ids(tokens, reference.config["vocab_size"])
    check_checkpoint(folder, ids, reference.hidden(ids), reference.logits)
