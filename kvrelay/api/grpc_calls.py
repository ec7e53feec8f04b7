"""What every gRPC service does with a call: who made it, and its prompt."""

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
from kvrelay.protobuf import to_plain
from kvrelay.v1 import kvrelay_pb2 as pb

Call = grpc.aio.ServicerContext[Any, Any]


def headers_of(call: Call) -> dict[str, Any]:
    metadata: Any = call.invocation_metadata()
    return dict(tuple(metadata or ()))


def caller_of(service: Service, call: Call, read_only: bool = False) -> Caller:
    return service.access.caller(headers_of(call), read_only)


def prompt_in(message: pb.GenerateRequest | pb.CreateContextRequest, text_field: str) -> tuple[Prompt, dict[str, Any]]:
    """With the other fields that are set."""
    check_count("messages", message.messages, MAX_ITEMS)
    fields = to_plain(message)
    given = {text_field: fields.pop(text_field, None), "token_ids": fields.pop("token_ids")}
    prompt = only_prompt(given | {"messages": check(MESSAGES, fields.pop("messages"), "messages")})
    return prompt, {name: value for name, value in fields.items() if value != ""}
