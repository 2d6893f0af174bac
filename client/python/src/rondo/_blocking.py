"""The plain client: the asyncio classes, made to wait by blocking."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rondo._arrays import Array, ArrayT
from rondo._client import AsyncClient
from rondo._info import ModelInfo, ServerInfo, SessionInfo, Snapshot
from rondo._ledger import SessionBase
from rondo._message import Result, Step
from rondo._pipeline import AsyncPipeline
from rondo._retry import RetryPolicy
from rondo._session import AsyncSession
from rondo._waiter import BlockingWaiter, run


class Session(SessionBase):
    """One recurrent state on the server, for one thread at a time. `with` closes it."""

    def __init__(self, inner: AsyncSession) -> None:
        super().__init__(inner._ledger)
        self._inner = inner

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def append(
        self,
        inputs: Mapping[str, ArrayT],
        *,
        split: Sequence[int] = (),
        draft: bool = False,
        rewind: int = 0,
        show_progress: bool = False,
        should_stop: Callable[[], bool] | None = None,
    ) -> dict[str, ArrayT]:
        """Appends any number of tokens, and returns their outputs as arrays of the same kind.

        Each piece is cut into messages at multiples of the model's `max_append_tokens`, and each
        message commits whole or not at all.

        Args:
            inputs: Every input of the model, by name. The first dimension counts tokens.
            split: The lengths of the pieces, the last one repeating. By default there is one.
            draft: The next append may take back any of these tokens. They must be one message.
            rewind: Takes back this many tokens of the draft, together with the first message.
            show_progress: Draws a bar on standard error, if that is a terminal.
            should_stop: Asked before each message. True raises `errors.CancelledError`.

        Raises:
            RondoError: Its `progress` holds the position reached and the outputs so far.
        """
        return run(
            self._inner.append(
                inputs,
                split=split,
                draft=draft,
                rewind=rewind,
                show_progress=show_progress,
                should_stop=should_stop,
            )
        )

    def rewind(self, tokens: int) -> None:
        """Takes back the last tokens of a draft. If that ends in doubt, it can be repeated."""
        run(self._inner.rewind(tokens))

    def info(self) -> SessionInfo:
        """Asks the server where the session is."""
        return run(self._inner.info())

    def export(self) -> Snapshot:
        """Copies the state, as it stands after the appends that the server has accepted."""
        return run(self._inner.export())

    def close(self) -> None:
        """Ends the session and frees its state. `WrongEpochError` spares a successor to its id."""
        run(self._inner.close())


class Pipeline:
    """Sends messages on a stream ahead of their results, for one thread at a time.

    It retries as the client does, and replaces a broken stream. When a step fails for good, those
    sent behind it for the same session fail too, and the next one goes on from the session's
    position. A message that is refused as a whole fails all that were sent behind it.
    """

    def __init__(self, inner: AsyncPipeline) -> None:
        self._inner = inner

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pending(self) -> int:
        """How many messages have been sent and not yet received. The caller must bound this."""
        return self._inner.pending

    def send(self, steps: Iterable[Step[Any]]) -> None:
        """Copies the steps into one message. It waits only for a rewind of these sessions."""
        run(self._inner.send(steps))

    def receive(self) -> list[Result[Any]]:
        """Waits for the oldest message, and returns one result for each of its steps."""
        return run(self._inner.receive())

    def close(self) -> None:
        """Ends the stream, which leaves the pending messages in doubt."""
        run(self._inner.close())


class _BlockingClient(AsyncClient):
    _waiter = BlockingWaiter()


class Client:
    """A plaintext connection to the server at HOST:PORT. Any number of threads may share it.

    It connects on first use and after a break, and repeats what fails transiently.
    """

    def __init__(self, address: str, retry: RetryPolicy | None = None) -> None:
        self._inner = _BlockingClient(address, retry)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait_until_ready(self, timeout: float) -> None:
        """Returns as soon as the server is serving, or raises after `timeout` seconds."""
        run(self._inner.wait_until_ready(timeout))

    def info(self) -> ServerInfo:
        """Lists the server's models and limits."""
        return run(self._inner.info())

    def open(self, model: str | ModelInfo, id: str | None = None) -> Session:
        """Creates a session with a zero state, by default under a random id."""
        return Session(run(self._inner.open(model, id)))

    def resume(self, model: str | ModelInfo, id: str) -> Session:
        """Goes on from a live session's committed position."""
        return Session(run(self._inner.resume(model, id)))

    def import_state(
        self, model: str | ModelInfo, state: Array, *, position: int = 0, id: str | None = None
    ) -> Session:
        """Creates a session from an fp32 state, by default under a random id."""
        return Session(run(self._inner.import_state(model, state, position=position, id=id)))

    def append_all(self, steps: Iterable[Step[ArrayT]]) -> list[Result[ArrayT]]:
        """Steps many sessions in one message, and returns one result for each step.

        A step that rewinds must be its session's last in the message: any after it are refused.
        """
        return run(self._inner.append_all(steps))

    def pipeline(self) -> Pipeline:
        """Makes a pipeline, whose first message starts its stream."""
        return Pipeline(self._inner.pipeline())

    def close(self) -> None:
        """Ends the connection. Its sessions stay open on the server."""
        run(self._inner.close())
