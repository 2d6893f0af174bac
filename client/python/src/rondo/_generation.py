"""One generation: a stream of tokens that resumes where it broke."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Literal, TypeAlias

import grpc

from rondo._connection import Call, Connection, ResponseStream
from rondo._exclusive import CLAIMS_LOCK, Exclusive
from rondo._info import ModelInfo, top_tokens
from rondo._tokens import timeouts_needed
from rondo._tracker import Tracker
from rondo.errors import RondoError, TransportError
from rondo.v1 import rondo_pb2 as pb

Finish: TypeAlias = Literal["stop", "length", "context_full"]

_FINISHES: dict[int, Finish] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_CONTEXT_FULL: "context_full",
}
_POLL_SECONDS = 0.005


class GenerationBase:
    """What a plain or asyncio generation has received so far."""

    token_ids: list[int]
    """At the end, exactly those that the state holds after the prompt."""
    log_probabilities: list[float]
    """One for each token, by the model itself, whatever the sampling."""
    top_tokens: list[dict[int, float]]
    """If asked for, the likeliest ids at each token's place, with their log-probabilities."""
    prompt_log_probabilities: list[float]
    """With `prompt_top_tokens`, one for each token of the prompt."""
    prompt_top_tokens: list[dict[int, float]]
    """As `top_tokens`, for the prompt. Nothing predicts its first token, which has none."""
    cached_tokens: int
    """How many of the prompt's tokens came from the prefix cache."""
    finish: Finish | None
    """None while it runs, or if it was stopped early."""
    stop_string: str | None
    """The one that ended it, if one did."""


class AsyncGeneration(GenerationBase, ABC):
    """`Generation` for asyncio. After a cancelled wait it can go on, or be closed."""

    def __init__(
        self,
        connection: Connection,
        model: ModelInfo,
        request: pb.GenerateRequest,
        should_stop: Callable[[], bool] | None,
    ) -> None:
        self.token_ids = []
        self.log_probabilities = []
        self.top_tokens = []
        self.prompt_log_probabilities = []
        self.prompt_top_tokens = []
        self.cached_tokens = 0
        self.finish = None
        self.stop_string = None
        self._connection = connection
        self._model = model
        self._request = request
        self._should_stop = should_stop
        self._stream: ResponseStream[pb.GenerateResponse] | None = None
        self._yielded = 0
        self._exclusive = Exclusive(
            "another task or thread is reading this generation: stop it with should_stop"
        )

    async def __aenter__(self) -> "AsyncGeneration":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __aiter__(self) -> "AsyncGeneration":
        return self

    async def __anext__(self) -> int:
        with self._exclusive:
            while self._yielded == len(self.token_ids):
                if not self._open:
                    raise StopAsyncIteration
                if self._should_stop and self._should_stop():
                    await self._close()
                else:
                    await self._receive()
            self._yielded += 1
            return self.token_ids[self._yielded - 1]

    async def close(self) -> None:
        """Stops the sampling, and fetches the tokens that were sampled but had not arrived."""
        with self._exclusive:
            await self._close()

    @property
    @abstractmethod
    def _open(self) -> bool: ...

    @abstractmethod
    async def _close(self) -> None: ...

    @abstractmethod
    def _call(self, timeout: float) -> Call[pb.GenerateResponse]:
        """Starts a stream, at first or after a break."""

    @abstractmethod
    def _accept(self, response: pb.GenerateResponse) -> int:
        """Checks a response, and returns how many of its first tokens have arrived before."""

    @abstractmethod
    def _end(self) -> None: ...

    async def _start(self) -> None:
        try:
            with self._exclusive:
                await self._receive(timeouts_needed(self._model, len(self._request.prompt)))
        except BaseException:
            self._end()
            raise

    async def _receive(self, timeouts: float = 0) -> None:
        """The policy's limits start afresh with each response."""
        try:
            response = await self._connection.retry(
                self._read, self._connection.long_timeout(timeouts)
            )
            repeated = self._accept(response)
        except RondoError as error:
            if not error.undecided:
                self._end()
            raise
        if not self.token_ids:
            self.prompt_log_probabilities += response.prompt_log_probabilities
            self.prompt_top_tokens += top_tokens(response.prompt_top_tokens)
        self.cached_tokens = max(self.cached_tokens, response.cached_tokens)
        self._extend(response, repeated)
        if self.finish:
            self._end()

    def _extend(self, sampled: pb.GenerateResponse | pb.Generation, start: int) -> None:
        self.token_ids += sampled.token_ids[start:]
        self.log_probabilities += sampled.log_probabilities[start:]
        self.top_tokens += top_tokens(sampled.top_tokens[start:])
        self.finish = _FINISHES.get(sampled.finish_reason)
        self.stop_string = sampled.stop_string or None

    async def _read(self, timeout: float) -> pb.GenerateResponse:
        resumed = self._stream is None
        if (stream := self._stream) is None:
            stream = self._stream = ResponseStream(self._call(timeout), self._connection.waiter)
        try:
            response = await stream.read()
        except BaseException as failure:
            self._hang_up()
            # No deadline suits every generation, so one that has made progress gets a new one.
            late = grpc.StatusCode.DEADLINE_EXCEEDED
            if not resumed and isinstance(failure, grpc.RpcError) and failure.code() == late:
                return await self._read(timeout)
            raise
        if response is None:
            self._hang_up()
            raise TransportError(grpc.StatusCode.UNAVAILABLE, "the server ended the stream")
        return response

    def _hang_up(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            stream.close()


class SessionlessGeneration(AsyncGeneration):
    """One without a session. After a break it starts again, with the same seed."""

    _ended = False
    _received = 0  # On the present stream.

    @property
    def _open(self) -> bool:
        return not self._ended

    async def _close(self) -> None:
        self._end()

    def _call(self, timeout: float) -> Call[pb.GenerateResponse]:
        """It has no deadline, which would restart it. The channel's pings find a dead server."""
        if not self._request.sampling.HasField("seed"):
            self._request.sampling.seed = secrets.randbits(64)
        self._received = 0
        return self._connection.stream("Generate", self._request, pb.GenerateResponse, "", None)

    async def _read(self, timeout: float) -> pb.GenerateResponse:
        """Only new tokens count as progress, or a stream that always broke would never fail."""
        while True:
            response = await super()._read(timeout)
            has_new_tokens = self._received + len(response.token_ids) > len(self.token_ids)
            if has_new_tokens or response.finish_reason:
                return response
            self._accept(response)

    def _accept(self, response: pb.GenerateResponse) -> int:
        start, self._received = self._received, self._received + len(response.token_ids)
        repeated = self.token_ids[start : self._received]
        ends_sooner = response.finish_reason and self._received < len(self.token_ids)
        if ends_sooner or repeated != response.token_ids[: len(repeated)]:
            raise RondoError("the stream broke, and the server then sampled other tokens")
        return len(repeated)

    def _end(self) -> None:
        self._hang_up()
        self._ended = True


class SessionGeneration(AsyncGeneration):
    """One that holds its session until it ends. After a break the server resumes it."""

    def __init__(
        self,
        connection: Connection,
        tracker: Tracker,
        request: pb.GenerateRequest,
        should_stop: Callable[[], bool] | None,
        check_position: Callable[[], Awaitable[object]],
    ) -> None:
        super().__init__(connection, tracker.model, request, should_stop)
        self._tracker = tracker
        self._check_position = check_position

    @property
    def _open(self) -> bool:
        return self._tracker.generation is self

    async def _start(self) -> None:
        """The caller must hold the session."""
        self._tracker.generation = self
        await super()._start()

    async def _close(self) -> None:
        if not self._open:
            return
        self._hang_up()
        try:
            latest = await self._await_halt()
        except RondoError as error:
            if not error.undecided:
                self._end()
            raise
        generation = latest.generation
        ours = (self._request.epoch, self._request.request_id)
        if (latest.session.epoch, generation.request_id) != ours:
            self._end()
            await self._check_position()  # The server says what became of the session.
            return
        self._extend(generation, len(self.token_ids))
        self._tracker.confirm(generation.start_position + len(self.token_ids))
        self._end()

    def _call(self, timeout: float) -> Call[pb.GenerateResponse]:
        self._request.skip_tokens = len(self.token_ids)
        return self._connection.stream(
            "Generate", self._request, pb.GenerateResponse, self._tracker.id, timeout
        )

    def _accept(self, response: pb.GenerateResponse) -> int:
        count = len(self.token_ids) + len(response.token_ids)
        if response.position != self._request.position + len(self._request.prompt) + count:
            raise RondoError("the server skipped or repeated tokens of a generation")
        self._tracker.confirm(response.position)
        return 0

    async def _await_halt(self) -> pb.GetSessionResponse:
        """The server notices the end of a call a little after the client does."""
        deadline = time.monotonic() + self._connection.policy.timeout
        while time.monotonic() < deadline:
            latest = await self._connection.get_generation(self._request.model, self._tracker.id)
            ours = latest.generation.request_id == self._request.request_id
            if not (ours and latest.session.generating):
                return latest
            await self._connection.waiter.sleep(_POLL_SECONDS)
        raise TransportError(grpc.StatusCode.DEADLINE_EXCEEDED, "the generation did not stop")

    def _end(self) -> None:
        """Closing the session calls this too, perhaps while another thread reads."""
        self._hang_up()
        with CLAIMS_LOCK:
            if self._open:
                self._tracker.generation = None
