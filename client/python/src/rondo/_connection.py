"""A channel to a server, and its calls with their retries. It keeps track of no session."""

import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, Protocol, TypeVar, cast

import grpc
from google.protobuf.message import Message as WireMessage
from google.protobuf.wrappers_pb2 import Int32Value, StringValue

from rondo._credentials import Credentials, authorization, open_channel
from rondo._info import ServerInfo, SessionInfo, server_info, session_info
from rondo._message import Message
from rondo._retry import Attempts, RetryPolicy, is_still_in_doubt, is_transient, is_worth_resending
from rondo._waiter import Waiter
from rondo._wire import Metadata, Outcome, error_of, outcomes_of, route
from rondo.errors import RondoError, TransportError
from rondo.v1 import rondo_pb2 as pb

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
MessageT = TypeVar("MessageT", bound=WireMessage)

SERVICE = "/rondo.v1.RondoService/"
_SERVING = 1
_HEALTH_POLL_SECONDS = 0.02
_SECONDS_TO_CONNECT = 2.0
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
    # A connection that goes silent during a call is dropped within the sum of these two.
    ("grpc.keepalive_time_ms", 3000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),  # Newer versions of gRPC wait this long for any ping.
    ("grpc.http2.max_pings_without_data", 0),  # A long prefill sends nothing else.
)


class Call(Protocol[T_co]):
    """A gRPC call that streams its responses."""

    def __iter__(self) -> Iterator[T_co]: ...

    def __next__(self) -> T_co: ...

    def cancel(self) -> bool: ...

    def add_done_callback(self, fn: Callable[[Any], None], /) -> None: ...


class ResponseStream(Generic[T]):
    """Reads only on demand, so that a slow reader holds up the server.

    Under asyncio it has a thread to itself, so that no stream waits for another's response.
    """

    def __init__(self, call: Call[T], waiter: Waiter) -> None:
        self._call = call
        self._waiter = waiter
        self._thread = ThreadPoolExecutor(1, "rondo-stream")  # Started on first use.

    async def read(self) -> T | None:
        return await self._waiter.block(lambda: next(self._call, None), self._thread)

    def close(self) -> None:
        self._call.cancel()
        self._thread.shutdown(wait=False)


class Connection:
    def __init__(
        self, address: str, credentials: Credentials, policy: RetryPolicy, waiter: Waiter
    ) -> None:
        self._authorization = authorization(credentials)
        self._reached = False  # Once the server has answered, its absence may be a restart.
        self.channel = open_channel(address, credentials, _CHANNEL_OPTIONS)
        self.policy = policy
        self.waiter = waiter

    def metadata(self, sessions: Iterable[str] = ()) -> Metadata:
        return self._authorization + route(sessions)

    def long_timeout(self, timeouts: float) -> float | None:
        """The seconds for work that needs more than the policy's timeout, or else None."""
        return timeouts * self.policy.timeout if timeouts > 1 else None

    async def wait_until_ready(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            try:
                return await self._check_health(deadline - time.monotonic())
            except RondoError as error:
                if not is_transient(error) or time.monotonic() >= deadline:
                    raise
            await self.waiter.sleep(_HEALTH_POLL_SECONDS)

    async def list_models(self) -> ServerInfo:
        request = pb.ListModelsRequest()
        return server_info(await self._call("ListModels", request, pb.ListModelsResponse))

    async def list_sessions(self, model: str) -> list[SessionInfo]:
        request = pb.ListSessionsRequest(model=model)
        sessions: list[SessionInfo] = []
        while True:
            page = await self._call("ListSessions", request, pb.ListSessionsResponse)
            sessions += map(session_info, page.sessions)
            if not page.next_page_token:
                return sessions
            request.page_token = page.next_page_token

    async def get_session(self, model: str, id: str) -> SessionInfo:
        request = pb.GetSessionRequest(model=model, session=id)
        response = await self._call("GetSession", request, pb.GetSessionResponse, id)
        return session_info(response.session)

    async def get_generation(self, model: str, id: str) -> pb.GetSessionResponse:
        request = pb.GetSessionRequest(model=model, session=id, with_generation=True)
        return await self._call("GetSession", request, pb.GetSessionResponse, id)

    async def fork_session(self, request: pb.ForkSessionRequest) -> SessionInfo:
        response = await self._call("ForkSession", request, pb.ForkSessionResponse, request.session)
        return session_info(response.session)

    async def save_session(self, model: str, id: str, epoch: int) -> None:
        request = pb.SaveSessionRequest(model=model, session=id, epoch=epoch)
        await self._call("SaveSession", request, pb.SaveSessionResponse, id)

    async def keep_session(self, model: str, id: str, epoch: int, keep: bool) -> None:
        request = pb.KeepSessionRequest(model=model, session=id, epoch=epoch, keep=keep)
        await self._call("KeepSession", request, pb.KeepSessionResponse, id)

    async def close_session(self, model: str, id: str, epoch: int) -> None:
        request = pb.CloseSessionRequest(model=model, session=id, epoch=epoch)
        await self._call("CloseSession", request, pb.CloseSessionResponse, id)

    async def register_region(self, request: pb.RegisterRegionRequest) -> None:
        await self._call("RegisterRegion", request, pb.RegisterRegionResponse)

    async def unregister_region(self, name: str) -> None:
        request = pb.UnregisterRegionRequest(name=name)
        await self._call("UnregisterRegion", request, pb.UnregisterRegionResponse)

    async def append(self, message: Message, earlier: Sequence[Outcome] = ()) -> list[Outcome]:
        """Sends one message, or given its `earlier` outcomes, the part that is worth resending."""
        outcomes = dict(enumerate(earlier))
        attempts = Attempts(self.policy, lambda: self._reached, self.long_timeout(message.timeouts))
        for pause, timeout in attempts:
            if pause:
                await self.waiter.sleep(pause)
            due = [
                i
                for i in range(len(message.appends))
                if i not in outcomes or is_worth_resending(outcomes[i])
            ]
            later: list[Outcome] = []
            deadline = time.monotonic() + timeout
            for request in message.requests(due):
                later += await self._append_once(request, deadline - time.monotonic())
            attempts.note(later)
            for i, outcome in zip(due, later, strict=True):
                if not is_still_in_doubt(outcomes.get(i), outcome):
                    outcomes[i] = outcome
            if not any(map(is_transient, outcomes.values())):
                break
        return list(outcomes.values())

    def stream(
        self,
        name: str,
        request: WireMessage,
        response: type[MessageT],
        id: str,
        timeout: float | None,
    ) -> Call[MessageT]:
        """Starts one attempt at a call that streams its responses."""
        serialize = type(request).SerializeToString
        method = self.channel.unary_stream(SERVICE + name, serialize, response.FromString)
        # The stubs leave out that the call is also a future.
        return cast(Call[MessageT], method(request, timeout, self.metadata([id] if id else [])))

    async def retry(
        self, attempt: Callable[[float], Awaitable[T]], long_timeout: float | None = None
    ) -> T:
        """Gives each attempt its timeout. See `Attempts` for `long_timeout`."""
        error = RondoError("no attempt was made")
        attempts = Attempts(self.policy, lambda: self._reached, long_timeout)
        for pause, timeout in attempts:
            if pause:
                await self.waiter.sleep(pause)
            try:
                return await attempt(timeout)
            except grpc.RpcError as failure:
                later = error_of(failure)
            except TransportError as failure:
                later = failure
            self._reached |= not isinstance(later, TransportError)
            attempts.note([later])
            if not is_still_in_doubt(error, later):
                error = later
            if not is_transient(error):
                break
        raise error

    async def _check_health(self, seconds: float) -> None:
        # The standard call, with well-known types that have the wire form of its messages.
        path, timeout = "/grpc.health.v1.Health/Check", max(seconds, _SECONDS_TO_CONNECT)
        try:
            health = await self._call_once(
                path, StringValue(), Int32Value, self.metadata(), timeout
            )
        except grpc.RpcError as failure:
            raise error_of(failure) from None
        if health.value != _SERVING:
            raise TransportError(grpc.StatusCode.UNAVAILABLE, "the server's health is not SERVING")

    async def _append_once(self, request: pb.AppendRequest, timeout: float) -> list[Outcome]:
        appends = request.appends
        metadata = self.metadata(append.session for append in appends)
        try:
            response = await self._call_once(
                SERVICE + "Append", request, pb.AppendResponse, metadata, timeout
            )
        except grpc.RpcError as failure:
            return outcomes_of(error_of(failure), len(appends))
        return outcomes_of(response, len(appends))

    async def _call(
        self, name: str, request: WireMessage, response: type[MessageT], *sessions: str
    ) -> MessageT:
        metadata = self.metadata(sessions)
        return await self.retry(
            lambda timeout: self._call_once(SERVICE + name, request, response, metadata, timeout)
        )

    async def _call_once(
        self,
        path: str,
        request: WireMessage,
        response: type[MessageT],
        metadata: Metadata,
        timeout: float,
    ) -> MessageT:
        serialize = type(request).SerializeToString
        method: Any = self.channel.unary_unary(path, serialize, response.FromString)
        reply: MessageT = await self.waiter.call(method, request, timeout, metadata)
        self._reached = True
        return reply
