"""Modules that stand in for a layer of a PyTorch model during inference."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from rondo._blocking import Client, Session, SharedBatch
from rondo._info import ModelInfo
from rondo._message import SharedStep, Step
from rondo.errors import (
    BadRequestError,
    BadTensorError,
    RondoError,
    TooLargeError,
    UnknownRegionError,
)

_SHARED_TOKENS = 1024  # A larger batch goes over the wire.


def _close_all(sessions: list[Session] | list[SharedBatch]) -> None:
    while sessions:
        # ValueError is gRPC's, if the client has closed. A session left behind can expire.
        with contextlib.suppress(RondoError, ValueError):
            sessions.pop().close()


def _close_batches(by_device: dict[Any, SharedBatch | None]) -> None:
    _close_all([batch for batch in by_device.values() if batch])


class _Rows:
    """A session for each row of a batch. They are closed when it is collected."""

    def __init__(self, client: Client, model: ModelInfo, count: int) -> None:
        self.sessions: list[Session] = []
        self.in_step = True  # False after a call that some rows may have taken, and others not.
        self.close = weakref.finalize(self, _close_all, self.sessions)
        self.sessions.extend(client.open(model) for _ in range(count))

    def select(self, rows: Sequence[int]) -> None:
        chosen = [self.sessions[row] for row in rows]
        chosen = [each.fork() if each in chosen[:at] else each for at, each in enumerate(chosen)]
        dropped = [each for each in self.sessions if each not in chosen]
        self.sessions[:] = chosen
        _close_all(dropped)


class _Served(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, client: Client, model: str | None = None) -> None:
        super().__init__()
        self.client = client
        self.model = client.info().model(model)
        if self.model.kind == "language_model":
            raise BadRequestError(f"{self.model.name!r} is not a layer or an operator")
        self._batches: dict[Any, SharedBatch | None] = {}  # By device.
        weakref.finalize(self, _close_batches, self._batches)

    def extra_repr(self) -> str:
        return repr(self.model.name)

    def _shared_batch(self, device: Any) -> SharedBatch | None:  # noqa: ANN401
        """None if the server is on another host, refuses this memory, or has no region left."""
        if device not in self._batches:
            tokens = min(_SHARED_TOKENS, self.model.max_append_tokens)
            try:
                self._batches[device] = self.client.share(self.model, tokens, device=device)
            except (BadRequestError, TooLargeError, OSError):
                self._batches[device] = None
        return self._batches[device]

    def _advance(self, rows: _Rows, inputs: dict[str, Any], mask: Any) -> Any:  # noqa: ANN401
        """Appends each row's tokens to its session. Those that `mask` leaves out give zeros."""
        first = next(iter(inputs.values()))
        shape = first.shape[:2]
        if any(tensor.shape[:2] != shape for tensor in inputs.values()) or len(shape) < 2:
            raise BadTensorError("every input must start with the dimensions [batch, tokens]")
        if shape[0] != len(rows.sessions):
            raise BadTensorError(
                f"the batch has {shape[0]} rows, not {len(rows.sessions)} as before"
            )
        if not rows.in_step:
            raise RuntimeError("an earlier call failed, so the rows' states are out of step")

        mask = first.new_ones(shape, dtype=torch.bool) if mask is None else mask.bool()
        packed = {name: tensor[mask] for name, tensor in inputs.items()}
        output = first.new_zeros((*shape, *self.model.outputs[0].shape))
        positions = [session.position for session in rows.sessions]
        try:
            output[mask] = self._append(rows.sessions, packed, mask.sum(1).tolist())
        except BaseException as error:
            refused = isinstance(error, (BadRequestError, BadTensorError))
            rows.in_step = refused and positions == [each.position for each in rows.sessions]
            raise
        return output

    def _append(self, sessions: list[Session], packed: dict[str, Any], counts: list[int]) -> Any:  # noqa: ANN401
        total = sum(counts)
        fits_a_message = total <= self.model.max_append_tokens and len(sessions) <= _SHARED_TOKENS
        outputs = self._append_shared(sessions, packed, counts) if fits_a_message else None
        if outputs is None:
            parts = zip(*(tensor.split(counts) for tensor in packed.values()), strict=True)
            rows = zip(sessions, (dict(zip(packed, p, strict=True)) for p in parts), strict=True)
            if fits_a_message:
                outputs = [each.outputs for each in self.client.append_all(Step(*r) for r in rows)]
            else:
                outputs = [session.append(inputs) for session, inputs in rows]
        return torch.cat([each["output"] for each in outputs]) if outputs else 0

    def _append_shared(
        self, sessions: list[Session], packed: dict[str, Any], counts: list[int]
    ) -> list[dict[str, Any]] | None:
        """None if the tokens must go over the wire instead."""
        total, device = sum(counts), next(iter(packed.values())).device
        batch = self._shared_batch(device)
        # Copying would cast, and would join the graphs of one call and the next.
        if not (batch and total <= _SHARED_TOKENS and _can_copy(packed, batch)):
            return None
        for name, tensor in packed.items():
            batch.inputs[name][:total] = tensor
        steps = [SharedStep(*pair) for pair in zip(sessions, counts, strict=True) if pair[1]]
        results = self.client.append_shared(batch, steps)
        forgotten = [isinstance(result.error, UnknownRegionError) for result in results]
        if any(forgotten):  # The server has restarted, so the next call shares a new batch.
            del self._batches[device]
            if all(forgotten):  # A step that committed before the restart is refused, not repeated.
                return None
        return [result.outputs for result in results]


def _can_copy(packed: dict[str, Any], batch: SharedBatch) -> bool:
    return packed.keys() == batch.inputs.keys() and all(
        (tensor.dtype, tensor.shape[1:], tensor.requires_grad)
        == (batch.inputs[name].dtype, batch.inputs[name].shape[1:], False)
        for name, tensor in packed.items()
    )


class Layer(_Served):
    """A served layer or operator. Each row of the batch has a session, which lasts between calls.

    Inputs and the output are the model's own, with the dimensions [batch, tokens] in front.
    """

    _rows: _Rows | None = None

    def forward(self, *inputs: Any, mask: Any = None, **named: Any) -> Any:  # noqa: ANN401
        """Takes the inputs by name, or in the model's order. `mask` is False at padding."""
        names = [info.name for info in self.model.inputs]
        tensors = dict(zip(names, inputs, strict=False), **named)
        if len(inputs) + len(named) != len(names) or tensors.keys() != set(names):
            raise BadTensorError(f"{self.model.name!r} takes the inputs {names}")
        if self._rows is None:
            self._rows = _Rows(self.client, self.model, len(tensors[names[0]]))
        return self._advance(self._rows, tensors, mask)

    @property
    def sessions(self) -> Sequence[Session]:
        """One for each row, or none before the first call."""
        return tuple(self._rows.sessions) if self._rows else ()

    def select(self, rows: Sequence[int]) -> None:
        """Keeps these rows in this order, as a beam search does. A repeated one is forked."""
        if self._rows is not None:
            self._rows.select([int(row) for row in rows])

    def reset(self) -> None:
        """Closes the sessions. The next call starts from zeros, with any number of rows."""
        if self._rows is not None:
            self._rows.close()
        self._rows = None


class Mixer(_Served):
    """A served layer in place of the recurrent mixer at `index` in a model of transformers.

    Its sessions belong to the model's cache: a new cache starts from zeros, and without one no
    state is kept. In place of a state the cache holds each row's number, through which this sees
    how a beam search has reordered them.
    """

    def __init__(self, client: Client, model: str | None = None, *, index: int) -> None:
        super().__init__(client, model)
        self.index = index
        self._rows: weakref.WeakKeyDictionary[Any, _Rows] = weakref.WeakKeyDictionary()

    def forward(
        self,
        hidden_states: Any,  # noqa: ANN401
        cache: Any = None,  # noqa: ANN401
        attention_mask: Any = None,  # noqa: ANN401
        **_: object,
    ) -> Any:  # noqa: ANN401
        count, tokens = hidden_states.shape[:2]
        rows = self._rows_of(cache, count)
        output = self._advance(rows, {"hidden": hidden_states}, attention_mask)
        if cache is not None:
            cache.update_conv_state(
                hidden_states.new_zeros(count, 1, tokens), self.index, conv_kernel_size=1
            )
            cache.update_recurrent_state(torch.arange(count, device=output.device), self.index)
        return output

    def _rows_of(self, cache: Any, count: int) -> _Rows:  # noqa: ANN401
        if cache is None:
            return _Rows(self.client, self.model, count)
        if cache.is_recording_past(self.index):
            raise RuntimeError("a cache whose state is on a Rondo server cannot be cropped")
        order = cache.get_recurrent_state(self.index)
        if order is None:
            self._rows[cache] = _Rows(self.client, self.model, count)
        elif cache in self._rows:
            self._rows[cache].select(order.tolist())
        else:
            raise RuntimeError("a cache whose state is on a Rondo server cannot be copied")
        return self._rows[cache]
