"""The calls on one session."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rondo import _snapshots
from rondo._arrays import ArrayT
from rondo._connection import Connection
from rondo._credentials import FilePath
from rondo._generation import AsyncGeneration, settings
from rondo._info import GenerationInfo, SessionInfo, generation_info
from rondo._ledger import Ledger, SessionBase, new_id
from rondo._message import Message, Piece, piece_of
from rondo._progress import progress_bar
from rondo._retry import leaves_doubt
from rondo._snapshots import Snapshot
from rondo._tokens import Readout, TokenIds, Tokens, check_token_ids
from rondo.errors import BadRequestError, CancelledError, Progress, ReplyLostError, RondoError
from rondo.v1 import rondo_pb2 as pb


class AsyncSession(SessionBase):
    """`Session` for asyncio. Cancelling an append leaves its current message in doubt."""

    def __init__(self, connection: Connection, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._connection = connection
        # Chosen ahead, so that a call that is repeated in doubt is the same request.
        self._seed = secrets.randbits(64)
        self._next_fork = new_id()

    async def __aenter__(self) -> "AsyncSession":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def append(
        self,
        inputs: Mapping[str, ArrayT],
        *,
        split: Sequence[int] = (),
        draft: bool = False,
        rewind: int = 0,
        show_progress: bool = False,
        should_stop: Callable[[], bool] | None = None,
    ) -> dict[str, ArrayT]:
        """See `Session.append`."""
        return await self._append(inputs, None, split, draft, rewind, show_progress, should_stop)

    async def append_tokens(
        self,
        token_ids: TokenIds,
        *,
        readout: Readout | None = None,
        split: Sequence[int] = (),
        draft: bool = False,
        rewind: int = 0,
        show_progress: bool = False,
        should_stop: Callable[[], bool] | None = None,
    ) -> dict[str, Any]:
        """See `Session.append_tokens`."""
        inputs = {"token_ids": token_ids}
        return await self._append(inputs, readout, split, draft, rewind, show_progress, should_stop)

    async def generate(
        self,
        prompt: TokenIds = (),
        *,
        max_tokens: int,
        temperature: float = 0,
        top_k: int = 0,
        top_p: float = 1,
        seed: int | None = None,
        stop_token_ids: TokenIds = (),
        show_progress: bool = False,
        should_stop: Callable[[], bool] | None = None,
    ) -> AsyncGeneration:
        """See `Session.generate`."""
        ids = check_token_ids(self.model, prompt)
        request = settings(
            self.model,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=self._seed if seed is None else seed,
            stop_token_ids=stop_token_ids,
        )
        # The prompt is cut as an append's would be, and its last piece goes with the generation.
        longest = self.model.max_append_tokens
        if ahead := max(len(ids) - 1, 0) // longest * longest:
            await self.append_tokens(
                ids[:ahead], show_progress=show_progress, should_stop=should_stop
            )
        request.model, request.session = self.model.name, self.id
        request.epoch, request.position = self.epoch, self.position
        request.prompt.extend(ids[ahead:].tolist())
        request.request_id = self._ledger.request_id(request.SerializeToString())
        generation = AsyncGeneration(
            self._connection, self._ledger, request, should_stop, lambda: self.append({})
        )
        await generation._start()
        return generation

    async def stop_generating(self) -> list[int]:
        """See `Session.stop_generating`."""
        generation = self._ledger.generation
        if not isinstance(generation, AsyncGeneration):
            return []
        await generation.close()
        return generation.token_ids

    async def latest_generation(self) -> GenerationInfo | None:
        """See `Session.latest_generation`."""
        latest = await self._connection.get_generation(self.model.name, self.id)
        return generation_info(latest.generation) if latest.HasField("generation") else None

    async def rewind(self, tokens: int) -> None:
        """See `Session.rewind`."""
        # An append rather than the Rewind call, because its result gives the new epoch even if the
        # first reply was lost and is no longer saved. With no outputs, nothing else was lost.
        with suppress(ReplyLostError):
            await self.append({}, rewind=tokens)

    async def info(self) -> SessionInfo:
        """See `Session.info`."""
        return await self._connection.get_session(self.model.name, self.id)

    async def fork(self, id: str | None = None) -> "AsyncSession":
        """See `Session.fork`."""
        self._ledger.claim(object())
        child = self._next_fork if id is None else id
        request = pb.ForkSessionRequest(
            model=self.model.name,
            session=self.id,
            epoch=self.epoch,
            position=self.position,
            request_id=self._ledger.request_id(self._next_fork, child),
            child=child,
        )
        # Taken before the wait, so that tasks may fork one parent at the same time.
        fork, self._next_fork = self._next_fork, new_id()
        try:
            at = await self._connection.fork_session(request)
        except BaseException as failure:
            if not isinstance(failure, RondoError) or leaves_doubt(failure):
                self._next_fork = fork
            raise
        return AsyncSession(self._connection, Ledger(self.model, child, at.epoch, at.position))

    async def save(self) -> None:
        """See `Session.save`."""
        await self._connection.save_session(self.model.name, self.id, self.epoch)

    async def keep(self, keep: bool = True) -> None:
        """See `Session.keep`."""
        await self._connection.keep_session(self.model.name, self.id, self.epoch, keep)

    async def export(self) -> Snapshot:
        """See `Session.export`."""
        return await _snapshots.export(self._connection, self.model.name, self.id)

    async def export_to(self, path: FilePath) -> int:
        """See `Session.export_to`."""
        return await _snapshots.export_to(self._connection, self.model.name, self.id, path)

    async def close(self) -> None:
        """See `Session.close`."""
        if isinstance(self._ledger.generation, AsyncGeneration):
            self._ledger.generation._end()
        await self._connection.close_session(self.model.name, self.id, self.epoch)

    async def _append(
        self,
        inputs: Mapping[str, Any],
        readout: Readout | None,
        split: Sequence[int],
        draft: bool,
        rewind: int,
        show_progress: bool,
        should_stop: Callable[[], bool] | None,
    ) -> dict[str, Any]:
        tokens: Tokens | None = None
        results: list[pb.AppendResult] = []
        done = 0
        try:
            tokens = Tokens(self.model, inputs, readout)
            spans = tokens.cut(split)
            if draft and len(spans) > 1:
                raise BadRequestError(
                    f"a draft is one message of at most {self.model.max_draft_tokens} tokens, "
                    f"but these {tokens.count} would be cut into {len(spans)}"
                )
            with progress_bar(show_progress, tokens.count, "token") as advance:
                for span in spans:
                    if should_stop and should_stop():
                        raise CancelledError("stopped on request")
                    take_back = 0 if results else rewind
                    piece = piece_of(self._ledger, tokens, span, draft=draft, rewind=take_back)
                    results.append(await self._commit(piece))
                    advance(done := span.stop)
        except RondoError as error:
            error.progress = Progress(self.position, done, tokens.decode(results) if tokens else {})
            raise
        return tokens.decode(results)

    async def _commit(self, piece: Piece) -> pb.AppendResult:
        message = Message([piece], sender=piece)
        try:
            [outcome] = await self._connection.append(message)
        except BaseException:
            message.abandon()
            raise
        message.settle([outcome])
        if isinstance(outcome, RondoError):
            raise outcome
        return outcome
