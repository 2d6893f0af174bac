"""Appends on a stream, without waiting for one result before sending the next."""

from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import grpc

from rondo._connection import Connection
from rondo._exclusive import Exclusive
from rondo._message import Message, Piece, Result, SharedStep, Step, pieces_of, shared_pieces_of
from rondo._retry import is_transient
from rondo._shared import Region, SharedBatchBase
from rondo._stream import AppendStream, Reply
from rondo._wire import Outcome, outcomes_of
from rondo.errors import RondoError, TransportError
from rondo.v1 import rondo_pb2 as pb


class _Sent(NamedTuple):
    message: Message
    stream: AppendStream
    reply: Reply


class AsyncPipeline:
    """`Pipeline` for asyncio. Cancelling a call leaves the messages in flight in doubt."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stream: AppendStream | None = None
        self._in_flight: deque[_Sent] = deque()
        self._settled: deque[list[Result[Any]]] = deque()
        self._exclusive = Exclusive("another task or thread is using this pipeline")

    async def __aenter__(self) -> "AsyncPipeline":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def pending(self) -> int:
        """How many messages have been sent and not yet received. The caller must bound this."""
        return len(self._in_flight) + len(self._settled)

    async def send(self, steps: Iterable[Step[Any]]) -> None:
        """Copies the steps into one message. It waits only for a rewind of these sessions."""
        with self._exclusive:
            await self._send(pieces_of(steps), None)

    async def send_shared(self, batch: SharedBatchBase, steps: Iterable[SharedStep]) -> None:
        """Likewise for `Client.append_shared`. Leave the batch alone until its results are in."""
        with self._exclusive:
            await self._send(shared_pieces_of(batch._region, steps), batch._region)

    async def receive(self) -> list[Result[Any]]:
        """Waits for the oldest message, and returns one result for each of its steps."""
        with self._exclusive:
            if not self.pending:
                raise RuntimeError("there is nothing to receive: no message is pending")
            if not self._settled:
                await self._advance()
            return self._settled.popleft()

    async def close(self) -> None:
        """Ends the stream, which leaves the pending messages in doubt."""
        with self._exclusive:
            self._abandon()

    async def _send(self, pieces: list[Piece], region: Region | None) -> None:
        while self._in_flight and any(piece.tracker.awaits_epoch for piece in pieces):
            await self._advance()
        if self._stream and self._stream.ended and not self._in_flight:
            self._abandon()
        if self._stream is None:
            metadata = self._connection.metadata(piece.tracker.id for piece in pieces)
            self._stream = AppendStream(self._connection.channel, metadata)
        message = Message(pieces, self, region)
        reply = self._stream.send(next(message.requests(range(len(pieces))), pb.AppendRequest()))
        self._in_flight.append(_Sent(message, self._stream, reply))

    async def _advance(self) -> None:
        """Settles at least the oldest message in flight."""
        try:
            await self._settle_in_order()
        except BaseException:
            self._abandon()
            raise

    async def _settle_in_order(self) -> None:
        # After a failure, the later messages in flight may carry wrong positions. So all of them
        # are settled now, by unary calls where they need repeating, and the next send starts from
        # a position that the server has confirmed.
        failed = resending = False
        gave_up = self._connection.policy.max_attempts == 1
        while self._in_flight:
            oldest = self._in_flight[0]
            outcomes = await self._outcomes(oldest)
            failed |= any(isinstance(outcome, RondoError) for outcome in outcomes)
            resending |= any(map(is_transient, outcomes))
            if resending and not gave_up:
                outcomes = await self._connection.append(oldest.message, outcomes)
                gave_up = any(map(is_transient, outcomes))
            self._settled.append(self._in_flight.popleft().message.settle(outcomes))
            if not failed:
                return

    async def _outcomes(self, sent: _Sent) -> list[Outcome]:
        if not sent.reply.done():
            # Counted from now, since the message has been waiting behind the earlier ones.
            timeout = self._connection.policy.timeout * max(sent.message.timeouts, 1)
            await self._connection.waiter.wait(sent.reply, timeout)
        reply: pb.AppendResponse | RondoError
        if sent.reply.done():
            reply = sent.reply.result()
        else:
            code = grpc.StatusCode.DEADLINE_EXCEEDED
            reply = TransportError(code, "the server did not answer in time")
            sent.stream.cancel(reply)
        return outcomes_of(reply, len(sent.message.appends))

    def _abandon(self) -> None:
        """Ends the stream, and leaves the messages in flight in doubt."""
        while self._in_flight:
            self._settled.append(self._in_flight.popleft().message.abandon())
        if self._stream:
            self._stream.close()
            self._stream = None
