"""The calls that begin a session, or that are about many or none."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from rondo._arrays import Array, ArrayT
from rondo._connection import Connection
from rondo._credentials import Credentials, FilePath
from rondo._info import ModelInfo, ServerInfo, SessionInfo
from rondo._ledger import Ledger, new_id
from rondo._message import Message, Result, SharedStep, Step, pieces_of, shared_pieces_of
from rondo._pipeline import AsyncPipeline
from rondo._retry import RetryPolicy
from rondo._session import AsyncSession
from rondo._shared import Region, SharedBatchBase
from rondo._snapshots import Snapshot, pack_state, upload
from rondo._waiter import AsyncioWaiter, Waiter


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
        """See `SharedBatch.close`."""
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
        """See `Client.wait_until_ready`."""
        await self._connection.wait_until_ready(timeout)

    async def info(self) -> ServerInfo:
        """See `Client.info`."""
        return await self._connection.list_models()

    async def sessions(self, model: str | None = None) -> list[SessionInfo]:
        """See `Client.sessions`."""
        return await self._connection.list_sessions(model or "")

    async def open(
        self, model: str | ModelInfo | None = None, id: str | None = None
    ) -> AsyncSession:
        """See `Client.open`."""
        ledger = Ledger(await self._find(model), new_id() if id is None else id)
        session = AsyncSession(self._connection, ledger, created=True)
        await session.rewind(0)  # The first append opens a session, and this one does nothing else.
        return session

    async def resume(self, model: str | ModelInfo, id: str) -> AsyncSession:
        """See `Client.resume`."""
        model = await self._find(model)
        at = await self._connection.get_session(model.name, id)
        ledger = Ledger(model, id, at.epoch, at.position)
        return AsyncSession(self._connection, ledger, created=False)

    async def close_session(self, model: str | ModelInfo, id: str) -> None:
        """See `Client.close_session`."""
        name = model if isinstance(model, str) else model.name
        await self._connection.close_session(name, id, epoch=0)

    async def import_state(
        self, model: str | ModelInfo, state: Mapping[str, Array] | Array, *, id: str | None = None
    ) -> AsyncSession:
        """See `Client.import_state`."""
        model = await self._find(model)
        named = state if isinstance(state, Mapping) else {"state": state}
        session = await self.import_snapshot(model, pack_state(model, named), id=id)
        session._ledger.history.feed(named.values())
        return session

    async def import_snapshot(
        self,
        model: str | ModelInfo,
        snapshot: Snapshot | FilePath,
        *,
        id: str | None = None,
        show_progress: bool = False,
    ) -> AsyncSession:
        """See `Client.import_snapshot`."""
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
        ledger = Ledger(model, id, at.epoch, at.position)
        return AsyncSession(self._connection, ledger, created=True)

    async def append_all(self, steps: Iterable[Step[ArrayT]]) -> list[Result[ArrayT]]:
        """See `Client.append_all`."""
        return await self._append(Message(pieces_of(steps), sender=object()))

    async def share(
        self,
        model: str | ModelInfo,
        max_tokens: int,
        *,
        device: object = None,
        name: str | None = None,
    ) -> AsyncSharedBatch:
        """See `Client.share`."""
        region = Region(await self._find(model), max_tokens, name or new_id(), device)
        with region.allocate() as request:
            await self._connection.register_region(request)
        return AsyncSharedBatch(self._connection, region)

    async def append_shared(
        self, batch: SharedBatchBase, steps: Iterable[SharedStep]
    ) -> list[Result[Any]]:
        """See `Client.append_shared`."""
        return await self._append(
            Message(shared_pieces_of(batch._region, steps), object(), batch._region)
        )

    def pipeline(self) -> AsyncPipeline:
        """See `Client.pipeline`."""
        return AsyncPipeline(self._connection)

    async def close(self) -> None:
        """See `Client.close`."""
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
