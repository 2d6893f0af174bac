"""The calls on one session."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rondo import _snapshots
from rondo._arrays import ArrayT
from rondo._connection import Connection
from rondo._credentials import FilePath
from rondo._exclusive import BOOKKEEPING
from rondo._generation import AsyncGeneration, settings
from rondo._info import GenerationInfo, SessionInfo, generation_info
from rondo._ledger import Ledger, SessionBase, new_id
from rondo._message import Message, Piece, piece_of
from rondo._progress import progress_bar
from rondo._retry import leaves_doubt
from rondo._snapshots import Snapshot
from rondo._tokens import Readout, TokenIds, Tokens, check_context, check_token_ids, cut_messages
from rondo.errors import BadRequestError, CancelledError, Progress, ReplyLostError, RondoError
from rondo.v1 import rondo_pb2 as pb


class AsyncSession(SessionBase):
    """`Session` for asyncio. Cancelling an append leaves its current message in doubt."""

    def __init__(self, connection: Connection, ledger: Ledger, *, created: bool) -> None:
        super().__init__(ledger)
        self._connection = connection
        self._created = created
        # Chosen ahead, so that a call that is repeated in doubt is the same request.
        self._seed = secrets.randbits(64)
        # By the id that was asked for, and the parent's epoch and position.
        self._forks_in_doubt: dict[tuple[str | None, int, int], list[pb.ForkSessionRequest]] = {}

    async def __aenter__(self) -> "AsyncSession":
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._created:
            await self.close()
        else:
            await self.stop_generating()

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
        with self._ledger.held() as sender:
            return await self._append(
                sender, inputs, None, split, draft, rewind, show_progress, should_stop
            )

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
        with self._ledger.held() as sender:
            return await self._append(
                sender, inputs, readout, split, draft, rewind, show_progress, should_stop
            )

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
        ignore_eos: bool = False,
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
            ignore_eos=ignore_eos,
        )
        # The prompt is cut as an append's would be, and its last piece goes with the generation.
        *_, last = cut_messages(self.model, 0, len(ids))
        with self._ledger.held() as sender:
            start = self.position
            try:
                if last.start:
                    check_context(self.model, start, len(ids) + 1)  # With the first one drawn.
                    ahead = {"token_ids": ids[: last.start]}
                    await self._append(
                        sender, ahead, None, (), False, 0, show_progress, should_stop
                    )
                request.model, request.session = self.model.name, self.id
                request.epoch, request.position = self.epoch, self.position
                request.prompt.extend(ids[last].tolist())
                request.request_id = self._ledger.request_id(request.SerializeToString())
                generation = AsyncGeneration(
                    self._connection, self._ledger, request, should_stop, lambda: self.append({})
                )
                await generation._start()
            except RondoError as error:
                error.progress = Progress(self.position, self.position - start, {})
                raise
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
        # first reply was lost and is no longer saved.
        await self.append({}, rewind=tokens)

    async def info(self) -> SessionInfo:
        """See `Session.info`."""
        return await self._connection.get_session(self.model.name, self.id)

    async def fork(self, id: str | None = None) -> "AsyncSession":
        """See `Session.fork`."""
        with BOOKKEEPING:
            self._ledger.check_free()
            place = (id, self.epoch, self.position)
            # Each request is with one caller at a time, so no two can get the same child.
            if in_doubt := self._forks_in_doubt.get(place):
                request = in_doubt.pop()
            else:
                request = pb.ForkSessionRequest(
                    model=self.model.name,
                    session=self.id,
                    epoch=self.epoch,
                    position=self.position,
                    request_id=new_id(),
                    child=new_id() if id is None else id,
                )
        try:
            at = await self._connection.fork_session(request)
        except BaseException as failure:
            if not isinstance(failure, RondoError) or leaves_doubt(failure):
                with BOOKKEEPING:
                    self._forks_in_doubt.setdefault(place, []).append(request)
            raise
        child = Ledger(self.model, request.child, at.epoch, at.position)
        child.history.is_recorded = self._ledger.history.is_recorded
        return AsyncSession(self._connection, child, created=True)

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
        if isinstance(generation := self._ledger.generation, AsyncGeneration):
            generation._end()
        await self._connection.close_session(self.model.name, self.id, self.epoch)

    async def _append(
        self,
        sender: object,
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
            tokens = Tokens(self.model, inputs, readout, self._ledger.history)
            spans = tokens.cut(split)
            if draft and len(spans) > 1:
                raise BadRequestError(
                    f"a draft is one message of at most {self.model.max_draft_tokens} tokens, "
                    f"but these {tokens.count} would be cut into {len(spans)}"
                )
            if len(spans) > 1:
                check_context(self.model, self.position - rewind, tokens.count)
            with progress_bar(show_progress, tokens.count, "token") as advance:
                for span in spans:
                    if should_stop and should_stop():
                        raise CancelledError("stopped on request")
                    take_back = 0 if done else rewind
                    piece = piece_of(self._ledger, tokens, span, draft=draft, rewind=take_back)
                    try:
                        results.append(await self._commit(piece, sender))
                    except ReplyLostError:
                        if tokens.has_outputs(span):  # Otherwise nothing was lost.
                            done = span.stop
                            raise
                    advance(done := span.stop)
        except RondoError as error:
            error.progress = Progress(self.position, done, tokens.decode(results) if tokens else {})
            raise
        return tokens.decode(results)

    async def _commit(self, piece: Piece, sender: object) -> pb.AppendResult:
        message = Message([piece], sender)
        try:
            [outcome] = await self._connection.append(message)
        except BaseException:
            message.abandon()
            raise
        message.settle([outcome])
        if isinstance(outcome, RondoError):
            raise outcome
        return outcome
