"""Moves snapshots, which the server makes and checks, a message's worth at a time."""

import io
import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any, BinaryIO

import grpc
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from rondo._arrays import Array, to_numpy
from rondo._connection import SERVICE, Connection
from rondo._credentials import FilePath
from rondo._files import replacing
from rondo._info import DTYPES, ModelInfo, SessionInfo, session_info
from rondo._progress import progress_bar
from rondo._tracker import new_id
from rondo._waiter import Waiter, ending_of
from rondo.errors import BadTensorError, TransportError
from rondo.v1 import rondo_pb2 as pb

_MAX_PART_BYTES = 1 << 20
_FILE_DTYPES = {
    "BF16": DTYPES[pb.DATA_TYPE_BF16],
    "F16": DTYPES[pb.DATA_TYPE_FP16],
    "F32": DTYPES[pb.DATA_TYPE_FP32],
}


@dataclass(frozen=True)
class Snapshot:
    position: int
    data: bytes = field(repr=False)
    """The bytes of a safetensors file."""

    @cached_property
    def state(self) -> dict[str, NDArray[Any]]:
        """A copy of its tensors, by name. All are fp32 but `pages`, which has the model's dtype."""
        # The library's own loader of bytes has no bf16.
        views = safetensors.deserialize(self.data)  # type: ignore[no-untyped-call]
        return {
            name: np.frombuffer(view["data"], _FILE_DTYPES[view["dtype"]]).reshape(view["shape"])
            for name, view in views
            if not name.startswith("rondo.")
        }


class _Watchdog:
    """Stands in for the deadline of a transfer, which may rightly take any time."""

    def __init__(self, waiter: Waiter, timeout: float) -> None:
        self._waiter = waiter
        self._timeout = timeout
        self.feed()

    def feed(self) -> None:
        """Notes progress. Any thread may call it."""
        self._deadline = time.monotonic() + self._timeout

    async def watch(self, ending: Future[Any]) -> None:
        """Returns once the transfer has ended, or raises if it stalls first."""
        while not ending.done():
            if (left := self._deadline - time.monotonic()) <= 0:
                raise TransportError(
                    grpc.StatusCode.DEADLINE_EXCEEDED,
                    f"the snapshot's transfer made no progress for {self._timeout:g} s",
                )
            await self._waiter.wait(ending, left)


def pack_state(model: ModelInfo, named: Mapping[str, Array]) -> Snapshot:
    names = [info.name for info in model.state]
    if named.keys() != set(names):
        raise BadTensorError(f"the state of model {model.name!r} is {names}, not {list(named)}")
    arrays = {}
    for info in model.state:
        array = to_numpy(info.name, named[info.name])
        if (array.dtype, array.shape) != (info.dtype, info.shape):
            raise BadTensorError(
                f"{info.name!r} is {array.dtype} {array.shape}, not {info.dtype} {info.shape}"
            )
        arrays[info.name] = np.ascontiguousarray(array)
    return Snapshot(0, safetensors.numpy.save(arrays))


async def export(connection: Connection, model: str, id: str) -> Snapshot:
    buffer = io.BytesIO()

    def emptied() -> AbstractContextManager[BinaryIO]:
        buffer.truncate(buffer.seek(0))
        return nullcontext(buffer)

    return Snapshot(await _download(connection, model, id, emptied), buffer.getvalue())


async def export_to(connection: Connection, model: str, id: str, path: FilePath) -> int:
    return await _download(connection, model, id, lambda: replacing(Path(path).resolve()))


async def upload(
    connection: Connection,
    model: str,
    id: str,
    source: Snapshot | FilePath,
    *,
    max_message_bytes: int,
    show_progress: bool,
) -> SessionInfo:
    header = pb.ImportSessionRequest.Header(model=model, session=id, request_id=new_id())
    part_bytes = min(max_message_bytes // 2, _MAX_PART_BYTES)
    method: Any = connection.channel.stream_unary(
        SERVICE + "ImportSession",
        pb.ImportSessionRequest.SerializeToString,
        pb.ImportSessionResponse.FromString,
    )
    # gRPC reads the parts on threads of its own, and that of a failed attempt may outlast it.
    lock = Lock()
    read_errors: list[OSError] = []  # gRPC would report one as a broken call.

    def parts(watchdog: _Watchdog) -> Iterator[pb.ImportSessionRequest]:
        yield pb.ImportSessionRequest(header=header)
        for start in range(0, size, part_bytes):
            with lock:
                if file.closed:
                    return
                try:
                    file.seek(start)
                    data = file.read(part_bytes)
                except OSError as error:
                    read_errors.append(error)
                    return  # The server refuses a file that is cut short.
                advance(start + len(data))
            yield pb.ImportSessionRequest(data=data)
            watchdog.feed()

    async def attempt(timeout: float) -> SessionInfo:
        watchdog = _Watchdog(connection.waiter, timeout)
        call = method.future(parts(watchdog), None, connection.metadata([id]))
        try:
            await watchdog.watch(ending_of(call))
            if read_errors:
                raise read_errors[0]
            return session_info(call.result().session)
        finally:
            call.cancel()

    with io.BytesIO(source.data) if isinstance(source, Snapshot) else open(source, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        with progress_bar(show_progress, size, "B") as advance:
            try:
                return await connection.retry(attempt, connection.policy.timeout)
            finally:
                with lock:
                    file.close()


async def _download(
    connection: Connection,
    model: str,
    id: str,
    new_file: Callable[[], AbstractContextManager[BinaryIO]],
) -> int:
    """Each attempt writes a new file. Returns the snapshot's position."""
    request = pb.ExportSessionRequest(model=model, session=id)

    def write(parts: Iterator[pb.ExportSessionResponse], watchdog: _Watchdog) -> int:
        position = 0
        with new_file() as file:
            for part in parts:
                position = part.position
                file.write(part.data)
                watchdog.feed()
        return position

    async def attempt(timeout: float) -> int:
        watchdog = _Watchdog(connection.waiter, timeout)
        call = connection.stream("ExportSession", request, pb.ExportSessionResponse, id, None)
        thread = ThreadPoolExecutor(1, "rondo-export")
        try:
            written = thread.submit(write, call, watchdog)
            # Only the call is watched: syncing a large file can be slow, and shows no progress.
            await watchdog.watch(ending_of(call, written))
            return await connection.waiter.block(written.result)
        finally:
            call.cancel()
            await connection.waiter.block(thread.shutdown)  # It removes a partial file.

    return await connection.retry(attempt, connection.policy.timeout)
