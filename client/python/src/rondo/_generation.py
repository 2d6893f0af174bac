"""One generation: a stream of tokens that resumes where it broke."""

import math
import operator
import time
from collections.abc import Awaitable, Callable
from typing import Literal, TypeAlias

import grpc

from rondo._connection import Connection, ResponseStream
from rondo._exclusive import BOOKKEEPING, Exclusive
from rondo._info import ModelInfo
from rondo._ledger import Ledger
from rondo._retry import leaves_doubt
from rondo._tokens import TokenIds, check_token_ids, effort
from rondo.errors import BadRequestError, RondoError, TooLargeError, TransportError
from rondo.v1 import rondo_pb2 as pb

Finish: TypeAlias = Literal["stop", "length", "context_full"]

_FINISHES: dict[int, Finish] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_CONTEXT_FULL: "context_full",
}
_POLL_SECONDS = 0.005


def settings(
    model: ModelInfo,
    *,
    max_tokens: int,
    temperature: float,
    top_k: int,
    top_p: float,
    seed: int,
    stop_token_ids: TokenIds,
    ignore_eos: bool,
) -> pb.GenerateRequest:
    """Checks what the server would refuse only with the last message of a long prompt."""
    stops = check_token_ids(model, stop_token_ids).tolist()
    if not ignore_eos:
        stops += [id for id in model.stop_token_ids if id not in stops]
    if not 1 <= max_tokens <= model.max_generate_tokens:
        raise (BadRequestError if max_tokens < 1 else TooLargeError)(
            f"max_tokens is {max_tokens}, not from 1 to {model.max_generate_tokens}"
        )
    for name, value, valid, rule in (
        ("temperature", temperature, 0 <= temperature < math.inf, "finite and not negative"),
        ("top_k", top_k, 0 <= top_k < 2**32, "a count of tokens"),
        ("top_p", top_p, 0 < top_p <= 1, "above 0 and at most 1"),
        ("seed", seed, 0 <= seed < 2**64, "from 0 to 2**64 - 1"),
    ):
        if not valid:
            raise BadRequestError(f"{name} must be {rule}, and is {value}")
    sampling = pb.Sampling(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    return pb.GenerateRequest(
        max_tokens=operator.index(max_tokens), sampling=sampling, stop_token_ids=stops
    )


class AsyncGeneration:
    """`Generation` for asyncio. After a cancelled wait it can go on, or be closed."""

    def __init__(
        self,
        connection: Connection,
        ledger: Ledger,
        request: pb.GenerateRequest,
        should_stop: Callable[[], bool] | None,
        check_position: Callable[[], Awaitable[object]],
    ) -> None:
        self.token_ids: list[int] = []
        self.log_probabilities: list[float] = []
        self.finish: Finish | None = None
        self._connection = connection
        self._ledger = ledger
        self._request = request
        self._should_stop = should_stop
        self._check_position = check_position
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
        """See `Generation.close`."""
        with self._exclusive:
            await self._close()

    async def _close(self) -> None:
        if not self._open:
            return
        self._hang_up()
        try:
            latest = await self._await_halt()
        except RondoError as error:
            if not leaves_doubt(error):
                self._end()
            raise
        generation = latest.generation
        ours = (self._request.epoch, self._request.request_id)
        if (latest.session.epoch, generation.request_id) != ours:
            self._end()
            await self._check_position()  # The server says what became of the session.
            return
        self.token_ids[:] = generation.token_ids
        self.log_probabilities[:] = generation.log_probabilities
        self.finish = _FINISHES.get(generation.finish_reason)
        self._ledger.confirm(generation.start_position + len(self.token_ids))
        self._end()

    @property
    def _open(self) -> bool:
        return self._ledger.generation is self

    async def _start(self) -> None:
        """The caller must hold the session."""
        try:
            with self._exclusive:
                self._ledger.generation = self
                await self._receive(effort(self._ledger.model, len(self._request.prompt)))
        except BaseException:
            self._end()
            raise

    async def _receive(self, effort: float = 0) -> None:
        """The policy's limits start afresh with each response."""
        try:
            response = await self._connection.retry(self._read, self._connection.allowance(effort))
            count = len(self.token_ids) + len(response.token_ids)
            if response.position != self._request.position + len(self._request.prompt) + count:
                raise RondoError("the server skipped or repeated tokens of a generation")
        except RondoError as error:
            if not leaves_doubt(error):
                self._end()
            raise
        self.token_ids += response.token_ids
        self.log_probabilities += response.log_probabilities
        self.finish = _FINISHES.get(response.finish_reason)
        self._ledger.confirm(response.position)
        if self.finish:
            self._end()

    async def _read(self, timeout: float) -> pb.GenerateResponse:
        resumed = self._stream is None
        if (stream := self._stream) is None:
            self._request.skip_tokens = len(self.token_ids)
            call = self._connection.stream(
                "Generate", self._request, pb.GenerateResponse, self._ledger.id, timeout
            )
            stream = self._stream = ResponseStream(call, self._connection.waiter)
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

    async def _await_halt(self) -> pb.GetSessionResponse:
        """The server notices the end of a call a little after the client does."""
        deadline = time.monotonic() + self._connection.policy.timeout
        while time.monotonic() < deadline:
            latest = await self._connection.get_generation(self._request.model, self._ledger.id)
            ours = latest.generation.request_id == self._request.request_id
            if not (ours and latest.session.generating):
                return latest
            await self._connection.waiter.sleep(_POLL_SECONDS)
        raise TransportError(grpc.StatusCode.DEADLINE_EXCEEDED, "the generation did not stop")

    def _hang_up(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            stream.close()

    def _end(self) -> None:
        """Closing the session calls this too, perhaps while another thread reads."""
        self._hang_up()
        with BOOKKEEPING:
            if self._open:
                self._ledger.generation = None
