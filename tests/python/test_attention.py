"""A model with attention: a state that grows, and a context that fills."""

import numpy as np
import pytest
from checkpoints import byte_level, write_llama
from servers import chat, serve, write_config

from rondo import errors

CONTEXT = 700


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_llama(tmp_path_factory.mktemp("llama"), CONTEXT)
    byte_level().save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def address(folder, tmp_path_factory):
    settings = {"checkpoint": str(folder), "dtype": "bf16", "same_bits": True}
    models = [{"name": "llama", "language_model": settings}]
    with serve("--config", write_config(tmp_path_factory.mktemp("server"), models)) as address:
        yield address


def test_describes_the_context(client):
    model = client.info().model()
    assert (model.family, model.max_context_tokens) == ("none", CONTEXT)
    assert model.state_bytes_per_token == 2 * 64 * 2  # A key and a value, in bf16.
    assert model.token_capacity >= CONTEXT


def test_an_input_that_does_not_fit_changes_nothing(client):
    with client.open() as session:
        session.append_tokens([1] * 300)
        for count in (CONTEXT - 299, 2 * CONTEXT):  # In one message, and in several.
            for send in (session.append_tokens, lambda ids: session.generate(ids, max_tokens=1)):
                with pytest.raises(errors.ContextFullError, match=str(CONTEXT)) as failure:
                    send([2] * count)
                assert (failure.value.progress.tokens, session.info().position) == (0, 300)
        session.append_tokens([2] * (CONTEXT - 300))


def test_a_generation_ends_when_the_context_is_full(client):
    with client.open() as session:
        with pytest.raises(errors.ContextFullError):
            session.generate([1] * CONTEXT, max_tokens=10)
        generation = session.generate([1] * (CONTEXT - 5), max_tokens=10)
        assert (len(list(generation)), generation.finish) == (5, "context_full")
        assert session.position == session.info().position == CONTEXT


def test_a_snapshot_carries_the_pages(client, tmp_path):
    path = tmp_path / "snapshot"
    with client.open() as session:
        session.append_tokens(np.arange(150))
        assert session.export_to(path) == 150
        state = session.export().state
        with client.import_snapshot("llama", path) as copy, session.fork() as child:
            drawn = [list(s.generate(max_tokens=70)) for s in (session, copy, child)]
    assert drawn[0] == drawn[1] == drawn[2]
    assert state.keys() == {"pages", *(tensor.name for tensor in session.model.state)}
    assert (state["pages"].dtype.name, len(state["pages"])) == ("bfloat16", 3)


@pytest.mark.parametrize(
    ("length", "complaint"),
    [(CONTEXT - 5, "the context is full"), (CONTEXT + 1, "the context is too full for this turn")],
)
def test_the_chat_says_when_the_context_is_full(folder, address, length, complaint):
    code, out, err = chat(folder, "--server", address, text="a" * length + "\nmore\n")
    assert (code, bool(out), complaint in err, str(CONTEXT) in err) == (
        1,
        length < CONTEXT,
        True,
        True,
    ), err
