"""The client of Rondo, a server for recurrent models. Start from `Client` or `AsyncClient`."""

import pkgutil

from rondo import errors
from rondo._blocking import Client, Generation, Pipeline, Session, SharedBatch
from rondo._client import AsyncClient, AsyncSharedBatch
from rondo._controls import Controls, Grammar
from rondo._credentials import Credentials
from rondo._generation import AsyncGeneration
from rondo._info import GenerationInfo, ModelInfo, ServerInfo, SessionInfo, TensorInfo
from rondo._message import Result, SharedStep, Step
from rondo._pipeline import AsyncPipeline
from rondo._retry import RetryPolicy
from rondo._session import AsyncSession
from rondo._snapshots import Snapshot
from rondo.errors import RondoError

# Stubs that a user generates from our protos land in a folder of this name too.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = [
    "AsyncClient",
    "AsyncGeneration",
    "AsyncPipeline",
    "AsyncSession",
    "AsyncSharedBatch",
    "Client",
    "Controls",
    "Credentials",
    "Generation",
    "GenerationInfo",
    "Grammar",
    "ModelInfo",
    "Pipeline",
    "Result",
    "RetryPolicy",
    "RondoError",
    "ServerInfo",
    "Session",
    "SessionInfo",
    "SharedBatch",
    "SharedStep",
    "Snapshot",
    "Step",
    "TensorInfo",
    "errors",
]
