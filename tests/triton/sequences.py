"""Sequences through an unmodified tritonclient."""

import queue
import uuid

import numpy as np
import pytest
import tritonclient.grpc as triton
from processes import PATIENCE_SECONDS
from tritonclient.utils import InferenceServerException, np_to_triton_dtype


def tensors(arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array
        )
        for name, array in arrays.items()
    ]


def parameter(result, name):
    value = result.get_response().parameters[name]
    return getattr(value, value.WhichOneof("parameter_choice"))


def after(result, request_id):
    """The parameters that make the next request run exactly once."""
    place = {name: parameter(result, name) for name in ("rondo_position", "rondo_epoch")}
    return {**place, "rondo_request_id": request_id}


def joined(results, name="output"):
    return np.concatenate([result.as_numpy(name) for result in results])


def refused(pattern):
    return pytest.raises(InferenceServerException, match=pattern)


class Unary:
    def __init__(self, address, headers=None):
        self.client = triton.InferenceServerClient(address)
        self.headers = headers

    def close(self):
        self.client.close()

    def infer(self, **request):
        return self.client.infer(**request, headers=self.headers)


class Stream(Unary):
    def __init__(self, address, headers=None):
        super().__init__(address)
        self.replies = queue.Queue()
        self.client.start_stream(
            lambda result, error: self.replies.put(error or result), headers=headers
        )

    def send(self, **request):
        self.client.async_stream_infer(**request)

    def receive(self):
        reply = self.replies.get(timeout=PATIENCE_SECONDS)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def infer(self, **request):
        self.send(**request)
        return self.receive()


class Sequence:
    def __init__(self, caller, model="kda", sequence_id=None):
        self.caller, self.model = caller, model
        self.id = uuid.uuid4().hex if sequence_id is None else sequence_id

    def request(self, inputs, start=False, end=False, **options):
        return {
            "model_name": self.model,
            "inputs": tensors(inputs) if isinstance(inputs, dict) else inputs,
            "sequence_id": self.id,
            "sequence_start": start,
            "sequence_end": end,
            **options,
        }

    def append(self, inputs, **options):
        return self.caller.infer(**self.request(inputs, **options))

    def send(self, inputs, **options):
        self.caller.send(**self.request(inputs, **options))

    def position(self):
        return parameter(self.append({}), "rondo_position")
