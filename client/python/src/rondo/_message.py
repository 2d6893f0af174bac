"""One message of appends, from the caller's steps to their results. It does no I/O."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Generic

import grpc

from rondo._arrays import ArrayT
from rondo._ledger import Ledger, SessionBase
from rondo._tokens import READOUTS, Readout, Tokens
from rondo._wire import Outcome
from rondo.errors import BadRequestError, RondoError, TransportError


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


class Result(Generic[ArrayT]):
    """What became of one step."""

    def __init__(self, tokens: Tokens, outcome: Outcome) -> None:
        self._tokens = tokens
        self._outcome = outcome

    @property
    def error(self) -> RondoError | None:
        return self._outcome if isinstance(self._outcome, RondoError) else None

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
        return self._tokens.decode([self._outcome])


class Piece:
    """A checked step, or the part of a longer input that one message carries."""

    def __init__(
        self, ledger: Ledger, tokens: Tokens, span: slice, *, draft: bool, rewind: int
    ) -> None:
        self.ledger = ledger
        self.tokens = tokens
        self.inputs = tokens.encode(span)
        # Only the logits after the last token are wanted.
        early = tokens.readout == "logits" and span.stop is not None and span.stop < tokens.count
        self.readout = READOUTS[None if early else tokens.readout]
        self.draft = bool(draft)
        self.rewind = operator.index(rewind)
        if not 0 <= self.rewind < 2**64:
            raise BadRequestError(f"cannot rewind {rewind} tokens")


def pieces_of(steps: Iterable[Step[Any]]) -> list[Piece]:
    return [
        Piece(
            step.session._ledger,
            Tokens(step.session.model, step.inputs, step.readout),
            slice(None),
            draft=step.draft,
            rewind=step.rewind,
        )
        for step in steps
    ]


class Message:
    """Appends that have their places in their sessions. It must be settled or abandoned, once."""

    def __init__(self, pieces: Sequence[Piece], sender: object) -> None:
        for piece in pieces:
            piece.ledger.claim(sender)
        self._pieces = pieces
        self.appends = [p.ledger.prepare(p.inputs, p.draft, p.rewind, p.readout) for p in pieces]

    def settle(self, outcomes: Sequence[Outcome]) -> list[Result[Any]]:
        results: list[Result[Any]] = []
        for piece, append, outcome in zip(self._pieces, self.appends, outcomes, strict=True):
            piece.ledger.settle(append, outcome)
            results.append(Result(piece.tokens, outcome))
        return results

    def abandon(self) -> list[Result[Any]]:
        """Leaves every append in doubt."""
        doubt = TransportError(grpc.StatusCode.CANCELLED, "the wait for the result was given up")
        return self.settle([doubt] * len(self.appends))
