"""One AppendStream call as it is on the wire: no positions kept, and no retries."""

from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import TypeAlias

import grpc

from rondo._wire import Metadata, error_of
from rondo.errors import RondoError, TransportError
from rondo.v1 import rondo_pb2 as pb

Reply: TypeAlias = Future[pb.AppendResponse | RondoError]


class AppendStream:
    """Responses are always read, by a thread that lasts until `close`."""

    def __init__(self, channel: grpc.Channel, metadata: Metadata) -> None:
        self._unwritten: SimpleQueue[pb.AppendRequest | None] = SimpleQueue()
        self._unanswered: SimpleQueue[Reply | None] = SimpleQueue()
        self._cause: RondoError | None = None
        self._call = channel.stream_stream(
            "/rondo.v1.RondoService/AppendStream",
            pb.AppendRequest.SerializeToString,
            pb.AppendResponse.FromString,
        )(iter(self._unwritten.get, None), metadata=metadata)
        Thread(target=self._answer, name="rondo-stream", daemon=True).start()

    @property
    def ended(self) -> bool:
        """Once this is true, every message fails."""
        return not self._call.is_active()

    def send(self, request: pb.AppendRequest) -> Reply:
        """Never blocks."""
        reply: Reply = Future()
        reply.set_running_or_notify_cancel()  # So that only the stream ends it.
        self._unanswered.put(reply)
        self._unwritten.put(request)
        return reply

    def cancel(self, cause: RondoError) -> None:
        """Fails the unanswered messages, and any later ones, with `cause`."""
        self._cause = cause
        self._call.cancel()

    def close(self) -> None:
        self._call.cancel()
        self._unwritten.put(None)
        self._unanswered.put(None)

    def _answer(self) -> None:
        while reply := self._unanswered.get():
            reply.set_result(self._read())

    def _read(self) -> pb.AppendResponse | RondoError:
        try:
            return next(self._call)
        except grpc.RpcError as failure:
            return self._cause or error_of(failure)
        except StopIteration:
            return TransportError(grpc.StatusCode.UNAVAILABLE, "the server ended the stream")
        except ValueError as closed:  # The client was closed first.
            return TransportError(grpc.StatusCode.CANCELLED, str(closed))
