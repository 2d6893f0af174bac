import asyncio
import inspect
from contextlib import ExitStack, closing

import pytest
import vectors
from clock import Clock
from proxy import Proxy
from servers import (
    MOST_GENERATE_TOKENS,
    language_model,
    serve,
    serve_vectors,
    write_config,
    write_random_checkpoint,
)

import rondo


class Awaited:
    """Gives an asyncio object the plain interface, so that one test serves both."""

    def __init__(self, inner, loop):
        self._inner, self._loop = inner, loop

    def __getattr__(self, name):
        member = getattr(self._inner, name)
        if not inspect.ismethod(member):
            return member

        def call(*args, **kwargs):
            value = member(*args, **kwargs)
            if inspect.iscoroutine(value):
                value = self._loop.run_until_complete(value)
            return Awaited(value, self._loop) if hasattr(value, "__aenter__") else value

        return call

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self.__getattr__("__anext__")()
        except StopAsyncIteration:
            raise StopIteration from None

    def __enter__(self):
        return self.__getattr__("__aenter__")()

    def __exit__(self, *exception):
        self.__getattr__("__aexit__")(*exception)


@pytest.fixture(scope="session")
def address(tmp_path_factory):
    """A server of every vector's model, with messages so small that inputs and states are cut."""
    folder = tmp_path_factory.mktemp("server")
    with serve_vectors(folder, vectors.NAMES, max_message_bytes=48 << 10) as address:
        yield address


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A random language model with 256 tokens, none of which ends a text."""
    folder = tmp_path_factory.mktemp("checkpoints") / "lm"
    return write_random_checkpoint(folder, "--vocabulary-size=256")


@pytest.fixture(scope="session")
def lm_address(checkpoint, tmp_path_factory):
    """A response holds at most 32 tokens, so a stream that is cut after one is still unfinished."""
    config = write_config(
        tmp_path_factory.mktemp("server"),
        [language_model(checkpoint)],
        max_message_bytes=16 << 10,
        max_unsent_tokens=32,
        max_generate_tokens=MOST_GENERATE_TOKENS,
    )
    with serve("--config", config) as address:
        yield address


@pytest.fixture(autouse=True)
def state_home(tmp_path, monkeypatch):
    """Keeps what `rondo-chat` remembers out of the user's home."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state-home"))


@pytest.fixture(params=["plain", "asyncio"])
def connect(request):
    with closing(asyncio.new_event_loop()) as loop, ExitStack() as clients:

        def connect(address, credentials=None, **policy):
            retry = rondo.RetryPolicy(**policy)
            if request.param == "plain":
                return clients.enter_context(rondo.Client(address, retry, credentials=credentials))
            inner = rondo.AsyncClient(address, retry, credentials=credentials)
            return clients.enter_context(Awaited(inner, loop))

        yield connect


@pytest.fixture
def client(connect, address):
    return connect(address)


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def proxy(address):
    with closing(Proxy(address)) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def decoded(address):
    """The output of `kda` from a zero state, one undisturbed token at a time."""
    with rondo.Client(address) as client, client.open("kda") as session:
        return session.append(vectors.tokens(0, 83), split=[1])["output"]
