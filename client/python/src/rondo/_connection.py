"""A channel to a server, and its calls with their retries. It keeps track of no session."""

import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

import grpc
import numpy as np
from google.protobuf.message import Message
from google.protobuf.wrappers_pb2 import Int32Value, StringValue
from numpy.typing import NDArray

from rondo._info import ServerInfo, SessionInfo, Snapshot, server_info, session_info
from rondo._ledger import new_id
from rondo._retry import RetryPolicy, doubt_stands, is_transient, is_worth_resending, schedule
from rondo._waiter import Waiter
from rondo._wire import Metadata, Outcome, error_of, outcomes_of, route
from rondo.errors import RondoError, TransportError
from rondo.v1 import rondo_pb2 as pb

T = TypeVar("T")
MessageT = TypeVar("MessageT", bound=Message)

_SERVICE = "/rondo.v1.RondoService/"
_SERVING = 1
_HEALTH_POLL_SECONDS = 0.02
_SECONDS_TO_CONNECT = 2.0
_MAX_PART_BYTES = 1 << 20
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # The server bounds its replies.
    ("grpc.enable_http_proxy", 0),
    # Otherwise all clients of a process would share one connection.
    ("grpc.use_local_subchannel_pool", 1),
    # Only this package knows what a lost attempt leaves in doubt, so it must see each one.
    ("grpc.enable_retries", 0),
    # The default pauses before reconnecting would outlast all our attempts.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
)


class Connection:
    def __init__(self, address: str, policy: RetryPolicy, waiter: Waiter) -> None:
        self.channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self.policy = policy
        self.waiter = waiter

    async def wait_until_ready(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        while True:
            try:
                return await self._check_health(deadline - time.monotonic())
            except RondoError as error:
                if not is_transient(error) or time.monotonic() >= deadline:
                    raise
            await self.waiter.sleep(_HEALTH_POLL_SECONDS)

    async def list_models(self) -> ServerInfo:
        request = pb.ListModelsRequest()
        return server_info(await self._call("ListModels", request, pb.ListModelsResponse, ()))

    async def get_session(self, model: str, id: str) -> SessionInfo:
        request = pb.GetSessionRequest(model=model, session=id)
        response = await self._call("GetSession", request, pb.GetSessionResponse, route([id]))
        return session_info(response.session)

    async def close_session(self, model: str, id: str, epoch: int) -> None:
        request = pb.CloseSessionRequest(model=model, session=id, epoch=epoch)
        await self._call("CloseSession", request, pb.CloseSessionResponse, route([id]))

    async def append(
        self, appends: Sequence[pb.SessionAppend], earlier: Sequence[Outcome] = ()
    ) -> list[Outcome]:
        """Sends one message, or given its `earlier` outcomes, the part that is worth resending."""
        outcomes = dict(enumerate(earlier))
        for pause, timeout in schedule(self.policy):
            if pause:
                await self.waiter.sleep(pause)
            due = [
                i
                for i in range(len(appends))
                if i not in outcomes or is_worth_resending(outcomes[i])
            ]
            later = await self._append_once([appends[i] for i in due], timeout)
            for i, outcome in zip(due, later, strict=True):
                if not doubt_stands(outcomes.get(i), outcome):
                    outcomes[i] = outcome
            if not any(map(is_transient, outcomes.values())):
                break
        return list(outcomes.values())

    async def export_session(self, model: str, id: str) -> Snapshot:
        request = pb.ExportSessionRequest(model=model, session=id)
        method = self.channel.unary_stream(
            _SERVICE + "ExportSession",
            pb.ExportSessionRequest.SerializeToString,
            pb.ExportSessionResponse.FromString,
        )

        async def attempt(timeout: float) -> list[pb.ExportSessionResponse]:
            call = method(request, timeout, route([id]))
            try:
                return await self.waiter.drain(call)
            finally:
                call.cancel()

        first, *rest = await self._retry(attempt)
        state = np.frombuffer(bytearray().join(part.data for part in rest), np.float32)
        return Snapshot(state.reshape(tuple(first.header.shape)), first.header.position)

    async def import_session(
        self, model: str, id: str, state: NDArray[Any], position: int, max_message_bytes: int
    ) -> SessionInfo:
        header = pb.ImportSessionRequest.Header(
            model=model,
            session=id,
            request_id=new_id(),
            state=pb.StateHeader(position=position, shape=state.shape),
        )
        data = state.tobytes()
        part_bytes = min(max_message_bytes // 2, _MAX_PART_BYTES)
        method: Any = self.channel.stream_unary(
            _SERVICE + "ImportSession",
            pb.ImportSessionRequest.SerializeToString,
            pb.ImportSessionResponse.FromString,
        )

        def parts() -> Iterator[pb.ImportSessionRequest]:
            yield pb.ImportSessionRequest(header=header)
            for start in range(0, len(data), part_bytes):
                yield pb.ImportSessionRequest(data=data[start : start + part_bytes])

        response: pb.ImportSessionResponse = await self._retry(
            lambda timeout: self.waiter.call(method, parts(), timeout, route([id]))
        )
        return session_info(response.session)

    async def _check_health(self, patience: float) -> None:
        # The standard call, with well-known types that have the wire form of its messages.
        path, timeout = "/grpc.health.v1.Health/Check", max(patience, _SECONDS_TO_CONNECT)
        try:
            health = await self._call_once(path, StringValue(), Int32Value, (), timeout)
        except grpc.RpcError as failure:
            raise error_of(failure) from None
        if health.value != _SERVING:
            raise TransportError(grpc.StatusCode.UNAVAILABLE, "the server's health is not SERVING")

    async def _append_once(self, appends: list[pb.SessionAppend], timeout: float) -> list[Outcome]:
        if not appends:
            return []
        request = pb.AppendRequest(appends=appends)
        metadata = route(append.session for append in appends)
        try:
            response = await self._call_once(
                _SERVICE + "Append", request, pb.AppendResponse, metadata, timeout
            )
        except grpc.RpcError as failure:
            return outcomes_of(error_of(failure), len(appends))
        return outcomes_of(response, len(appends))

    async def _call(
        self, name: str, request: Message, response: type[MessageT], metadata: Metadata
    ) -> MessageT:
        return await self._retry(
            lambda timeout: self._call_once(_SERVICE + name, request, response, metadata, timeout)
        )

    async def _call_once(
        self,
        path: str,
        request: Message,
        response: type[MessageT],
        metadata: Metadata,
        timeout: float,
    ) -> MessageT:
        serialize = type(request).SerializeToString
        method: Any = self.channel.unary_unary(path, serialize, response.FromString)
        return await self.waiter.call(method, request, timeout, metadata)

    async def _retry(self, attempt: Callable[[float], Awaitable[T]]) -> T:
        error = RondoError("no attempt was made")
        for pause, timeout in schedule(self.policy):
            if pause:
                await self.waiter.sleep(pause)
            try:
                return await attempt(timeout)
            except grpc.RpcError as failure:
                later = error_of(failure)
            if not doubt_stands(error, later):
                error = later
            if not is_transient(error):
                break
        raise error
