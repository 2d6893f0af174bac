"""The part of `rondo.errors` that does not follow from the wire contract's table of reasons."""

from dataclasses import dataclass
from typing import Any, ClassVar

import grpc


@dataclass(frozen=True)
class Progress:
    """How far a failed append, or the prompt of a failed generation, got."""

    position: int
    """The last position that the server confirmed."""
    tokens: int
    """How many tokens of the input are known to have committed. The rest starts here."""
    outputs: dict[str, Any]
    """Of those tokens. After a `ReplyLostError`, the rows of their last message are missing."""


class RondoError(Exception):
    """The base of every failure of a call.

    One with a reason changed nothing, except `ReplyLostError` and a decode's `NotFiniteError`. An
    `UnknownRegionError` leaves that in doubt if the server restarted during the call.
    """

    __module__ = "rondo.errors"  # Tracebacks show the name to import.

    reason: ClassVar[str | None] = None
    """The wire's name for the cause."""
    undecided = False
    """Whether an attempt at the request that got no answer may have committed, despite this."""
    transient = False
    """Whether the request is worth sending again after a pause."""
    position: int | None = None
    """The session's position on the server, where a refusal reported it."""
    epoch: int | None = None
    """Likewise its epoch."""
    progress: Progress | None = None
    """Set by `Session.append`, `append_tokens` and `generate`."""


class TransportError(RondoError):
    """No verdict arrived. The request may have committed, and is safe to repeat unchanged."""

    __module__ = RondoError.__module__

    undecided = True

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.transient = code == grpc.StatusCode.UNAVAILABLE

    def __str__(self) -> str:
        return f"{self.code.name}: {self.args[1]}"
