"""What every gRPC service does with a call: who made it, its prompt, and a client that stops reading."""

import asyncio
from typing import Any

import grpc
from google.protobuf.message import Message

from kvrelay.api.auth import Caller
from kvrelay.api.output_buffer import UNREAD_S
from kvrelay.api.request import (
    MAX_ITEMS,
    MESSAGES,
    Prompt,
    check,
    check_count,
    only_prompt,
)
from kvrelay.api.service import Service
from kvrelay.errors import KvrelayError
from kvrelay.protobuf import to_plain
from kvrelay.v1 import kvrelay_pb2 as pb

Call = grpc.aio.ServicerContext[Any, Any]


class UnreadError(KvrelayError):
    """The client has stopped reading. No status can follow a write that was cut short, so `writing` goes on."""

    def __init__(self, writing: asyncio.Future[None]) -> None:
        super().__init__(f"the client read nothing for the limit of {UNREAD_S:g} s")
        self.writing = writing


async def write_in_time(call: Call, response: Message | bytes) -> None:
    """Raise UnreadError if the client does not take the response, so that the call lets go of what it holds."""
    writing = asyncio.ensure_future(call.write(response))
    try:
        await asyncio.wait_for(asyncio.shield(writing), UNREAD_S)
    except TimeoutError:
        raise UnreadError(writing) from None


def headers_of(call: Call) -> dict[str, Any]:
    metadata: Any = call.invocation_metadata()
    return dict(tuple(metadata or ()))


def caller_of(service: Service, call: Call, read_only: bool = False) -> Caller:
    return service.auth.caller(headers_of(call), read_only)


def prompt_in(message: pb.GenerateRequest | pb.CreateContextRequest, text_field: str) -> tuple[Prompt, dict[str, Any]]:
    """With the other fields that are set."""
    check_count("messages", message.messages, MAX_ITEMS)
    fields = to_plain(message)
    given = {text_field: fields.pop(text_field, None), "token_ids": fields.pop("token_ids")}
    prompt = only_prompt(given | {"messages": check(MESSAGES, fields.pop("messages"), "messages")})
    return prompt, {name: value for name, value in fields.items() if value != ""}
