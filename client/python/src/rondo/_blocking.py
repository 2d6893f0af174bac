"""The plain client. Each method is derived from the asyncio one, with its types and docstring."""

import functools
import operator
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeAlias, TypeVar, overload

from rondo._client import AsyncClient, AsyncSharedBatch
from rondo._credentials import Credentials
from rondo._generation import AsyncGeneration, GenerationBase
from rondo._pipeline import AsyncPipeline
from rondo._retry import RetryPolicy
from rondo._session import AsyncSession
from rondo._shared import SharedBatchBase
from rondo._tracker import SessionBase
from rondo._waiter import BlockingWaiter, run

if TYPE_CHECKING:
    from typing_extensions import Self

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Method: TypeAlias = Callable[Concatenate[Any, _P], _R]
_AsyncMethod: TypeAlias = Callable[Concatenate[Any, _P], Coroutine[Any, Any, _R]]


@overload
def _blocking(method: "_AsyncMethod[_P, AsyncGeneration]") -> "_Method[_P, Generation]": ...
@overload
def _blocking(method: "_AsyncMethod[_P, AsyncSession]") -> "_Method[_P, Session]": ...
@overload
def _blocking(method: "_AsyncMethod[_P, AsyncSharedBatch]") -> "_Method[_P, SharedBatch]": ...
@overload
def _blocking(method: "_AsyncMethod[_P, _R]") -> "_Method[_P, _R]": ...
def _blocking(method: Callable[..., Coroutine[Any, Any, object]]) -> Callable[..., object]:
    """Runs the method to its end on the wrapped object, and wraps an asyncio object in turn."""

    @functools.wraps(method)
    def call(self: "_Wrapper", /, *args: object, **kwargs: object) -> object:
        match run(method(self._inner, *args, **kwargs)):
            case AsyncGeneration() as generation:
                return Generation(generation)
            case AsyncSession() as session:
                return Session(session)
            case AsyncSharedBatch() as batch:
                return SharedBatch(batch)
            case result:
                return result

    return call


class _Wrapper:
    _inner: AsyncClient | AsyncGeneration | AsyncPipeline | AsyncSession | AsyncSharedBatch

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        run(self._inner.__aexit__())


class Generation(GenerationBase, _Wrapper):
    """An iterator of token ids, each given once however often its stream must be resumed.

    It holds any session until it is read to the end or closed, which `with` does. If the server
    stays out of reach it raises, and can then still go on or be closed.
    """

    _inner: AsyncGeneration

    def __init__(self, inner: AsyncGeneration) -> None:
        self._inner = inner

    def __iter__(self) -> "Generation":
        return self

    def __next__(self) -> int:
        try:
            return run(self._inner.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    close = _blocking(AsyncGeneration.close)


for _name in GenerationBase.__annotations__:
    setattr(Generation, _name, property(operator.attrgetter(f"_inner.{_name}")))


class Session(SessionBase, _Wrapper):
    """One state on the server. Threads may fork it together, but only one may move it at a time.

    `with` closes it, unless it came from `Client.resume`.
    """

    def __init__(self, inner: AsyncSession) -> None:
        super().__init__(inner._tracker)
        self._inner = inner

    append = _blocking(AsyncSession.append)
    append_tokens = _blocking(AsyncSession.append_tokens)
    generate = _blocking(AsyncSession.generate)
    stop_generating = _blocking(AsyncSession.stop_generating)
    latest_generation = _blocking(AsyncSession.latest_generation)
    rewind = _blocking(AsyncSession.rewind)
    info = _blocking(AsyncSession.info)
    fork = _blocking(AsyncSession.fork)
    save = _blocking(AsyncSession.save)
    keep = _blocking(AsyncSession.keep)
    export = _blocking(AsyncSession.export)
    export_to = _blocking(AsyncSession.export_to)
    close = _blocking(AsyncSession.close)


class SharedBatch(SharedBatchBase, _Wrapper):
    """Tensors in memory that the server shares, for one message at a time. `with` closes it."""

    def __init__(self, inner: AsyncSharedBatch) -> None:
        super().__init__(inner._region)
        self._inner = inner

    close = _blocking(AsyncSharedBatch.close)


class Pipeline(_Wrapper):
    """Sends messages on a stream ahead of their results, for one thread at a time.

    It retries as the client does, and replaces a broken stream. When a step fails for good, those
    sent behind it for the same session fail too, and the next one goes on from the session's
    position. A message that is refused as a whole fails all that were sent behind it.
    """

    _inner: AsyncPipeline

    def __init__(self, inner: AsyncPipeline) -> None:
        self._inner = inner

    @property
    def pending(self) -> int:
        """See `AsyncPipeline.pending`."""
        return self._inner.pending

    send = _blocking(AsyncPipeline.send)
    send_shared = _blocking(AsyncPipeline.send_shared)
    receive = _blocking(AsyncPipeline.receive)
    close = _blocking(AsyncPipeline.close)


class _BlockingClient(AsyncClient):
    _waiter = BlockingWaiter()


class Client(_Wrapper):
    """A connection to the server at HOST:PORT. Any number of threads may share it.

    It connects on first use and after a break, and repeats what fails transiently.
    """

    _inner: AsyncClient

    def __init__(
        self,
        address: str,
        retry: RetryPolicy | None = None,
        *,
        credentials: Credentials | None = None,
    ) -> None:
        self._inner = _BlockingClient(address, retry, credentials=credentials)

    def pipeline(self) -> Pipeline:
        """See `AsyncClient.pipeline`."""
        return Pipeline(self._inner.pipeline())

    wait_until_ready = _blocking(AsyncClient.wait_until_ready)
    info = _blocking(AsyncClient.info)
    sessions = _blocking(AsyncClient.sessions)
    open = _blocking(AsyncClient.open)
    generate = _blocking(AsyncClient.generate)
    resume = _blocking(AsyncClient.resume)
    close_session = _blocking(AsyncClient.close_session)
    import_state = _blocking(AsyncClient.import_state)
    import_snapshot = _blocking(AsyncClient.import_snapshot)
    append_all = _blocking(AsyncClient.append_all)
    share = _blocking(AsyncClient.share)
    append_shared = _blocking(AsyncClient.append_shared)
    close = _blocking(AsyncClient.close)
