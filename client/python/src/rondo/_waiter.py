"""The one difference between the plain client and the asyncio client: how they wait.

Everything above this module is written once, as coroutines. With a `BlockingWaiter` they never
suspend, so `run` takes them to their end with no event loop.
"""

import asyncio
import concurrent.futures
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future, InvalidStateError
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from rondo._wire import Metadata

T = TypeVar("T")


class Method(Protocol[T]):
    """A gRPC method that has one response."""

    def __call__(self, request: object, timeout: float, metadata: Metadata, /) -> T: ...

    def future(self, request: object, timeout: float, metadata: Metadata, /) -> Future[T]: ...


class Work(Protocol):
    """A future, or a gRPC call."""

    def add_done_callback(self, fn: Callable[[Any], None], /) -> None: ...


class Waiter(Protocol):
    async def sleep(self, seconds: float) -> None: ...

    async def call(
        self, method: Method[T], request: object, timeout: float, metadata: Metadata
    ) -> T: ...

    async def block(self, work: Callable[[], T], executor: Executor | None = None) -> T:
        """Runs work that blocks. Under asyncio it goes to the executor, or to the loop's own."""

    async def wait(self, future: Future[T], timeout: float) -> None:
        """Returns when the future is done or the time is up."""


class BlockingWaiter:
    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def call(
        self, method: Method[T], request: object, timeout: float, metadata: Metadata
    ) -> T:
        return method(request, timeout, metadata)

    async def block(self, work: Callable[[], T], executor: Executor | None = None) -> T:
        return work()

    async def wait(self, future: Future[T], timeout: float) -> None:
        concurrent.futures.wait([future], timeout)


class AsyncioWaiter:
    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def call(
        self, method: Method[T], request: object, timeout: float, metadata: Metadata
    ) -> T:
        call = method.future(request, timeout, metadata)
        try:
            await asyncio.wrap_future(ending_of(call))
            return call.result()
        finally:
            call.cancel()

    async def block(self, work: Callable[[], T], executor: Executor | None = None) -> T:
        return await asyncio.get_running_loop().run_in_executor(executor, work)

    async def wait(self, future: Future[T], timeout: float) -> None:
        done = asyncio.wrap_future(future)
        try:
            await asyncio.wait([done], timeout=timeout)
        finally:
            done.cancel()


def ending_of(*works: Work) -> Future[None]:
    """A future that is done as soon as any of these is, and that nothing else can end."""
    ending: Future[None] = Future()
    ending.set_running_or_notify_cancel()

    def end(_: object) -> None:
        with suppress(InvalidStateError):
            ending.set_result(None)

    for work in works:
        work.add_done_callback(end)
    return ending


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that waits only through a `BlockingWaiter`."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a blocking call was suspended")
