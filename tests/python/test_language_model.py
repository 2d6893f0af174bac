import asyncio

import numpy as np
import pytest
from checkpoints import write_scripted
from proxy import Fault
from servers import MOST_GENERATE_TOKENS, language_model, serve, write_config

from rondo import AsyncClient, Client, Step, errors

PROMPT = [3, 1, 4, 1, 5]
DRAW = {"max_tokens": 200, "temperature": 1, "seed": 7}


@pytest.fixture
def address(lm_address):
    return lm_address


@pytest.fixture(scope="module")
def drawn(lm_address):
    """What an undisturbed session draws."""
    with Client(lm_address) as client, client.open() as session:
        drawn = list(session.generate(PROMPT, **DRAW | {"max_tokens": 400}))
    assert len(set(drawn)) > 50
    return drawn


def assert_holds(session, generation, drawn):
    """The session has the prompt and the generation's tokens, no more and no fewer."""
    count = len(generation.token_ids)
    assert generation.token_ids == drawn[:count]
    assert len(generation.log_probabilities) == count
    assert session.position == session.info().position == len(PROMPT) + count
    assert list(session.generate(**DRAW | {"max_tokens": 5})) == drawn[count : count + 5]


def test_readouts_agree_with_what_is_drawn(client):
    text = np.arange(150)
    with client.open() as session, client.open() as scorer:
        assert len(text) > 2 * session.model.max_append_tokens
        logits = session.append_tokens(text, readout="logits")["logits"]
        generation = session.generate(max_tokens=4)
        ids = list(generation)
        scores = scorer.append_tokens([*text, *ids], readout="log_probabilities")
        assert scorer.append_tokens(text, readout="hidden")["hidden"].shape == (150, 64)
        assert scorer.append_tokens([1]) == {}
        [result] = client.append_all([Step(scorer, {"token_ids": [1]}, readout="logits")])
    assert logits.shape == result.outputs["logits"].shape == (1, 256)
    assert (ids[0], generation.finish) == (logits.argmax(), "length")
    np.testing.assert_allclose(
        scores["log_probabilities"][150:], generation.log_probabilities, atol=1e-3, equal_nan=False
    )


def test_a_long_prompt_is_split_as_an_append_is(client):
    with client.open() as a, client.open() as b:
        text = [i % 256 for i in range(2 * a.model.max_append_tokens + 3)]
        a.append_tokens(text)
        assert list(a.generate(**DRAW)) == list(b.generate(text, **DRAW))
        assert a.export() == b.export()


def test_a_long_prompt_on_a_cpu_keeps_its_progress_and_its_bits(connect, checkpoint, tmp_path):
    text = np.arange(3 * 512 + 5) % 256
    with serve("--config", write_config(tmp_path, [language_model(checkpoint)])) as address:
        client = connect(address)
        session, whole = client.open(), client.open()
        with pytest.raises(errors.CancelledError) as failure:
            session.generate(text, **DRAW, should_stop=lambda: session.position > 0)
        assert failure.value.progress.tokens == session.info().position == 512
        session.append_tokens(text[512:])
        assert client.append_all([Step(whole, {"token_ids": text})])[0].position == len(text)
        assert session.export() == whole.export()


def test_a_cpu_gets_more_time_for_more_tokens(connect, proxy):
    client = connect(proxy.address, timeout=100)
    with client.open() as session:
        assert client.append_all([Step(session, {"token_ids": [1] * 1280})])[0].position == 1280
        session.append_tokens([1])
    *_, for_many, for_one = proxy.timeouts["Append"]
    assert for_one < 200 < for_many < 2000


def test_stops_at_the_end_of_a_text_unless_told_not_to(connect, tmp_path):
    def draw(**settings):
        with connect(address).open() as session:
            generation = session.generate([1], max_tokens=5, **settings)
            return list(generation), generation.finish, session.info().position

    folder = write_scripted(tmp_path, 16, range(16), eos_token_id=3)
    with serve("--checkpoint", folder) as address:
        assert draw() == draw(stop_token_ids=[5]) == ([2, 3], "stop", 3)
        assert draw(ignore_eos=True) == ([2, 3, 4, 5, 6], "length", 6)
        assert draw(ignore_eos=True, stop_token_ids=[5]) == ([2, 3, 4, 5], "stop", 5)


def test_the_settings_choose_the_tokens(client, drawn):
    def draw(**settings):
        with client.open() as session:
            return list(session.generate(PROMPT, **DRAW | {"max_tokens": 20} | settings))

    assert draw() == drawn[:20] != draw(seed=8)
    assert draw(seed=None) != draw(seed=None)
    assert draw(top_k=1) == draw(top_p=1e-6) == draw(temperature=0) != drawn[:20]


def test_a_stop_token_is_the_last(client, drawn):
    with client.open() as session:
        assert session.latest_generation() is None
        generation = session.generate(PROMPT, **DRAW, stop_token_ids=[drawn[9]])
        assert list(generation) == drawn[: drawn.index(drawn[9]) + 1]
        assert generation.finish == "stop"
        latest = client.resume("lm", session.id).latest_generation()
        assert (latest.start_position, latest.token_ids) == (len(PROMPT), generation.token_ids)
        assert_holds(session, generation, drawn)


def test_leaving_early_fetches_what_was_drawn(connect, proxy, drawn):
    proxy.script("Generate", Fault.STALL)
    with connect(proxy.address).open() as session:
        with session.generate(PROMPT, **DRAW) as generation:
            assert next(generation) == drawn[0]
            assert session.info().position > session.position
            with pytest.raises(RuntimeError, match="is generating"):
                session.append_tokens([1])
        assert list(generation) == generation.token_ids[1:]
        assert_holds(session, generation, drawn)


def test_a_session_stops_a_generation_that_was_dropped(connect, proxy, drawn):
    proxy.script("Generate", Fault.STALL)
    with connect(proxy.address).open() as session:
        next(session.generate(PROMPT, **DRAW))
        ids = session.stop_generating()
        assert ids == drawn[: session.info().position - len(PROMPT)]
        assert session.stop_generating() == []
        assert list(session.generate(**DRAW | {"max_tokens": 1})) == [drawn[len(ids)]]


def test_stops_on_request_and_still_yields_all(client, drawn):
    with client.open() as session:
        generation = session.generate(PROMPT, **DRAW, should_stop=lambda: True)
        assert list(generation) == generation.token_ids
        assert_holds(session, generation, drawn)

        # The server may finish so short a generation before it is told to stop, but not this one.
        start = session.position
        longest = session.generate(max_tokens=MOST_GENERATE_TOKENS, should_stop=lambda: True)
        count = len(list(longest))
        assert (longest.finish, session.info().position) == (None, start + count)


@pytest.mark.parametrize(
    "faults",
    [
        [Fault.CUT] * 100,
        [Fault.LOSE_REQUEST, Fault.CUT, Fault.OVERLOAD, Fault.LOSE_REPLY],
        [Fault.EXPIRE_MIDWAY],
    ],
    ids=["cuts", "losses", "deadline"],
)
def test_resumes_without_losing_or_repeating(connect, proxy, drawn, faults):
    with connect(proxy.address, timeout=100, max_attempts=4).open() as session:
        proxy.script("Generate", *faults)
        generation = session.generate(PROMPT, **DRAW)
        assert list(generation) == drawn[:200]
        assert proxy.count("Generate") > 1
        assert max(proxy.timeouts["Generate"]) < 200
        assert_holds(session, generation, drawn)


def test_a_generation_that_never_answered_can_be_repeated(connect, proxy):
    with connect(proxy.address, max_attempts=1).open() as session:
        proxy.script("Generate", Fault.LOSE_REPLY)
        with pytest.raises(errors.TransportError):
            session.generate(PROMPT, max_tokens=9, temperature=1)
        first = session.latest_generation().token_ids
        assert list(session.generate(PROMPT, max_tokens=9, temperature=1)) == first
        assert session.position == session.info().position == len(PROMPT) + 9


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_broken_generation_can_go_on_or_be_closed(connect, proxy, drawn, goes_on):
    with connect(proxy.address, max_attempts=1).open() as session:
        proxy.script("Generate", Fault.CUT)
        generation, read = session.generate(PROMPT, **DRAW), []
        with pytest.raises(errors.TransportError):
            read.extend(generation)
        if not goes_on:
            generation.close()
        assert read + list(generation) == generation.token_ids
        assert generation.finish == "length" or not goes_on
        assert_holds(session, generation, drawn)


def test_tasks_generate_from_forks_of_one_prompt(lm_address, drawn):
    async def converse(parent):
        async with await parent.fork() as session:
            return [token async for token in await session.generate(**DRAW | {"max_tokens": 20})]

    async def main():
        async with AsyncClient(lm_address) as client, await client.open() as parent:
            await parent.append_tokens(PROMPT)
            return await asyncio.gather(*map(converse, [parent] * 12))

    assert asyncio.run(main()) == [drawn[:20]] * 12


@pytest.mark.parametrize(
    ("prompt", "settings", "error", "cause"),
    [
        ([1] * 500 + [256], {}, errors.BadValueError, "256 at index 500"),
        ([-1], {}, errors.BadValueError, "id -1"),
        ([2**32 + 1], {}, errors.BadValueError, "4294967297"),
        ([1.0], {}, errors.BadTensorError, "float64"),
        ([[1]], {}, errors.BadTensorError, r"\(1, 1\)"),
        ("hello", {}, errors.BadTensorError, "not text"),
        ([], {}, errors.BadRequestError, "prompt"),
        ([1], {"max_tokens": 0}, errors.BadRequestError, "max_tokens"),
        ([1], {"max_tokens": 2**40}, errors.TooLargeError, "max_tokens"),
        ([1], {"temperature": np.nan}, errors.BadRequestError, "temperature"),
        ([1], {"top_k": -1}, errors.BadRequestError, "top_k"),
        ([1], {"top_p": 0}, errors.BadRequestError, "top_p"),
        ([1], {"seed": -1}, errors.BadRequestError, "seed"),
        ([1], {"stop_token_ids": [256]}, errors.BadValueError, "256"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(client, drawn, prompt, settings, error, cause):
    with client.open() as session:
        with pytest.raises(error, match=cause):
            session.generate(prompt, **DRAW | settings)
        assert list(session.generate(PROMPT, **DRAW | {"max_tokens": 3})) == drawn[:3]


def test_a_result_that_is_not_finite_raises_and_tells_what_committed(client):
    [model] = client.info().models
    state = {info.name: np.full(info.shape, 3e38, np.float32) for info in model.state}
    with client.import_state(model, state) as session:
        for count, committed in (20, 0), (2, 2):
            with pytest.raises(errors.NotFiniteError) as raised:
                session.append_tokens([1] * count, readout="logits")
            assert raised.value.progress.tokens == session.position == committed
        with pytest.raises(errors.NotFiniteError):
            session.export()
