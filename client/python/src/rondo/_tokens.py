"""A model's inputs: checked, cut into messages, and matched with their outputs."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from rondo._arrays import Array, device_of, from_numpy, to_numpy
from rondo._info import DTYPES, ModelInfo
from rondo.errors import BadRequestError, BadTensorError
from rondo.v1 import rondo_pb2 as pb

_WIRE_DTYPES = {dtype: wire for wire, dtype in DTYPES.items()}


class Tokens:
    """Inputs with the model's names, dtypes and shapes. Their values are the server's to check.

    No tensors at all mean no tokens.
    """

    def __init__(self, model: ModelInfo, inputs: Mapping[str, Array]) -> None:
        if not isinstance(inputs, Mapping):
            raise BadTensorError(f"inputs map names to tensors; got a {type(inputs).__name__}")
        names = [info.name for info in model.inputs]
        if inputs and inputs.keys() != set(names):
            raise BadTensorError(f"model {model.name!r} takes {names}, and got {list(inputs)}")
        self._model = model
        self._device = device_of(inputs[names[0]]) if inputs else None
        self._arrays = {name: to_numpy(name, inputs[name]) for name in names if inputs}
        self.count = next((len(array) for array in self._arrays.values() if array.ndim), 0)
        for info, array in zip(model.inputs, self._arrays.values(), strict=False):
            shape = (self.count, *info.shape)
            if (array.dtype, array.shape) != (info.dtype, shape):
                raise BadTensorError(
                    f"input {info.name!r} is {array.dtype} {array.shape}, not {info.dtype} {shape}"
                )

    def cut(self, split: Sequence[int]) -> list[slice]:
        """The tokens of each message. There is at least one, and only `split` moves the cuts."""
        if any(length < 1 for length in split):
            raise BadRequestError(f"the lengths of a split must be positive; got {list(split)}")
        longest = self._model.max_append_tokens
        lengths = chain(split, repeat(split[-1] if split else self.count))
        messages: list[slice] = []
        start = 0
        while start < self.count:
            end = min(start + next(lengths), self.count)
            messages += (slice(at, min(at + longest, end)) for at in range(start, end, longest))
            start = end
        return messages or [slice(0, 0)]

    def encode(self, span: slice) -> list[pb.Tensor]:
        """Copies the tokens in `span`, in the model's order of inputs."""
        parts = ((name, array[span]) for name, array in self._arrays.items())
        return [
            pb.Tensor(name=name, dtype=_WIRE_DTYPES[a.dtype], shape=a.shape, data=a.tobytes())
            for name, a in parts
        ]

    def decode(self, results: Iterable[pb.AppendResult]) -> dict[str, Any]:
        """Joins the outputs of consecutive messages, as arrays of the same kind as the inputs."""
        parts = [tensor for result in results for tensor in result.outputs]
        outputs = {}
        for info in self._model.outputs:
            data = bytearray().join(part.data for part in parts if part.name == info.name)
            array = np.frombuffer(data, info.dtype).reshape(-1, *info.shape)
            outputs[info.name] = from_numpy(array, self._device)
        return outputs
