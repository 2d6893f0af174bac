"""Moves snapshots, which the server makes and checks, a message's worth at a time."""

import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from rondo._arrays import Array, to_numpy
from rondo._connection import SERVICE, Connection
from rondo._credentials import FilePath
from rondo._info import ModelInfo, SessionInfo, session_info
from rondo._ledger import new_id
from rondo._progress import progress_bar
from rondo.errors import BadTensorError
from rondo.v1 import rondo_pb2 as pb

_MAX_PART_BYTES = 1 << 20


@dataclass(frozen=True)
class Snapshot:
    position: int
    data: bytes = field(repr=False)
    """The bytes of a safetensors file."""

    @cached_property
    def state(self) -> dict[str, NDArray[np.float32]]:
        """A copy of its tensors, by name."""
        return safetensors.numpy.load(self.data)


def pack_state(model: ModelInfo, state: Mapping[str, Array] | Array) -> Snapshot:
    """A lone array stands for the tensor `state`."""
    named = state if isinstance(state, Mapping) else {"state": state}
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
    return await _download(connection, model, id, lambda: _replacing(Path(path).resolve()))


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
    # gRPC draws the parts on threads of its own, and that of a failed attempt may outlast it.
    lock = Lock()

    def parts() -> Iterator[pb.ImportSessionRequest]:
        yield pb.ImportSessionRequest(header=header)
        for start in range(0, size, part_bytes):
            with lock:
                if file.closed:
                    return
                file.seek(start)
                data = file.read(part_bytes)
                advance(start + len(data))
            yield pb.ImportSessionRequest(data=data)

    with io.BytesIO(source.data) if isinstance(source, Snapshot) else open(source, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        with progress_bar(show_progress, size, "B") as advance:
            try:
                response: pb.ImportSessionResponse = await connection.retry(
                    lambda timeout: connection.waiter.call(
                        method, parts(), timeout, connection.metadata([id])
                    )
                )
            finally:
                with lock:
                    file.close()
    return session_info(response.session)


async def _download(
    connection: Connection,
    model: str,
    id: str,
    new_file: Callable[[], AbstractContextManager[BinaryIO]],
) -> int:
    """Each attempt writes a new file. Returns the snapshot's position."""
    request = pb.ExportSessionRequest(model=model, session=id)

    def write(parts: Iterator[pb.ExportSessionResponse]) -> int:
        position = 0
        with new_file() as file:
            for part in parts:
                position = part.position
                file.write(part.data)
        return position

    async def attempt(timeout: float) -> int:
        call = connection.stream("ExportSession", request, pb.ExportSessionResponse, id, timeout)
        try:
            return await connection.waiter.block(lambda: write(call))
        finally:
            call.cancel()

    return await connection.retry(attempt)


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` once it is whole and synced."""
    if path.exists() and not path.is_file():
        raise OSError(f"cannot write a snapshot to {path}: it is not a regular file")
    temporary = path.with_name(f".rondo-{new_id()}.tmp")
    try:
        with temporary.open("xb") as file:
            if path.exists():
                temporary.chmod(path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
