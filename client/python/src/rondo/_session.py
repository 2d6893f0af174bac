"""The calls on one session."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rondo import _snapshots
from rondo._arrays import ArrayT
from rondo._connection import Connection
from rondo._controls import Controls, needs_whole_prompt, request_of
from rondo._credentials import FilePath
from rondo._exclusive import CLAIMS_LOCK
from rondo._generation import AsyncGeneration, SessionGeneration
from rondo._info import GenerationInfo, SessionInfo, generation_info
from rondo._message import Message, Piece, piece_of
from rondo._progress import progress_bar
from rondo._snapshots import Snapshot
from rondo._tokens import Readout, TokenIds, Tokens, check_context, check_token_ids, cut_messages
from rondo._tracker import SessionBase, Tracker, new_id
from rondo.errors import (
    BadRequestError,
    CancelledError,
    NotFiniteError,
    Progress,
    ReplyLostError,
    RondoError,
)
from rondo.v1 import rondo_pb2 as pb

if TYPE_CHECKING:
    from typing_extensions import Unpack


class AsyncSession(SessionBase):
    """`Session` for asyncio. Cancelling an append leaves its current message in doubt."""

    def __init__(self, connection: Connection, tracker: Tracker, *, created: bool) -> None:
        super().__init__(tracker)
        self._connection = connection
        self._created = created
        self._cached_tokens = 0  # Over all of this object's appends.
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
        """Appends any number of tokens, and returns their outputs as arrays of the same kind.

        Each piece is cut into messages of at most the model's `max_append_tokens`, and each
        message commits whole or not at all.

        Args:
            inputs: Every input of the model, by name. The first dimension counts tokens.
            split: The lengths of the pieces, the last one repeating. By default there is one.
            draft: The next append may take back any of these tokens. They must be one message.
            rewind: Takes back this many tokens of the draft, together with the first message.
            show_progress: Shows a bar on standard error, if that is a terminal.
            should_stop: Asked before each message. True raises `errors.CancelledError`.

        Raises:
            RondoError: Its `progress` holds the position reached and the outputs so far.
        """
        with self._tracker.held() as sender:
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
        """`append` for a language model. Returns the `readout`, if any, under its own name.

        The logits are those of the token that would come next. The others have a row a token.
        """
        inputs = {"token_ids": token_ids}
        with self._tracker.held() as sender:
            return await self._append(
                sender, inputs, readout, split, draft, rewind, show_progress, should_stop
            )

    async def generate(
        self,
        prompt: TokenIds = (),
        *,
        max_tokens: int,
        show_progress: bool = False,
        should_stop: Callable[[], bool] | None = None,
        **controls: "Unpack[Controls]",
    ) -> AsyncGeneration:
        """Appends a prompt of any length, starts to sample tokens, and returns with the first.

        Args:
            prompt: Only what is new. It may be empty, except at position 0.
            max_tokens: At most the model's `max_generate_tokens`.
            show_progress: Shows a bar for a prompt that takes several messages.
            should_stop: Asked as in `append` during the prompt, and then before each wait for
                tokens. True closes the generation, which still yields all that were sampled.
            controls: The sampling, the stops and the grammar: see `Controls`.
        """
        ids = check_token_ids(self.model, prompt)
        request = request_of(self.model, max_tokens, controls)
        # The prompt is cut as an append's would be, and its last piece goes with the generation.
        *_, last = cut_messages(self.model, 0, len(ids))
        if needs_whole_prompt(self.model, request):
            last = slice(0, len(ids))
        with self._tracker.held() as sender:
            start, cached_before = self.position, self._cached_tokens
            try:
                if last.start:
                    check_context(self.model, start, len(ids) + 1)  # With the first one sampled.
                    ahead = {"token_ids": ids[: last.start]}
                    await self._append(
                        sender, ahead, None, (), False, 0, show_progress, should_stop
                    )
                request.session = self.id
                request.epoch, request.position = self.epoch, self.position
                request.prompt.extend(ids[last].tolist())
                content = request.SerializeToString(deterministic=True)
                request.request_id = self._tracker.request_id(content)
                generation = SessionGeneration(
                    self._connection, self._tracker, request, should_stop, lambda: self.append({})
                )
                generation.cached_tokens = self._cached_tokens - cached_before
                await generation._start()
            except RondoError as error:
                error.progress = Progress(self.position, self.position - start, {})
                raise
        return generation

    async def stop_generating(self) -> list[int]:
        """Closes the generation that holds the session, if any, and returns all of its tokens."""
        generation = self._tracker.generation
        if not isinstance(generation, AsyncGeneration):
            return []
        await generation.close()
        return generation.token_ids

    async def latest_generation(self) -> GenerationInfo | None:
        """The tokens that the session sampled last, whoever asked for them."""
        latest = await self._connection.get_generation(self.model.name, self.id)
        return generation_info(latest.generation) if latest.HasField("generation") else None

    async def rewind(self, tokens: int) -> None:
        """Takes back the last tokens of a draft. If that ends in doubt, it can be repeated."""
        # An append rather than the Rewind call, because its result gives the new epoch even if the
        # first reply was lost and is no longer saved.
        await self.append({}, rewind=tokens)

    async def info(self) -> SessionInfo:
        """Asks the server where the session is."""
        return await self._connection.get_session(self.model.name, self.id)

    async def fork(self, id: str | None = None) -> "AsyncSession":
        """Creates a session from a copy of the state. If that ends in doubt, it can be repeated."""
        with CLAIMS_LOCK:
            self._tracker.check_free()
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
            if not isinstance(failure, RondoError) or failure.undecided:
                with CLAIMS_LOCK:
                    self._forks_in_doubt.setdefault(place, []).append(request)
            raise
        child = Tracker(self.model, request.child, at.epoch, at.position)
        child.history.is_recorded = self._tracker.history.is_recorded
        return AsyncSession(self._connection, child, created=True)

    async def save(self) -> None:
        """Returns once no crash of the server can take the session back past its position."""
        await self._connection.save_session(self.model.name, self.id, self.epoch)

    async def keep(self, keep: bool = True) -> None:
        """Exempts the session from expiry, or ends the exemption."""
        await self._connection.keep_session(self.model.name, self.id, self.epoch, keep)

    async def export(self) -> Snapshot:
        """Copies the state, as it stands after the appends that the server has accepted."""
        return await _snapshots.export(self._connection, self.model.name, self.id)

    async def export_to(self, path: FilePath) -> int:
        """Streams a snapshot to a file, which it replaces atomically. Returns its position."""
        return await _snapshots.export_to(self._connection, self.model.name, self.id, path)

    async def close(self) -> None:
        """Ends the session and frees its state. `WrongEpochError` spares a successor to its id."""
        if isinstance(generation := self._tracker.generation, AsyncGeneration):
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
            tokens = Tokens(self.model, inputs, readout, self._tracker.history)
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
                    piece = piece_of(self._tracker, tokens, span, draft=draft, rewind=take_back)
                    before = self.epoch, self.position
                    try:
                        results.append(await self._commit(piece, sender))
                    except NotFiniteError:
                        if (self.epoch, self.position) != before:
                            done = span.stop
                        raise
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
        self._cached_tokens += outcome.cached_tokens
        return outcome
