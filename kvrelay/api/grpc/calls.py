"""Helpers that the gRPC services share: they identify a caller, and write with a deadline."""

import asyncio
from typing import Any

import grpc
from google.protobuf.message import Message

from kvrelay.api.auth import Caller
from kvrelay.api.output_buffer import UNREAD_S
from kvrelay.api.service import Service
from kvrelay.errors import KvrelayError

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
