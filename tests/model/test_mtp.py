"""Random weights accept no guess, so only a trained MTP head shows that its inputs are right."""

import pytest
import torch
from configs import QWEN35
from oracle import build, save
from safetensors.torch import load_file, save_file
from served import server_of

import rondo

pytestmark = pytest.mark.usefixtures("without_gpu_kernels")

BASE, LAG = 4, 3
VOCABULARY, LENGTH, GUESSES, STEPS = BASE**2, 32, 3, 150
CONFIG = QWEN35 | {
    "vocab_size": VOCABULARY,
    "initializer_range": 0.1,
    "rms_norm_eps": 1e-6,
    "full_attention_interval": 2,
    "linear_num_value_heads": 2,
    "head_dim": 32,
    "attention_bias": True,
    "partial_rotary_factor": 1.0,
    "rope_theta": 10,
}


def random_texts(count):
    return torch.randint(VOCABULARY, [count, LENGTH])


def next_tokens(ids):
    """A token is two digits: one follows from the last token, the other from an earlier one."""
    return (ids + 1) % BASE * BASE + ids.roll(LAG, 1) // BASE


class MtpHead(torch.nn.Module):
    """transformers skips the head, so it is made here of the model's own kinds of part."""

    def __init__(self, model):
        super().__init__()
        config, norm = model.config, type(model.model.norm)
        size = config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = map(norm, [size] * 3)
        self.fc = torch.nn.Linear(2 * size, size, bias=False)
        self.layers = torch.nn.ModuleList([type(model.model.layers[1])(config, 1)])

    def forward(self, model, ids, hidden, context=True, outputs=True):
        """Yields, for each guess, its logits in steps that start at each of `ids[:, 1:]`.

        Without `context` it sees no earlier step, and without `outputs` it gets another text's.
        """
        steps = LENGTH - GUESSES - 1
        own, hidden, inputs = torch.eye(steps, dtype=torch.bool), hidden[:, :steps], []
        if not outputs:
            hidden = hidden.roll(1, 0)
        for guess in range(GUESSES):
            embedding = model.model.embed_tokens(ids[:, guess + 1 :][:, :steps]).detach()
            pair = self.pre_fc_norm_embedding(embedding), self.pre_fc_norm_hidden(hidden)
            inputs.append(self.fc(torch.cat(pair, -1)))
            # A guess sees the real tokens before its step, and the guesses of that step.
            seen = own.repeat(guess + 1, guess + 1)
            if context:
                seen[:, :steps] = torch.ones_like(own).tril().repeat(guess + 1, 1)
            rows = torch.cat(inputs, 1)
            positions = torch.cat([torch.arange(steps) + i for i in range(guess + 1)])
            rotation = model.model.rotary_emb(rows, positions.expand(3, len(ids), -1))
            mask = torch.where(seen, 0.0, -torch.inf)[None, None]
            output = self.layers[0](rows, position_embeddings=rotation, attention_mask=mask)
            hidden = self.norm(output[:, -steps:])
            yield hidden @ model.lm_head.weight.detach().T


def predictions(model, head, ids, **options):
    """Pairs of logits and the right tokens: the model's, and then those of each guess."""
    hidden = model.model(ids, use_cache=False).last_hidden_state
    right = next_tokens(ids)
    every = [model.lm_head(hidden), *head(model, ids, hidden.detach(), **options)]
    return [
        (logits[:, LAG:].flatten(0, 1), right[:, ahead:][:, LAG : logits.shape[1]].flatten())
        for ahead, logits in enumerate(every)
    ]


def train(folder):
    torch.manual_seed(1)
    model = build(folder, CONFIG)
    head = MtpHead(model)
    # With equal biases in its queries and keys, attention starts by favouring recent tokens.
    for layer in model.model.layers[1], head.layers[0]:
        for projection in layer.self_attn.q_proj, layer.self_attn.k_proj:
            torch.nn.init.ones_(projection.bias)
    # Each digit has half of a fixed embedding. The head is blind to the first half, so it can find
    # that digit only in the model's outputs.
    half, tokens = model.config.hidden_size // 2, torch.arange(VOCABULARY)
    digits = torch.randn(BASE, half)[tokens // BASE], torch.randn(BASE, half)[tokens % BASE]
    model.model.embed_tokens.weight.requires_grad_(False).copy_(torch.cat(digits, 1))
    head.pre_fc_norm_embedding.weight.requires_grad_(False)[:half] = -1
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], 0.005, (0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for _ in range(STEPS):
        pairs = predictions(model, head, random_texts(6))
        optimizer.zero_grad()
        sum(torch.nn.functional.cross_entropy(*pair) for pair in pairs).backward()
        optimizer.step()
        schedule.step()

    save(model, folder)
    path = folder / "model.safetensors"
    save_file(load_file(path) | head.state_dict(prefix="mtp."), path)
    return model, head


def generate(folder, prompts, speculation):
    """The replies, and how many tokens were guessed and accepted."""
    replies = []
    with (
        server_of(folder, "language_model", same_bits=True, speculation=speculation) as server,
        rondo.Client(server.address) as client,
    ):
        for seed, prompt in enumerate(prompts):
            with client.open("model") as session:
                count, temperature = LENGTH - GUESSES - len(prompt), seed % 2 * 0.8
                reply = session.generate(
                    prompt, max_tokens=count, temperature=temperature, seed=seed, ignore_eos=True
                )
                replies.append((list(reply), reply.log_probabilities))
        names = "rondo_speculative_tokens_total", "rondo_speculative_accepted_tokens_total"
        return replies, *map(server.process.metric, names)


def test_a_trained_head_guesses_right_and_changes_no_token(tmp_path):
    model, head = train(tmp_path)
    held_out = random_texts(16)
    for lacking in "context", "outputs":
        logits, right = predictions(model, head, held_out, **{lacking: False})[1]
        share = (logits.argmax(-1) == right).float().mean()
        assert share < 0.6, f"a server that gave the head the wrong {lacking} would pass too"

    prompts = [ids[: 5 + index % 8] for index, ids in enumerate(held_out)]
    replies, guessed, accepted = generate(tmp_path, prompts, speculation=True)
    print(f"{accepted:.0f} of {guessed:.0f} accepted")
    assert guessed > 0.6 * sum(len(ids) for ids, _ in replies)
    assert accepted > 0.8 * guessed
    assert generate(tmp_path, prompts, speculation=False) == (replies, 0, 0)
