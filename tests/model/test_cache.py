"""Prompts that have broken other servers' prefix caches, sent to a published model.

Each reply must have the bits of one from a server with no cache and no speculation.
"""

import random
from contextlib import ExitStack

import pytest
import served
import transformers
from smollm import TEXT, download

import rondo

PAGE = 64


@pytest.fixture(scope="module")
def model():
    return {"kind": "language_model", "checkpoint": str(download()), "dtype": "bf16"}


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(download())


@pytest.fixture
def text(tokenizer, request):
    """Makes the ids of some prose, from a part of it that each test picks for itself."""
    start = random.Random(request.node.name).randrange(len(TEXT) - 30_000)
    ids = iter(tokenizer.encode(TEXT[start : start + 30_000]))
    return lambda count: [next(ids) for _ in range(count)]


@pytest.fixture
def cached(tmp_path, model):
    with served.server_of(tmp_path, **model) as server, rondo.Client(server.address) as client:
        yield server, client


@pytest.fixture
def cold(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("cold")
    with served.serve(folder, **model, prefix_cache=False, speculation=False) as client:
        yield client


def reply(source, prompt, **controls):
    controls = {"max_tokens": 4, "temperature": 0, "ignore_eos": True} | controls
    generation = source.generate(prompt, **controls)
    list(generation)
    return generation


def bits(generation):
    return generation.token_ids, generation.log_probabilities


@pytest.fixture
def hit_of(cached, cold):
    """Sends a prompt to both servers, and returns how many tokens came from the cache."""

    def send(prompt):
        actual = reply(cached[1], prompt)
        assert bits(actual) == bits(reply(cold, prompt))
        return actual.cached_tokens

    return send


def test_a_changed_token_misses_everything_after_it(text, hit_of):
    prompt = text(200)
    assert hit_of(prompt) == 0
    prompt[100] += 1
    assert hit_of(prompt) == PAGE


def test_a_prefill_beside_decodes_leaves_an_entry(text, cached, hit_of):
    _, client = cached
    prompt = text(200)
    with ExitStack() as stack:
        for _ in range(8):
            session = stack.enter_context(client.open())
            decoding = session.generate(text(5), max_tokens=2000, ignore_eos=True)
            stack.callback(decoding.close)
        reply(client, prompt)
        assert sum(info.generating for info in client.sessions()) == 8
    assert hit_of(prompt + text(5)) == 3 * PAGE


def test_a_hit_is_reported_as_the_work_skipped(text, cached, hit_of):
    server, _ = cached
    for length in 130, 561:
        prompt = text(length)
        assert hit_of(prompt) == 0
        assert hit_of(prompt + text(10)) == length // PAGE * PAGE
    assert server.process.metric("rondo_prefix_cache_hit_tokens_total") == (2 + 8) * PAGE


def test_the_second_question_finds_the_system_prompt(text, cached):
    _, client = cached
    system = text(3000)
    hits = [reply(client, system + text(100)).cached_tokens for _ in range(3)]
    assert hits == [0, 2944, 2944]


def test_a_rewritten_reply_resumes_from_the_last_shared_message(text, cached, tokenizer):
    _, client = cached
    history = [*text(1999), tokenizer.eos_token_id]
    reply(client, [*history, *text(200), tokenizer.eos_token_id, *text(20)])
    rewritten = [*history, *text(80), tokenizer.eos_token_id, *text(60)]
    assert reply(client, rewritten).cached_tokens == 2000 // PAGE * PAGE


def test_the_latest_conversation_outlasts_evictions(text, cold, tmp_path, model):
    limits = served.LIMITS | {"state_pool_bytes": 24 << 20, "prefix_cache_host_bytes": 0}
    prompts = [text(200) for _ in range(12)]
    with served.serve(tmp_path, **model, limits=limits) as client:
        for prompt in prompts:
            reply(client, prompt)
        latest = reply(client, prompts[-1])
        assert latest.cached_tokens == 3 * PAGE
        assert bits(latest) == bits(reply(cold, prompts[-1]))
        assert reply(client, prompts[0]).cached_tokens == 0


def test_a_draft_across_the_end_of_a_page_leaves_the_cache_alone(text, cached, hit_of):
    _, client = cached
    prompt, draft = text(2 * PAGE - 2), text(4)
    with client.open() as session:
        session.append_tokens(prompt)
        session.append_tokens(draft, draft=True)
        session.rewind(3)
        assert hit_of(prompt + draft[:1] + text(20)) == PAGE


def test_a_stop_string_within_accepted_guesses_ends_the_state_there(cached, cold, tokenizer):
    server, client = cached
    words = " one two three four five six seven eight nine ten eleven twelve."
    prompt = tokenizer.encode(words * 4 + " one two three")
    with client.open() as session, cold.open() as plain:
        actual, expected = (
            reply(s, prompt, max_tokens=20, stop=[" six"]) for s in (session, plain)
        )
        assert tokenizer.decode(actual.token_ids) == " four five six"
        assert bits(actual) == bits(expected)
        assert session.info().position == len(prompt) + 3
        guessed = server.process.metric("rondo_speculative_tokens_total")
        assert guessed > 2, "the guesses, from ' five' on, went past the stop"
        following = reply(session, [])
        assert tokenizer.decode(following.token_ids) == " seven eight nine ten"
        assert bits(following) == bits(reply(plain, []))
