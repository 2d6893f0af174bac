"""CUDA regions. tritonclient's utilities for them need cuda-python, so this calls the driver."""

import base64
import ctypes
from contextlib import closing

import numpy as np
import vectors
from sequences import Sequence, Unary, refused, tensors
from servers import Server, write_config
from tritonclient.grpc import InferRequestedOutput
from vectors import assert_same_bits, poisoned, tokens

SIZE = 2 << 20
OUTPUT = 1 << 20  # The output's offset in the region.


class Memory:
    """An allocation on the first GPU, which lasts as long as the process."""

    def __init__(self, no_gpu):
        try:
            self.driver = ctypes.CDLL("libcuda.so.1")
        except OSError:
            no_gpu("there is no CUDA driver")
        if self.driver.cuInit(0) != 0:
            no_gpu("there is no GPU")
        context, self.base = ctypes.c_void_p(), ctypes.c_uint64()
        self.handle = ctypes.create_string_buffer(64)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        self.call("cuMemAlloc_v2", ctypes.byref(self.base), ctypes.c_size_t(SIZE))
        self.call("cuIpcGetMemHandle", self.handle, self.base)

    def call(self, name, *arguments):
        assert getattr(self.driver, name)(*arguments) == 0, name

    def inputs(self, arrays):
        inputs, offset = tensors(arrays), 0
        for tensor, array in zip(inputs, arrays.values(), strict=True):
            to = ctypes.c_uint64(self.base.value + offset)
            self.call("cuMemcpyHtoD_v2", to, array.tobytes(), ctypes.c_size_t(array.nbytes))
            tensor.set_shared_memory("gpu", array.nbytes, offset)
            offset += array.nbytes
        self.call("cuCtxSynchronize")
        return inputs

    def output(self, like):
        data, source = ctypes.create_string_buffer(like.nbytes), self.base.value + OUTPUT
        self.call("cuMemcpyDtoH_v2", data, ctypes.c_uint64(source), ctypes.c_size_t(like.nbytes))
        return np.frombuffer(data.raw, like.dtype).reshape(like.shape)


def test_a_cuda_region_gives_the_same_bits_as_the_wire(tmp_path, no_gpu):
    memory = Memory(no_gpu)
    config = write_config(tmp_path, [vectors.model("kda")], state_pool_bytes=256 << 20)
    with (
        Server("--config", config, "--shared-memory", device="cuda:0") as server,
        closing(Unary(server.address)) as caller,
    ):
        client, wire, shared = caller.client, Sequence(caller), Sequence(caller)
        client.register_cuda_shared_memory("gpu", base64.b64encode(memory.handle.raw), 0, SIZE)
        assert client.get_cuda_shared_memory_status().regions["gpu"].byte_size == SIZE
        output = InferRequestedOutput("output")
        output.set_shared_memory("gpu", SIZE - OUTPUT, OUTPUT)

        for start, stop, from_gpu in (0, 70, True), (70, 71, True), (71, 72, False):
            piece = tokens(start, stop)
            with refused("REASON_BAD_VALUE"):
                shared.append(memory.inputs(poisoned(piece, 0)), outputs=[output], start=True)
            expected = wire.append(piece, start=start == 0).as_numpy("output")
            inputs = memory.inputs(piece) if from_gpu else piece
            shared.append(inputs, outputs=[output], start=start == 0)
            assert_same_bits(memory.output(expected), expected)

        client.unregister_cuda_shared_memory()
        with refused("no region is registered"):
            shared.append(tokens(72, 73), outputs=[output])
