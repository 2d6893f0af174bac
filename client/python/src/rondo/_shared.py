"""Tensors that stay off the wire, in memory that is shared with a server on the same host."""

import ctypes
import importlib
import math
import mmap
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rondo._arrays import from_numpy
from rondo._autograd import recorded, refusing_backward
from rondo._info import ModelInfo, TensorInfo
from rondo._tracker import new_id
from rondo.errors import BadRequestError, TooLargeError
from rondo.v1 import rondo_pb2 as pb

_ALIGNMENT = 256  # That of cudaMalloc.


class Region:
    """The inputs and the output of one message at a time, with a row for each token."""

    inputs: dict[str, Any]
    output: Any

    def __init__(self, model: ModelInfo, max_tokens: int, name: str, device: object) -> None:
        if model.kind == "language_model":
            raise BadRequestError("shared memory is for operators and layers, not token ids")
        if max_tokens < 1:
            raise BadRequestError(f"max_tokens must be positive, and is {max_tokens}")
        self.model = model
        self.max_tokens = max_tokens
        self.name = name
        self._torch: Any = None
        self._device: Any = None
        if device is not None:
            self._torch = importlib.import_module("torch")
            self._device = self._torch.device(device)
        self._in_flight = False
        self._places: list[tuple[TensorInfo, int]] = []  # The inputs' offsets, then the output's.
        self._bytes = 0
        for info in (*model.inputs, *model.outputs):
            self._places.append((info, self._bytes))
            self._bytes += -(-max_tokens * _row_bytes(info) // _ALIGNMENT) * _ALIGNMENT

    def allocate(self) -> AbstractContextManager[pb.RegisterRegionRequest]:
        """The request must be made within the block."""
        return self._allocate_on_gpu() if self._on_gpu else self._allocate_on_host()

    def synchronize(self) -> None:
        """The server must find the inputs complete, and the output unread."""
        if self._on_gpu:
            self._torch.cuda.current_stream(self._device).synchronize()

    def claim(self, tokens: int) -> None:
        """Until `release`. Called under `CLAIMS_LOCK`."""
        if self._in_flight:
            raise RuntimeError("each message in flight needs a shared batch of its own")
        if tokens > self.max_tokens:
            raise TooLargeError(f"{tokens} tokens do not fit a batch of {self.max_tokens}")
        self._in_flight = True

    def release(self) -> None:
        self._in_flight = False

    def name_rows(self, request: pb.AppendRequest, first_row: int) -> None:
        *inputs, output = (
            pb.SharedTensor(
                name=info.name, region=self.name, offset=at + first_row * _row_bytes(info)
            )
            for info, at in self._places
        )
        request.shared_inputs.extend(inputs)
        request.shared_output.CopyFrom(output)

    def collect(self, rows: slice, result: pb.AppendResult) -> None:
        """An output that the server could not write comes on the wire."""
        [info] = self.model.outputs
        for output in result.outputs:
            array = np.frombuffer(bytearray(output.data), info.dtype).reshape(-1, *info.shape)
            self.output[rows] = from_numpy(array, self._device)

    @property
    def _on_gpu(self) -> bool:
        return self._device is not None and self._device.type == "cuda"

    @contextmanager
    def _allocate_on_host(self) -> Iterator[pb.RegisterRegionRequest]:
        key = f"/rondo-{new_id()}"
        descriptor = os.open(f"/dev/shm{key}", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            os.posix_fallocate(descriptor, 0, self._bytes)  # Or a full /dev/shm would be a SIGBUS.
            memory = np.frombuffer(mmap.mmap(descriptor, self._bytes), np.uint8)
            arrays: list[NDArray[Any]] = [
                self._view(memory, i, at, i.dtype) for i, at in self._places
            ]
            self._adopt([from_numpy(array, self._device) for array in arrays])
            yield pb.RegisterRegionRequest(name=self.name, system_key=key, bytes=self._bytes)
        finally:  # The server has opened it by now, and with no name it cannot be left behind.
            os.close(descriptor)
            os.unlink(f"/dev/shm{key}")

    @contextmanager
    def _allocate_on_gpu(self) -> Iterator[pb.RegisterRegionRequest]:
        torch = self._torch
        with torch.cuda.device(self._device):
            memory = torch.zeros(self._bytes, dtype=torch.uint8, device=self._device)
            handle, offset = _export(memory.data_ptr())
        self._device = memory.device
        self._adopt(
            [self._view(memory, i, at, getattr(torch, i.dtype.name)) for i, at in self._places]
        )
        yield pb.RegisterRegionRequest(
            name=self.name, cuda_handle=handle, offset=offset, bytes=self._bytes
        )

    def _view(self, memory: Any, info: TensorInfo, at: int, dtype: object) -> Any:  # noqa: ANN401
        flat = memory[at : at + self.max_tokens * _row_bytes(info)]
        return flat.view(dtype).reshape(self.max_tokens, *info.shape)

    def _adopt(self, tensors: list[Any]) -> None:
        *inputs, self.output = tensors
        self.inputs = {info.name: t for info, t in zip(self.model.inputs, inputs, strict=True)}


class SharedBatchBase:
    """What plain and asyncio batches have without a call."""

    def __init__(self, region: Region) -> None:
        self._region = region

    @property
    def inputs(self) -> Mapping[str, Any]:
        """The model's inputs by name, each with `max_tokens` rows. Write into them."""
        return MappingProxyType(self._region.inputs)

    @property
    def output(self) -> Any:  # noqa: ANN401
        """Has a step's output in the same rows as its inputs, until the next message."""
        return refusing_backward(self._region.output, recorded(self._region.inputs.values()))


def _row_bytes(info: TensorInfo) -> int:
    return math.prod(info.shape) * info.dtype.itemsize


def _export(address: int) -> tuple[bytes, int]:
    """The IPC handle of the allocation that holds a device address, and the offset within it."""
    driver = ctypes.CDLL("libcuda.so.1")
    base, handle = ctypes.c_uint64(), ctypes.create_string_buffer(64)
    code = driver.cuMemGetAddressRange_v2(ctypes.byref(base), None, ctypes.c_uint64(address))
    if code := code or driver.cuIpcGetMemHandle(handle, base):
        raise OSError(
            f"CUDA cannot share this memory (error {code}); "
            "PyTorch's expandable_segments and cudaMallocAsync settings must be off"
        )
    return handle.raw, address - base.value
