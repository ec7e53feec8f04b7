"""Helpers that the gRPC services share: they identify a caller, read a prompt, and write with a deadline."""

import asyncio
from typing import Any

import grpc
from google.protobuf.message import Message

from kvrelay.api.auth import Caller
from kvrelay.api.output_buffer import UNREAD_S
from kvrelay.api.request import MAX_ITEMS, MESSAGES, Prompt, check, check_count, only_prompt
from kvrelay.api.service import Service
from kvrelay.errors import KvrelayError
from kvrelay.protobuf import to_plain
from kvrelay.v1 import kvrelay_pb2 as pb

Call = grpc.aio.ServicerContext[Any, Any]


class UnreadError(KvrelayError):
    """The client has stopped reading. gRPC sends no status after a cancelled write, so `writing` keeps running."""

    def __init__(self, writing: asyncio.Future[None]) -> None:
        super().__init__(f"the client read nothing for the limit of {UNREAD_S:g} s")
        self.writing = writing


async def write_in_time(call: Call, response: Message | bytes) -> None:
    """Write a response. Raise UnreadError if the client does not read it, so that the call frees what it holds."""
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
    """Return the message's prompt, and its other fields that are set."""
    check_count("messages", message.messages, MAX_ITEMS)
    fields = to_plain(message)
    given = {text_field: fields.pop(text_field, None), "token_ids": fields.pop("token_ids")}
    prompt = only_prompt(given | {"messages": check(MESSAGES, fields.pop("messages"), "messages")})
    return prompt, {name: value for name, value in fields.items() if value != ""}
