"""kvrelay's Python API: the names below. Every submodule except `kvrelay.v1` is internal."""

from kvrelay.client import AsyncClient, Client, Options
from kvrelay.errors import DeadlineExceededError, InvalidRequestError, KvrelayError, UnavailableError
from kvrelay.results import (
    Choice,
    Chunk,
    ClusterStatus,
    Completion,
    LinkStatus,
    Logprob,
    Prediction,
    Report,
    Timings,
    TokenSources,
    TransferResult,
    Usage,
    WorkerStatus,
)

__all__ = [
    "AsyncClient",
    "Choice",
    "Chunk",
    "Client",
    "ClusterStatus",
    "Completion",
    "DeadlineExceededError",
    "InvalidRequestError",
    "KvrelayError",
    "LinkStatus",
    "Logprob",
    "Options",
    "Prediction",
    "Report",
    "Timings",
    "TokenSources",
    "TransferResult",
    "UnavailableError",
    "Usage",
    "WorkerStatus",
]
