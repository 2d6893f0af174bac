"""The calls that begin a session, or that are about many or none."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from rondo._arrays import Array, ArrayT
from rondo._connection import Connection
from rondo._controls import Controls, request_of, top_tokens_of
from rondo._credentials import Credentials, FilePath
from rondo._generation import AsyncGeneration, SessionlessGeneration
from rondo._info import ModelInfo, ServerInfo, SessionInfo
from rondo._message import Message, Result, SharedStep, Step, pieces_of, shared_pieces_of
from rondo._pipeline import AsyncPipeline
from rondo._retry import RetryPolicy
from rondo._session import AsyncSession
from rondo._shared import Region, SharedBatchBase
from rondo._snapshots import Snapshot, pack_state, upload
from rondo._tokens import TokenIds, check_token_ids
from rondo._tracker import Tracker, new_id
from rondo._waiter import AsyncioWaiter, Waiter

if TYPE_CHECKING:
    from typing_extensions import Unpack


class AsyncSharedBatch(SharedBatchBase):
    """`SharedBatch` for asyncio."""

    def __init__(self, connection: Connection, region: Region) -> None:
        super().__init__(region)
        self._connection = connection

    async def __aenter__(self) -> "AsyncSharedBatch":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Makes the server let go of the memory. The tensors stay valid."""
        await self._connection.unregister_region(self._region.name)


class AsyncClient:
    """`Client` for asyncio. Any number of tasks may share it."""

    _waiter: ClassVar[Waiter] = AsyncioWaiter()

    def __init__(
        self,
        address: str,
        retry: RetryPolicy | None = None,
        *,
        credentials: Credentials | None = None,
    ) -> None:
        self._connection = Connection(
            address, credentials or Credentials(), retry or RetryPolicy(), self._waiter
        )

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def wait_until_ready(self, timeout: float) -> None:
        """Returns as soon as the server is serving, or raises after `timeout` seconds."""
        await self._connection.wait_until_ready(timeout)

    async def info(self) -> ServerInfo:
        """Lists the server's models and limits."""
        return await self._connection.list_models()

    async def sessions(self, model: str | None = None) -> list[SessionInfo]:
        """Lists the caller's live sessions, of one model or of all."""
        return await self._connection.list_sessions(model or "")

    async def open(
        self, model: str | ModelInfo | None = None, id: str | None = None
    ) -> AsyncSession:
        """Creates a session with a zero state: by default of the only model, under a random id."""
        tracker = Tracker(await self._find(model), new_id() if id is None else id)
        session = AsyncSession(self._connection, tracker, created=True)
        await session.rewind(0)  # The first append opens a session, and this one does nothing else.
        return session

    async def generate(
        self,
        prompt: TokenIds,
        *,
        model: str | ModelInfo | None = None,
        max_tokens: int | None = None,
        prompt_top_tokens: int | None = None,
        should_stop: Callable[[], bool] | None = None,
        **controls: "Unpack[Controls]",
    ) -> AsyncGeneration:
        """Generates without a session: from nothing, and leaving nothing behind.

        Args:
            prompt: The whole of it. The server's prefix cache spares what it has seen before.
            model: By default the server's only language model.
            max_tokens: By default the model's `max_generate_tokens`.
            prompt_top_tokens: If set, reports the prompt's log-probabilities, with this many of the
                likeliest tokens at each place.
            should_stop: Asked before each wait for tokens. True closes the generation.
            controls: As for `Session.generate`.
        """
        if model is None:
            model = (await self.info()).language_model()
        model = await self._find(model)
        limit = model.max_generate_tokens if max_tokens is None else max_tokens
        request = request_of(model, limit, controls)
        request.prompt.extend(check_token_ids(model, prompt).tolist())
        if prompt_top_tokens is not None:
            request.prompt_top_tokens = top_tokens_of("prompt_top_tokens", prompt_top_tokens)
        generation = SessionlessGeneration(self._connection, model, request, should_stop)
        await generation._start()
        return generation

    async def resume(self, model: str | ModelInfo, id: str) -> AsyncSession:
        """Goes on from a live session's committed position. A `with` block leaves it open."""
        model = await self._find(model)
        at = await self._connection.get_session(model.name, id)
        tracker = Tracker(model, id, at.epoch, at.position)
        return AsyncSession(self._connection, tracker, created=False)

    async def close_session(self, model: str | ModelInfo, id: str) -> None:
        """Ends whichever session has this id, even one that is lost and so cannot be resumed."""
        name = model if isinstance(model, str) else model.name
        await self._connection.close_session(name, id, epoch=0)

    async def import_state(
        self, model: str | ModelInfo, state: Mapping[str, Array] | Array, *, id: str | None = None
    ) -> AsyncSession:
        """Creates a session at position 0 from fp32 tensors. A lone array is `state`."""
        model = await self._find(model)
        named = state if isinstance(state, Mapping) else {"state": state}
        session = await self.import_snapshot(model, pack_state(model, named), id=id)
        session._tracker.history.feed(named.values())
        return session

    async def import_snapshot(
        self,
        model: str | ModelInfo,
        snapshot: Snapshot | FilePath,
        *,
        id: str | None = None,
        show_progress: bool = False,
    ) -> AsyncSession:
        """Creates a session from a snapshot, or streams one from a file."""
        server = await self.info()
        model = server.model(model) if isinstance(model, str) else model
        id = new_id() if id is None else id
        at = await upload(
            self._connection,
            model.name,
            id,
            snapshot,
            max_message_bytes=server.max_message_bytes,
            show_progress=show_progress,
        )
        tracker = Tracker(model, id, at.epoch, at.position)
        return AsyncSession(self._connection, tracker, created=True)

    async def append_all(self, steps: Iterable[Step[ArrayT]]) -> list[Result[ArrayT]]:
        """Steps many sessions in one message, and returns one result for each step.

        A step that rewinds must be its session's last in the message: any after it are refused.
        """
        return await self._append(Message(pieces_of(steps), sender=object()))

    async def share(
        self,
        model: str | ModelInfo,
        max_tokens: int,
        *,
        device: object = None,
        name: str | None = None,
    ) -> AsyncSharedBatch:
        """Makes the tensors of one message in memory that a server on this host can reach.

        Args:
            model: An operator or a layer.
            max_tokens: Over all the steps of a message.
            device: A PyTorch device, such as "cuda". By default the tensors are NumPy arrays.
            name: Replaces an earlier batch of that name, such as one that a crash left behind.
        """
        region = Region(await self._find(model), max_tokens, name or new_id(), device)
        with region.allocate() as request:
            await self._connection.register_region(request)
        return AsyncSharedBatch(self._connection, region)

    async def append_shared(
        self, batch: SharedBatchBase, steps: Iterable[SharedStep]
    ) -> list[Result[Any]]:
        """`append_all`, where the steps take their inputs from the batch's rows, in order."""
        return await self._append(
            Message(shared_pieces_of(batch._region, steps), object(), batch._region)
        )

    def pipeline(self) -> AsyncPipeline:
        """Makes a pipeline, whose first message starts its stream."""
        return AsyncPipeline(self._connection)

    async def close(self) -> None:
        """Ends the connection. Its sessions stay open on the server."""
        self._connection.channel.close()

    async def _find(self, model: str | ModelInfo | None) -> ModelInfo:
        return model if isinstance(model, ModelInfo) else (await self.info()).model(model)

    async def _append(self, message: Message) -> list[Result[Any]]:
        try:
            outcomes = await self._connection.append(message)
        except BaseException:
            message.abandon()
            raise
        return message.settle(outcomes)
