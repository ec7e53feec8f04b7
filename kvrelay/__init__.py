"""kvrelay's Python API: the names below. Every submodule except `kvrelay.v1` is internal."""

from importlib import import_module
from typing import TYPE_CHECKING

from kvrelay.errors import (
    AuthenticationError,
    DeadlineExceededError,
    InvalidRequestError,
    KvrelayError,
    NameTakenError,
    NotFoundError,
    OverloadedError,
    PermissionDeniedError,
    QuotaExceededError,
    UnavailableError,
    VersionConflictError,
)
from kvrelay.results import (
    BatchResult,
    Calibration,
    Check,
    Choice,
    Chunk,
    ClusterStatus,
    Completion,
    Context,
    ContextUsage,
    LinkStatus,
    Logprob,
    LoraAdapter,
    MarginNote,
    Prediction,
    Rank,
    Report,
    Speculation,
    TierStatus,
    TierTokens,
    Timings,
    TokenSources,
    ToolCall,
    TransferResult,
    Usage,
    WeightsUpdate,
    WorkerStatus,
)

if TYPE_CHECKING:
    from kvrelay.client import LLM, AsyncClient, BatchError, Client, Options
else:

    def __getattr__(name: str) -> object:
        """Import the clients on first use, so that the model and its kernels can run without gRPC."""
        if name not in __all__:
            raise AttributeError(f"module 'kvrelay' has no attribute {name!r}")
        return getattr(import_module("kvrelay.client"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "LLM",
    "AsyncClient",
    "AuthenticationError",
    "BatchError",
    "BatchResult",
    "Calibration",
    "Check",
    "Choice",
    "Chunk",
    "Client",
    "ClusterStatus",
    "Completion",
    "Context",
    "ContextUsage",
    "DeadlineExceededError",
    "InvalidRequestError",
    "KvrelayError",
    "LinkStatus",
    "Logprob",
    "LoraAdapter",
    "MarginNote",
    "NameTakenError",
    "NotFoundError",
    "Options",
    "OverloadedError",
    "PermissionDeniedError",
    "Prediction",
    "QuotaExceededError",
    "Rank",
    "Report",
    "Speculation",
    "TierStatus",
    "TierTokens",
    "Timings",
    "TokenSources",
    "ToolCall",
    "TransferResult",
    "UnavailableError",
    "Usage",
    "VersionConflictError",
    "WeightsUpdate",
    "WorkerStatus",
]
