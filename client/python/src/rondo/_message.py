"""One message of appends, from the caller's steps to their results. It does no I/O."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Generic, TypeAlias

import grpc

from rondo._arrays import ArrayT
from rondo._autograd import refusing_backward
from rondo._exclusive import CLAIMS_LOCK
from rondo._shared import Region
from rondo._tokens import READOUTS, Readout, Tokens, timeouts_needed
from rondo._tracker import SessionBase, Tracker, count_tokens
from rondo._wire import Outcome
from rondo.errors import BadRequestError, RondoError, TransportError
from rondo.v1 import rondo_pb2 as pb

Decode: TypeAlias = Callable[[list[pb.AppendResult]], dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Step(Generic[ArrayT]):
    """Tokens for one session, few enough for one message."""

    session: SessionBase
    inputs: Mapping[str, ArrayT]
    _: KW_ONLY
    draft: bool = False
    """The session's next step may take back any of these tokens."""
    rewind: int = 0
    """First takes back this many from the end of the session's draft."""
    readout: Readout | None = None
    """What a language model gives back. Its `inputs` are `{"token_ids": ids}`."""


@dataclass(frozen=True, eq=False)
class SharedStep:
    """A `Step` whose inputs are the next so many rows of a shared batch."""

    session: SessionBase
    tokens: int = 1
    _: KW_ONLY
    draft: bool = False
    rewind: int = 0


class Result(Generic[ArrayT]):
    """What became of one step."""

    def __init__(self, decode: Decode, outcome: Outcome) -> None:
        self._decode = decode
        self._outcome = outcome

    @property
    def error(self) -> RondoError | None:
        return self._outcome if isinstance(self._outcome, RondoError) else None

    @property
    def cached_tokens(self) -> int:
        """How many of these tokens came from the prefix cache, and were not computed again."""
        return 0 if isinstance(self._outcome, RondoError) else self._outcome.cached_tokens

    @property
    def position(self) -> int | None:
        """The position just past these tokens. If the step failed, that of its error."""
        return self._outcome.position

    @property
    def replayed(self) -> bool:
        """An earlier attempt at this step did the work."""
        return not isinstance(self._outcome, RondoError) and self._outcome.replayed

    @cached_property
    def outputs(self) -> dict[str, ArrayT]:
        """Raises the step's error if it failed."""
        if isinstance(self._outcome, RondoError):
            raise self._outcome
        return self._decode([self._outcome])


class Piece:
    """A checked step, or the part of a longer input that one message carries."""

    def __init__(self, tracker: Tracker, decode: Decode, *, draft: bool, rewind: int) -> None:
        if not 0 <= operator.index(rewind) < 2**64:
            raise BadRequestError(f"cannot rewind {rewind} tokens")
        self.tracker = tracker
        self.decode = decode
        self.append = pb.SessionAppend(draft=bool(draft), rewind=operator.index(rewind))
        self.rows = slice(0, 0)  # Of a shared batch.


def piece_of(tracker: Tracker, tokens: Tokens, span: slice, *, draft: bool, rewind: int) -> Piece:
    piece = Piece(tracker, tokens.decode, draft=draft, rewind=rewind)
    piece.append.inputs.extend(tokens.encode(span))
    piece.append.readout = READOUTS[tokens.readout_of(span)]
    return piece


def pieces_of(steps: Iterable[Step[Any]]) -> list[Piece]:
    pieces = []
    for step in steps:
        tracker = step.session._tracker
        tokens = Tokens(tracker.model, step.inputs, step.readout, tracker.history)
        whole = slice(0, tokens.count)
        pieces.append(piece_of(tracker, tokens, whole, draft=step.draft, rewind=step.rewind))
    return pieces


def shared_pieces_of(region: Region, steps: Iterable[SharedStep]) -> list[Piece]:
    def shared_piece(step: SharedStep, first: int) -> Piece:
        if step.session.model.name != region.model.name or not 0 < step.tokens <= region.max_tokens:
            raise BadRequestError(
                f"the batch takes 1 to {region.max_tokens} tokens of model {region.model.name!r}, "
                f"not {step.tokens} of {step.session.model.name!r}"
            )
        rows = slice(first, first + step.tokens)
        sources = step.session._tracker.history.feed(region.inputs.values())
        piece = Piece(
            step.session._tracker,
            lambda _: {"output": refusing_backward(region.output[rows], sources)},
            draft=step.draft,
            rewind=step.rewind,
        )
        piece.rows, piece.append.shared_tokens = rows, step.tokens
        return piece

    steps = list(steps)
    return list(map(shared_piece, steps, accumulate((step.tokens for step in steps), initial=0)))


class Message:
    """Appends whose positions have been assigned. It must be settled or abandoned, once."""

    def __init__(
        self, pieces: Sequence[Piece], sender: object, region: Region | None = None
    ) -> None:
        self._pieces = pieces
        self._region = region
        self.timeouts = sum(
            timeouts_needed(p.tracker.model, count_tokens(p.append)) for p in pieces
        )
        if region:
            region.synchronize()
        with CLAIMS_LOCK:
            for piece in pieces:
                piece.tracker.check_free(sender)
            if region:
                region.claim(pieces[-1].rows.stop if pieces else 0)
            self.appends = [piece.tracker.prepare(piece.append, sender) for piece in pieces]

    def requests(self, indices: Iterable[int]) -> Iterator[pb.AppendRequest]:
        """One for those appends, unless there are gaps between their shared rows."""
        runs: list[list[Piece]] = []
        for piece in (self._pieces[i] for i in indices):
            if not runs or runs[-1][-1].rows.stop != piece.rows.start:
                runs.append([])
            runs[-1].append(piece)
        for run in runs:
            request = pb.AppendRequest(appends=[piece.append for piece in run])
            if self._region:
                self._region.name_rows(request, run[0].rows.start)
            yield request

    def settle(self, outcomes: Sequence[Outcome]) -> list[Result[Any]]:
        settled = list(zip(self._pieces, outcomes, strict=True))
        with CLAIMS_LOCK:
            for piece, outcome in settled:
                piece.tracker.settle(piece.append, outcome)
        if self._region:
            try:
                for piece, outcome in settled:
                    if not isinstance(outcome, RondoError):
                        self._region.collect(piece.rows, outcome)
            finally:
                self._region.release()
        return [Result(piece.decode, outcome) for piece, outcome in settled]

    def abandon(self) -> list[Result[Any]]:
        """Leaves every append in doubt."""
        doubt = TransportError(grpc.StatusCode.CANCELLED, "the wait for the result was given up")
        return self.settle([doubt] * len(self.appends))
