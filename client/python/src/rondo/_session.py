"""The calls on one session."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from tqdm import tqdm

from rondo._arrays import ArrayT
from rondo._connection import Connection
from rondo._info import SessionInfo, Snapshot
from rondo._ledger import Ledger, SessionBase
from rondo._message import Message, Piece
from rondo._tokens import Tokens
from rondo.errors import BadRequestError, CancelledError, Progress, ReplyLostError, RondoError
from rondo.v1 import rondo_pb2 as pb


class AsyncSession(SessionBase):
    """`Session` for asyncio. Cancelling an append leaves its current message in doubt."""

    def __init__(self, connection: Connection, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._connection = connection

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
        tokens: Tokens | None = None
        results: list[pb.AppendResult] = []
        done = 0
        try:
            tokens = Tokens(self.model, inputs)
            spans = tokens.cut(split)
            if draft and len(spans) > 1:
                raise BadRequestError(
                    f"a draft is one message of at most {self.model.max_draft_tokens} tokens, "
                    f"but these {tokens.count} would be cut into {len(spans)}"
                )
            with _progress_bar(tokens.count, show_progress) as advance:
                for span in spans:
                    if should_stop and should_stop():
                        raise CancelledError("stopped on request")
                    take_back = 0 if results else rewind
                    piece = Piece(self._ledger, tokens, span, draft=draft, rewind=take_back)
                    results.append(await self._commit(piece))
                    advance(span.stop - done)
                    done = span.stop
        except RondoError as error:
            error.progress = Progress(self.position, done, tokens.decode(results) if tokens else {})
            raise
        return tokens.decode(results)

    async def rewind(self, tokens: int) -> None:
        """See `Session.rewind`."""
        # An append rather than the Rewind call, because its result gives the new epoch even if the
        # first reply was lost and is no longer saved. With no outputs, nothing else was lost.
        with suppress(ReplyLostError):
            await self.append({}, rewind=tokens)

    async def info(self) -> SessionInfo:
        """See `Session.info`."""
        return await self._connection.get_session(self.model.name, self.id)

    async def export(self) -> Snapshot:
        """See `Session.export`."""
        return await self._connection.export_session(self.model.name, self.id)

    async def close(self) -> None:
        """See `Session.close`."""
        await self._connection.close_session(self.model.name, self.id, self.epoch)

    async def _commit(self, piece: Piece) -> pb.AppendResult:
        message = Message([piece], sender=piece)
        try:
            [outcome] = await self._connection.append(message.appends)
        except BaseException:
            message.abandon()
            raise
        message.settle([outcome])
        if isinstance(outcome, RondoError):
            raise outcome
        return outcome


@contextmanager
def _progress_bar(tokens: int, wanted: bool) -> Iterator[Callable[[int], object]]:
    if not wanted:  # Even a disabled bar starts a thread.
        yield lambda _: None
        return
    with tqdm(total=tokens, unit="token", disable=None) as bar:  # None: only on a terminal.
        yield bar.update
