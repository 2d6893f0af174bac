"""The client of Rondo, a gRPC server for recurrent layers. Start from `Client` or `AsyncClient`."""

from rondo import errors
from rondo._blocking import Client, Pipeline, Session
from rondo._client import AsyncClient
from rondo._info import ModelInfo, ServerInfo, SessionInfo, Snapshot, TensorInfo
from rondo._message import Result, Step
from rondo._pipeline import AsyncPipeline
from rondo._retry import RetryPolicy
from rondo._session import AsyncSession
from rondo.errors import RondoError

__all__ = [
    "AsyncClient",
    "AsyncPipeline",
    "AsyncSession",
    "Client",
    "ModelInfo",
    "Pipeline",
    "Result",
    "RetryPolicy",
    "RondoError",
    "ServerInfo",
    "Session",
    "SessionInfo",
    "Snapshot",
    "Step",
    "TensorInfo",
    "errors",
]
