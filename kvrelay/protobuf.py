"""Converts between gRPC's messages and statuses and kvrelay's own types. Their fields have the same names."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from google.protobuf.message import Message

from kvrelay.errors import STATUSES, InvalidRequestError, KvrelayError, QuotaExceededError
from kvrelay.results import Chunk
from kvrelay.v1.kvrelay_pb2 import GenerateStreamResponse

AnyMessage = TypeVar("AnyMessage", bound=Message)
Result = TypeVar("Result")

FIELD_TRAILER = "kvrelay-field"
REQUEST_ID_HEADER = "x-request-id"
RETRY_TRAILER = "grpc-retry-pushback-ms"
PING_EVERY_S = 20
PING_TIMEOUT_S = 30
KEEPALIVE_OPTIONS = [
    ("grpc.keepalive_time_ms", PING_EVERY_S * 1000),
    ("grpc.keepalive_timeout_ms", PING_TIMEOUT_S * 1000),
    ("grpc.http2.ping_timeout_ms", PING_TIMEOUT_S * 1000),
    ("grpc.http2.max_pings_without_data", 0),
]
"""Both ends ping during a call, so that each notices when the other's host vanishes."""


def error_from(code: str, message: str, field: str | None) -> KvrelayError:
    """Return the error for a gRPC status. A quota and an overload share one, and only the quota's names a field."""
    for kind, status in STATUSES.items():
        if status.grpc == code and issubclass(kind, KvrelayError) and (field or kind is not QuotaExceededError):
            return kind(message, field) if issubclass(kind, InvalidRequestError) else kind(message)
    return KvrelayError(message)


def to_message(value: object, kind: type[AnyMessage]) -> AnyMessage:
    return kind(**msgspec.to_builtins(value, builtin_types=(bytes,)))


def from_message(message: Message, kind: type[Result]) -> Result:
    return msgspec.convert(to_plain(message), kind)


def chunk_to_message(chunk: Chunk) -> GenerateStreamResponse:
    """Convert a chunk. Most have only text and tokens, and skip the general conversion, which is slower."""
    if chunk.usage or _has_more_than_text(chunk):
        return to_message(chunk, GenerateStreamResponse)
    return GenerateStreamResponse(index=chunk.index, text=chunk.text, token_ids=chunk.token_ids)


def chunk_from_message(message: GenerateStreamResponse) -> Chunk:
    if message.HasField("usage") or _has_more_than_text(message):
        return from_message(message, Chunk)
    return Chunk(index=message.index, text=message.text, token_ids=tuple(message.token_ids[:]))


def _has_more_than_text(chunk: Chunk | GenerateStreamResponse) -> bool:
    of_answer = chunk.logprobs or chunk.finish_reason or chunk.reasoning or chunk.tool_calls
    return bool(of_answer or chunk.prompt_token_ids or chunk.prompt_logprobs)


def to_plain(value: Any) -> Any:
    """Return a message as dicts and lists. An optional field that is not set is left out."""
    if isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, Mapping):
        return dict(value)
    if not isinstance(value, Message):
        # `list` would hold the GIL from the first of a million token ids to the last.
        are_messages = bool(value) and isinstance(value[0], Message)
        return [to_plain(item) if are_messages else item for item in value]
    return {
        field.name: to_plain(getattr(value, field.name))
        for field in value.DESCRIPTOR.fields
        if not field.has_presence or value.HasField(field.name)
    }
