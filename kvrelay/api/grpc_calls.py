"""What every gRPC service does with a call: who made it, its prompt, and errors as statuses."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from kvrelay.api.access import Caller
from kvrelay.api.request import (
    MAX_ITEMS,
    MESSAGES,
    Prompt,
    check,
    check_count,
    only_prompt,
)
from kvrelay.api.service import Service
from kvrelay.errors import InvalidRequestError, KvrelayError, OverloadedError
from kvrelay.protobuf import FIELD_TRAILER, RETRY_TRAILER, status_code, to_plain
from kvrelay.v1 import kvrelay_pb2 as pb

Call = grpc.aio.ServicerContext[Any, Any]


def caller_of(service: Service, metadata: Any) -> Caller:
    return service.access.identify(dict(tuple(metadata or ())).get("authorization"))


@asynccontextmanager
async def as_statuses(call: Call) -> AsyncIterator[None]:
    try:
        yield
    except KvrelayError as error:
        await abort(call, error)


async def abort(call: Call, error: KvrelayError) -> None:
    trailers = []
    if isinstance(error, InvalidRequestError) and error.field:
        trailers.append((FIELD_TRAILER, error.field))
    if isinstance(error, OverloadedError):
        trailers.append((RETRY_TRAILER, str(round(error.retry_after_s * 1000))))
    await call.abort(status_code(error), str(error)[:1000], tuple(trailers))


def prompt_in(message: pb.GenerateRequest | pb.CreateContextRequest, text_field: str) -> tuple[Prompt, dict[str, Any]]:
    """With the other fields that are set."""
    check_count("messages", message.messages, MAX_ITEMS)
    fields = to_plain(message)
    given = {text_field: fields.pop(text_field, None), "token_ids": fields.pop("token_ids")}
    prompt = only_prompt(given | {"messages": check(MESSAGES, fields.pop("messages"), "messages")})
    return prompt, {name: value for name, value in fields.items() if value != ""}
