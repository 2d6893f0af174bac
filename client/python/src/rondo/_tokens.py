"""A model's inputs: checked, cut into messages, and matched with their outputs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rondo._arrays import Array, device_of, from_numpy, to_numpy
from rondo._autograd import AutogradHistory, refusing_backward
from rondo._info import DTYPES, ModelInfo
from rondo.errors import BadRequestError, BadTensorError, BadValueError, ContextFullError
from rondo.v1 import rondo_pb2 as pb

_WIRE_DTYPES = {dtype: wire for wire, dtype in DTYPES.items()}
# A CPU can need minutes for a message's worth of a prompt. Shorter messages show progress, can be
# stopped, and keep what is done.
_CPU_MESSAGE_TOKENS = 512
_CPU_TOKENS_PER_TIMEOUT = 128
_CHUNK_TOKENS = 64  # Of the prefill kernels.

TokenIds: TypeAlias = Sequence[int] | Array
Readout: TypeAlias = Literal["logits", "log_probabilities", "hidden"]
READOUTS: dict[Readout | None, pb.Readout] = {
    None: pb.READOUT_UNSPECIFIED,
    "logits": pb.READOUT_LOGITS,
    "log_probabilities": pb.READOUT_LOG_PROBABILITIES,
    "hidden": pb.READOUT_HIDDEN,
}


def check_token_ids(model: ModelInfo, token_ids: object) -> NDArray[np.int32]:
    """Takes integers of any width, since tokenizers give lists and PyTorch favours int64."""
    if model.kind != "language_model":
        raise BadRequestError(f"model {model.name!r} is not a language model")
    if isinstance(token_ids, str | bytes):
        raise BadTensorError("a model takes token ids, not text: encode it with its tokenizer")
    is_list = isinstance(token_ids, Sequence)
    ids = np.asarray(token_ids) if is_list else to_numpy("token_ids", token_ids)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise BadTensorError(f"token ids are {ids.dtype} {ids.shape}, not a row of integers")
    if (outside := np.flatnonzero((ids < 0) | (ids >= model.vocabulary_size))).size:
        raise BadValueError(
            f"token id {ids[outside[0]]} at index {outside[0]} is outside the vocabulary "
            f"of 0 to {model.vocabulary_size - 1}"
        )
    return ids.astype("<i4")


def check_context(model: ModelInfo, position: int, tokens: int) -> None:
    """Refuses an input as a whole, where the server would take its first messages."""
    if 0 < model.max_context_tokens < position + tokens:
        raise ContextFullError(
            f"{tokens} tokens at position {position} would pass the max_context_tokens "
            f"({model.max_context_tokens}) of model {model.name!r}"
        )


def timeouts_needed(model: ModelInfo, tokens: int) -> float:
    """How many timeouts the server may need for these tokens. 0 if they are quick."""
    is_slow = model.kind != "operator" and _is_on_cpu(model)
    return tokens / _CPU_TOKENS_PER_TIMEOUT if is_slow else 0


def cut_messages(model: ModelInfo, start: int, end: int) -> Iterator[slice]:
    """Cuts tokens into messages. What is left after any of them would be cut in the same places."""
    longest = usual = model.max_append_tokens
    if model.kind == "language_model" and _is_on_cpu(model):
        usual = min(longest, _CPU_MESSAGE_TOKENS)
        # A few tokens on their own would take the decode kernel, and so get other bits.
        longest = min(longest, usual + _CHUNK_TOKENS - 1)
    while end - start > longest:
        yield slice(start, start + usual)
        start += usual
    yield slice(start, end)


def _is_on_cpu(model: ModelInfo) -> bool:
    return model.device.startswith("cpu")


class Tokens:
    """Inputs with the model's names, dtypes and shapes. Their values are the server's to check.

    No tensors at all mean no tokens.
    """

    def __init__(
        self,
        model: ModelInfo,
        inputs: Mapping[str, Any],
        readout: Readout | None,
        history: AutogradHistory,
    ) -> None:
        if not isinstance(inputs, Mapping):
            raise BadTensorError(f"inputs map names to tensors; got a {type(inputs).__name__}")
        names = [info.name for info in model.inputs]
        if inputs and inputs.keys() != set(names):
            raise BadTensorError(f"model {model.name!r} takes {names}, and got {list(inputs)}")
        is_language_model = model.kind == "language_model"
        if readout not in READOUTS or (readout and not is_language_model):
            raise BadRequestError(f"model {model.name!r} has no readout {readout!r}")
        self.readout = readout
        self._model = model
        self._outputs = [o for o in model.outputs if o.name == readout or not is_language_model]
        self._device = device_of(inputs[names[0]]) if inputs else None
        self._arrays = {
            name: check_token_ids(model, inputs[name])
            if is_language_model
            else to_numpy(name, inputs[name])
            for name in names
            if inputs
        }
        self.count = next((len(array) for array in self._arrays.values() if array.ndim), 0)
        for info, array in zip(model.inputs, self._arrays.values(), strict=False):
            shape = (self.count, *info.shape)
            if (array.dtype, array.shape) != (info.dtype, shape):
                raise BadTensorError(
                    f"input {info.name!r} is {array.dtype} {array.shape}, not {info.dtype} {shape}"
                )
        self._sources = history.feed(inputs.values())

    def cut(self, split: Sequence[int]) -> list[slice]:
        """The tokens of each message. There is at least one, and only `split` moves the cuts."""
        if any(length < 1 for length in split):
            raise BadRequestError(f"the lengths of a split must be positive; got {list(split)}")
        lengths = chain(split, repeat(split[-1] if split else self.count))
        messages: list[slice] = []
        start = 0
        while start < self.count:
            end = min(start + next(lengths), self.count)
            messages += cut_messages(self._model, start, end)
            start = end
        return messages or [slice(0, 0)]

    def readout_of(self, span: slice) -> Readout | None:
        """Only the logits after the last token are wanted."""
        return None if self.readout == "logits" and span.stop < self.count else self.readout

    def has_outputs(self, span: slice) -> bool:
        if self._model.kind == "language_model" and not self.readout_of(span):
            return False
        return bool(span.start < span.stop)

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
        for info in self._outputs:
            data = bytearray().join(part.data for part in parts if part.name == info.name)
            array = np.frombuffer(data, info.dtype).reshape(-1, *info.shape)
            outputs[info.name] = refusing_backward(from_numpy(array, self._device), self._sources)
        return outputs
