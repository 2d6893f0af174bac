"""What a server says about itself, its models and its sessions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np

from rondo.errors import BadRequestError, UnknownModelError
from rondo.v1 import rondo_pb2 as pb

DTYPES: dict[pb.DataType, np.dtype[Any]] = {
    pb.DATA_TYPE_BF16: np.dtype(ml_dtypes.bfloat16),
    pb.DATA_TYPE_FP16: np.dtype("<f2"),
    pb.DATA_TYPE_FP32: np.dtype("<f4"),
    pb.DATA_TYPE_INT32: np.dtype("<i4"),
}

Tier: TypeAlias = Literal["device", "host", "disk"]
_TIERS: dict[int, Tier] = {pb.TIER_DEVICE: "device", pb.TIER_HOST: "host", pb.TIER_DISK: "disk"}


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
    """Of its recurrence, or "none" if it has only attention."""
    device: str
    """The server's."""
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    """For a language model, one for each readout."""
    state: tuple[TensorInfo, ...]
    """The tensors whose size is fixed. A snapshot of a model with attention also has `pages`."""
    max_append_tokens: int
    max_draft_tokens: int
    """0 if drafts are off."""
    session_capacity: int
    """On the device."""
    live_sessions: int
    """The caller's, in all tiers."""
    fingerprint: str
    """A snapshot fits only a model with the same."""
    same_bits: bool
    """Results do not depend on the server's load."""
    vocabulary_size: int
    """This and the next two are only of a language model."""
    stop_token_ids: tuple[int, ...]
    """Those that end a text."""
    max_generate_tokens: int
    max_context_tokens: int
    """The most that a session can have, or 0 if there is no limit."""
    state_bytes_per_token: int
    """What each token adds to a state. This and the next are 0 for a model without attention."""
    token_capacity: int
    """On the device, over all sessions."""
    default_sampling: Mapping[str, float] = field(hash=False)
    """What the checkpoint's generation_config.json comes to, by the keywords of `generate`."""
    has_tokenizer: bool
    """As stop strings and grammars need."""
    prefix_cache: bool
    speculation: bool


@dataclass(frozen=True)
class ServerInfo:
    models: tuple[ModelInfo, ...]
    version: str
    device: str
    max_message_bytes: int
    max_appends_per_message: int
    identity: str
    """The caller's, or empty if the server does not authenticate."""
    durable: bool
    """Sessions can be saved, and outlive the server."""

    def model(self, name: str | None = None) -> ModelInfo:
        """No name stands for the server's only model."""
        for model in self.models:
            if model.name == name or (name is None and len(self.models) == 1):
                return model
        names = ", ".join(model.name for model in self.models)
        if name is None:
            raise BadRequestError(f"name one of the server's models: {names}")
        raise UnknownModelError(f"unknown model {name!r}; the server has {names}")

    def language_model(self) -> ModelInfo:
        """The server's only one."""
        models = [model for model in self.models if model.kind == "language_model"]
        if len(models) != 1:
            raise BadRequestError(f"name a model: the server has {len(models)} language models")
        return models[0]


@dataclass(frozen=True)
class SessionInfo:
    model: str
    id: str
    epoch: int
    position: int
    queued_tokens: int
    rewindable_tokens: int
    tier: Tier | None
    saved_position: int | None
    """Where a crash of the server would leave it."""
    kept: bool
    """It never expires."""
    generating: bool
    rolled_back: bool
    """A crash took it back to its last save, and it has not moved since."""


@dataclass(frozen=True)
class GenerationInfo:
    start_position: int
    """Of the first token sampled."""
    token_ids: list[int]
    log_probabilities: list[float]
    top_tokens: list[dict[int, float]]
    stop_string: str | None


def server_info(wire: pb.ListModelsResponse) -> ServerInfo:
    return ServerInfo(
        models=tuple(_model_info(model, wire.device) for model in wire.models),
        version=wire.version,
        device=wire.device,
        max_message_bytes=wire.max_message_bytes,
        max_appends_per_message=wire.max_appends_per_message,
        identity=wire.identity,
        durable=wire.durable,
    )


def session_info(wire: pb.Session) -> SessionInfo:
    return SessionInfo(
        model=wire.model,
        id=wire.id,
        epoch=wire.epoch,
        position=wire.position,
        queued_tokens=wire.queued_tokens,
        rewindable_tokens=wire.rewindable_tokens,
        tier=_TIERS.get(wire.tier),
        saved_position=wire.saved_position if wire.HasField("saved_position") else None,
        kept=wire.kept,
        generating=wire.generating,
        rolled_back=wire.rolled_back,
    )


def generation_info(wire: pb.Generation) -> GenerationInfo:
    return GenerationInfo(
        start_position=wire.start_position,
        token_ids=list(wire.token_ids),
        log_probabilities=list(wire.log_probabilities),
        top_tokens=top_tokens(wire.top_tokens),
        stop_string=wire.stop_string or None,
    )


def top_tokens(places: Iterable[pb.TopTokens]) -> list[dict[int, float]]:
    return [dict(zip(top.token_ids, top.log_probabilities, strict=True)) for top in places]


def _model_info(wire: pb.ModelInfo, device: str) -> ModelInfo:
    return ModelInfo(
        name=wire.name,
        kind=wire.kind,
        family=wire.family,
        device=device,
        inputs=tuple(map(_tensor_info, wire.inputs)),
        outputs=tuple(map(_tensor_info, wire.outputs)),
        state=tuple(map(_tensor_info, wire.state)),
        max_append_tokens=wire.max_append_tokens,
        max_draft_tokens=wire.max_draft_tokens,
        session_capacity=wire.session_capacity,
        live_sessions=wire.live_sessions,
        fingerprint=wire.fingerprint,
        same_bits=wire.same_bits,
        vocabulary_size=wire.vocabulary_size,
        stop_token_ids=tuple(wire.stop_token_ids),
        max_generate_tokens=wire.max_generate_tokens,
        max_context_tokens=wire.max_context_tokens,
        state_bytes_per_token=wire.state_bytes_per_token,
        token_capacity=wire.token_capacity,
        default_sampling={key.name: value for key, value in wire.default_sampling.ListFields()},
        has_tokenizer=wire.has_tokenizer,
        prefix_cache=wire.prefix_cache,
        speculation=wire.speculation,
    )


def _tensor_info(wire: pb.TensorInfo) -> TensorInfo:
    return TensorInfo(
        name=wire.name,
        dtype=DTYPES[wire.dtype],
        shape=tuple(wire.shape),
        min=wire.min if wire.HasField("min") else None,
        max=wire.max if wire.HasField("max") else None,
    )
