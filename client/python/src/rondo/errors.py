"""One exception for each `Reason` of the wire contract, and one for a call that got no verdict.

A reason is a verdict: the request changed nothing, except with `ReplyLostError` and a decode's
`NotFiniteError`. A `TransportError` leaves that in doubt, and so does an `UnknownRegionError` if
the server restarted during the call.
"""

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
    """The base of every failure of a call."""

    reason: ClassVar[str | None] = None
    """The wire's name for the cause."""
    position: int | None = None
    """The session's position on the server, where a refusal reported it."""
    epoch: int | None = None
    """Likewise its epoch."""
    progress: Progress | None = None
    """Set by `Session.append`, `append_tokens` and `generate`."""


class TransportError(RondoError):
    """No verdict arrived. The request may have committed, and is safe to repeat unchanged."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return f"{self.code.name}: {self.args[1]}"


class BadRequestError(RondoError):
    """An id or an argument is missing or malformed."""

    reason = "REASON_BAD_REQUEST"


class BadTensorError(RondoError):
    """A tensor is missing or unknown, or has the wrong dtype or shape."""

    reason = "REASON_BAD_TENSOR"


class BadValueError(RondoError):
    """A value is not finite, or a gate or a token id is outside its range."""

    reason = "REASON_BAD_VALUE"


class TooLargeError(RondoError):
    """The request is more than a limit allows, and can never succeed."""

    reason = "REASON_TOO_LARGE"


class UnknownModelError(RondoError):
    """The server has no such model."""

    reason = "REASON_UNKNOWN_MODEL"


class UnknownSessionError(RondoError):
    """The server never had the session, or has forgotten how it ended."""

    reason = "REASON_UNKNOWN_SESSION"


class SessionClosedError(RondoError):
    """A client closed the session."""

    reason = "REASON_SESSION_CLOSED"


class SessionExpiredError(RondoError):
    """The session was idle for longer than the server's limit."""

    reason = "REASON_SESSION_EXPIRED"


class SessionExistsError(RondoError):
    """Another request has created a session with this id."""

    reason = "REASON_SESSION_EXISTS"


class ReplyLostError(RondoError):
    """The append committed and the session has moved past it, but its outputs are gone."""

    reason = "REASON_REPLY_LOST"


class WrongPositionError(RondoError):
    """The session is at another position."""

    reason = "REASON_WRONG_POSITION"


class WrongEpochError(RondoError):
    """The session has been opened, imported or rewound since this object last heard of it."""

    reason = "REASON_WRONG_EPOCH"


class EarlierAppendFailedError(RondoError):
    """An append ahead of this one in the session's queue failed."""

    reason = "REASON_EARLIER_APPEND_FAILED"


class PoolFullError(RondoError):
    """The server has no room for another session, or for this one to grow."""

    reason = "REASON_POOL_FULL"


class OverloadedError(RondoError):
    """A queue or a buffer was full at every attempt."""

    reason = "REASON_OVERLOADED"


class CancelledError(RondoError):
    """The append was called off before it could commit."""

    reason = "REASON_CANCELLED"


class DeadlineExceededError(RondoError):
    """The deadline passed before the append could commit."""

    reason = "REASON_DEADLINE_EXCEEDED"


class ShuttingDownError(RondoError):
    """The server is stopping."""

    reason = "REASON_SHUTTING_DOWN"


class DeviceFailedError(RondoError):
    """The server's device failed, and what it had not saved is lost."""

    reason = "REASON_DEVICE_FAILED"


class BeyondDraftError(RondoError):
    """The rewind is of more tokens than are left of the draft."""

    reason = "REASON_BEYOND_DRAFT"


class GeneratingError(RondoError):
    """The session is generating, and nothing can queue behind that."""

    reason = "REASON_GENERATING"


class BadSnapshotError(RondoError):
    """The file is truncated or corrupt, or is not a state at all."""

    reason = "REASON_BAD_SNAPSHOT"


class ForeignSnapshotError(RondoError):
    """The file holds the state of a model with another shape or other weights."""

    reason = "REASON_FOREIGN_SNAPSHOT"


class NewerSnapshotError(RondoError):
    """The snapshot's format is newer than the server."""

    reason = "REASON_NEWER_SNAPSHOT"


class RolledBackError(RondoError):
    """A crash of the server took the session back to its last save, at `position`.

    `Client.resume` accepts that loss. The tokens after it must then be sent again.
    """

    reason = "REASON_ROLLED_BACK"


class SessionLostError(RondoError):
    """The server crashed before the session's first save, or the session's file is damaged."""

    reason = "REASON_SESSION_LOST"


class DiskFailedError(RondoError):
    """The server's state folder could not be written or read."""

    reason = "REASON_DISK_FAILED"


class NoStateDirError(RondoError):
    """The server has no state folder to save in."""

    reason = "REASON_NO_STATE_DIR"


class QuotaExceededError(RondoError):
    """The caller's quota has no room for another session, or for more tokens."""

    reason = "REASON_QUOTA_EXCEEDED"


class UnauthenticatedError(RondoError):
    """The token or the certificate is missing, or is no identity's."""

    reason = "REASON_UNAUTHENTICATED"


class SessionUnavailableError(RondoError):
    """In a fleet, the session is moving, or its replica or the directory is silent."""

    reason = "REASON_SESSION_UNAVAILABLE"


class UnknownRegionError(RondoError):
    """The shared memory is not registered: it was closed, or the server has restarted."""

    reason = "REASON_UNKNOWN_REGION"


class ContextFullError(RondoError):
    """The session would get longer than its model's `max_context_tokens`."""

    reason = "REASON_CONTEXT_FULL"


class NotFiniteError(RondoError):
    """The inputs were finite, but a result or the new state was not, as when fp16 overflows."""

    reason = "REASON_NOT_FINITE"
