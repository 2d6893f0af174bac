"""System regions, made with tritonclient's own utilities."""

import os
import uuid
from contextlib import closing

import numpy as np
import pytest
import vectors
from sequences import Sequence, Unary, refused, tensors
from servers import serve_vectors
from tritonclient.grpc import InferRequestedOutput
from tritonclient.utils import shared_memory
from vectors import assert_same_bits, poisoned, tokens

SIZE = 1 << 16
SKIPPED = 24  # The region starts this far into its object.
OUTPUT = 1 << 15  # The output's offset in the region.


class Region:
    def __init__(self, client):
        self.name = uuid.uuid4().hex
        self.key = f"/rondo-test-{self.name}"
        self.handle = shared_memory.create_shared_memory_region(self.name, self.key, SKIPPED + SIZE)
        client.register_system_shared_memory(self.name, self.key, SIZE, SKIPPED)

    def inputs(self, arrays, but=()):
        inputs, offset = tensors(arrays), 0
        for tensor, array in zip(inputs, arrays.values(), strict=True):
            if tensor.name() not in but:
                shared_memory.set_shared_memory_region(self.handle, [array], SKIPPED + offset)
                tensor.set_shared_memory(self.name, array.nbytes, offset)
                offset += array.nbytes
        return inputs

    def outputs(self, name="output", size=SIZE - OUTPUT, offset=OUTPUT):
        output = InferRequestedOutput(name)
        output.set_shared_memory(self.name, size, offset)
        return [output]

    def read(self, result, dtype):
        response = result.get_response()
        assert response.raw_output_contents == [b""]
        shape = response.outputs[0].shape
        return shared_memory.get_contents_as_numpy(
            self.handle, dtype, shape, SKIPPED + OUTPUT
        ).copy()


@pytest.fixture
def region(client):
    region = Region(client)
    yield region
    client.unregister_system_shared_memory(region.name)
    shared_memory.destroy_shared_memory_region(region.handle)


def test_any_of_the_tensors_may_be_shared(sequence, region, decoded):
    result = sequence.append(region.inputs(tokens(0, 1)), outputs=region.outputs(), start=True)
    assert_same_bits(region.read(result, decoded.dtype), decoded[:1])
    result = sequence.append(region.inputs(tokens(1, 2), but=["k", "g"]))
    assert_same_bits(result.as_numpy("output"), decoded[1:2])
    result = sequence.append(tokens(2, 3), outputs=region.outputs())
    assert_same_bits(region.read(result, decoded.dtype), decoded[2:3])
    result = sequence.append(region.inputs(tokens(3, 3)), outputs=region.outputs(), end=True)
    assert result.as_numpy("output").shape == decoded[3:3].shape


@pytest.mark.parametrize("output", ["logits", "log_probabilities"])
def test_a_language_model_shares_too(caller, region, native, output):
    sequence, ids = Sequence(caller, "lm"), {"token_ids": np.arange(12, dtype=np.int32)}
    result = sequence.append(
        region.inputs(ids), outputs=region.outputs(output), start=True, end=True
    )
    expected = native("lm", sequence.id, ids, "--readout", output)[output]
    assert_same_bits(region.read(result, np.float32), expected)


def test_a_refusal_leaves_the_sequence_as_it_was(sequence, region, decoded):
    def attempt(why, inputs, outputs=None):
        with refused(why):
            sequence.append(inputs, outputs=outputs, start=True)

    def moved(*place):
        first, *rest = region.inputs(token)
        return [first.set_shared_memory(*place), *rest]

    sequence.append(tokens(0, 1), start=True)
    token = tokens(1, 2)
    size = next(iter(token.values())).nbytes
    attempt("REASON_BAD_VALUE", region.inputs(poisoned(token, 0)))
    attempt(r"'v' must be BF16 \[1, 2, 128\]", region.inputs(token | {"v": token["q"]}))
    attempt("'v' must be BF16", region.inputs(token | {"v": token["v"].view(np.float16)}))
    attempt(f"shared_memory_byte_size of {size}", moved(region.name, size - 1))
    attempt("no region is registered as 'nothing'", moved("nothing", size))
    attempt(f"from offset {SIZE - 1}", moved(region.name, size, SIZE - 1))
    attempt("shared_memory_byte_size is 511", token, region.outputs(size=511))
    attempt(f"from offset {SIZE - 511}", token, region.outputs(offset=SIZE - 511))
    inputs = region.inputs(token)
    os.truncate(f"/dev/shm{region.key}", 0)
    attempt("cannot read tensor", inputs)
    assert_same_bits(sequence.append(token, end=True).as_numpy("output"), decoded[1:2])


def test_regions_are_listed_and_unregistered(client, region):
    client.register_system_shared_memory("second", region.key, 8)
    status = client.get_system_shared_memory_status(region.name).regions
    assert [(s.name, s.key, s.offset, s.byte_size) for s in status.values()] == [
        (region.name, region.key, SKIPPED, SIZE)
    ]
    assert not client.get_cuda_shared_memory_status().regions
    client.unregister_cuda_shared_memory()
    assert set(client.get_system_shared_memory_status().regions) == {region.name, "second"}

    client.unregister_system_shared_memory("second")
    with refused("registered as 'second'"):
        client.get_system_shared_memory_status("second")
    assert set(client.get_system_shared_memory_status().regions) == {region.name}
    client.unregister_system_shared_memory()
    assert not client.get_system_shared_memory_status().regions


def test_shared_memory_is_off_by_default(tmp_path, region):
    with serve_vectors(tmp_path, vectors.NAMES[:1]) as address, closing(Unary(address)) as caller:
        assert "system_shared_memory" not in caller.client.get_server_metadata().extensions
        with refused("--shared-memory"):
            caller.client.register_system_shared_memory(region.name, region.key, SIZE)
