"""What a server says about itself, its models and its sessions."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from rondo.errors import UnknownModelError
from rondo.v1 import rondo_pb2 as pb

DTYPES: dict[pb.DataType, np.dtype[Any]] = {
    pb.DATA_TYPE_BF16: np.dtype(ml_dtypes.bfloat16),
    pb.DATA_TYPE_FP16: np.dtype("<f2"),
    pb.DATA_TYPE_FP32: np.dtype("<f4"),
}


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    """For inputs and outputs, the shape of one token."""
    min: float | None
    """With `max`, the inclusive bounds on an input's values, where it has any."""
    max: float | None


@dataclass(frozen=True)
class ModelInfo:
    name: str
    kind: str
    family: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    state: TensorInfo
    max_append_tokens: int
    max_draft_tokens: int
    """0 if drafts are off."""
    session_capacity: int
    live_sessions: int


@dataclass(frozen=True)
class ServerInfo:
    models: tuple[ModelInfo, ...]
    version: str
    device: str
    max_message_bytes: int
    max_appends_per_message: int

    def model(self, name: str) -> ModelInfo:
        for model in self.models:
            if model.name == name:
                return model
        names = ", ".join(model.name for model in self.models)
        raise UnknownModelError(f"unknown model {name!r}; the server has {names}")


@dataclass(frozen=True)
class SessionInfo:
    epoch: int
    position: int
    queued_tokens: int
    rewindable_tokens: int


@dataclass(frozen=True, eq=False)
class Snapshot:
    state: NDArray[np.float32]
    position: int


def server_info(wire: pb.ListModelsResponse) -> ServerInfo:
    return ServerInfo(
        models=tuple(map(_model_info, wire.models)),
        version=wire.version,
        device=wire.device,
        max_message_bytes=wire.max_message_bytes,
        max_appends_per_message=wire.max_appends_per_message,
    )


def session_info(wire: pb.Session) -> SessionInfo:
    return SessionInfo(wire.epoch, wire.position, wire.queued_tokens, wire.rewindable_tokens)


def _model_info(wire: pb.ModelInfo) -> ModelInfo:
    return ModelInfo(
        name=wire.name,
        kind=wire.kind,
        family=wire.family,
        inputs=tuple(map(_tensor_info, wire.inputs)),
        outputs=tuple(map(_tensor_info, wire.outputs)),
        state=_tensor_info(wire.state),
        max_append_tokens=wire.max_append_tokens,
        max_draft_tokens=wire.max_draft_tokens,
        session_capacity=wire.session_capacity,
        live_sessions=wire.live_sessions,
    )


def _tensor_info(wire: pb.TensorInfo) -> TensorInfo:
    return TensorInfo(
        name=wire.name,
        dtype=DTYPES[wire.dtype],
        shape=tuple(wire.shape),
        min=wire.min if wire.HasField("min") else None,
        max=wire.max if wire.HasField("max") else None,
    )
