"""Reads verdicts off the wire, and writes the metadata that goes with a call."""

from collections.abc import Iterable
from typing import TypeAlias, cast
from urllib.parse import quote

import grpc

from rondo.errors import RondoError, TransportError
from rondo.v1 import rondo_pb2 as pb

Metadata: TypeAlias = tuple[tuple[str, str], ...]
Outcome: TypeAlias = pb.AppendResult | RondoError
"""What became of one append: the result of its commit, or its failure."""

_MAX_ID_BYTES = 256
_CUT = (grpc.StatusCode.CANCELLED, grpc.StatusCode.UNKNOWN)
_OWN_CANCELLATIONS = ("Channel closed!", "Locally cancelled by application!")  # gRPC's words.
_ERRORS = {error.reason: error for error in RondoError.__subclasses__() if error.reason}
_REASON_NAMES = {number: name for name, number in pb.Reason.items()}


def route(sessions: Iterable[str]) -> Metadata:
    """Names a call's first session to proxies, so that a steady group stays on one replica."""
    first = next(iter(sessions), None)
    if first is None:
        return ()
    # An overlong id should get the server's clear refusal, not gRPC's for oversized metadata.
    return (("rondo-session", quote(first.encode()[:_MAX_ID_BYTES], safe="")),)


def error_of(call: grpc.RpcError) -> RondoError:
    """The failure of a call as a whole."""
    message = call.details() or ""
    trailers = dict(cast(Metadata, call.trailing_metadata() or ()))
    if "rondo-reason" not in trailers:
        # Its server is stopping, or has died behind a proxy, which then cancels the call or ends it
        # with no status.
        was_cut = call.code() in _CUT and message not in _OWN_CANCELLATIONS
        return TransportError(grpc.StatusCode.UNAVAILABLE if was_cut else call.code(), message)
    error = _ERRORS.get(trailers["rondo-reason"], RondoError)(message)
    if "rondo-epoch" in trailers:
        error.position, error.epoch = int(trailers["rondo-position"]), int(trailers["rondo-epoch"])
    return error


def outcomes_of(reply: pb.AppendResponse | RondoError, appends: int) -> list[Outcome]:
    """One outcome for each append of a message. A failure of the whole is the failure of each."""
    if isinstance(reply, RondoError):
        return [reply] * appends
    if len(reply.results) != appends:
        message = f"the server gave {len(reply.results)} results, not {appends}"
        return [TransportError(grpc.StatusCode.INTERNAL, message)] * appends
    return [_refusal(result) if result.HasField("error") else result for result in reply.results]


def _refusal(result: pb.AppendResult) -> RondoError:
    reason = _REASON_NAMES.get(result.error.reason, "")
    error = _ERRORS.get(reason, RondoError)(result.error.message)
    error.position, error.epoch = result.position, result.epoch
    return error
