"""Reads HTTP bodies, and writes answers, events and errors."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import msgspec
from fastapi import Request, Response
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvrelay.api.anthropic import errors as anthropic
from kvrelay.api.auth import Caller
from kvrelay.api.limits.inputs import BODY_S
from kvrelay.api.openai.endpoints import json_object
from kvrelay.api.request import MAX_REQUEST_BYTES, JsonObject
from kvrelay.api.request_log import callers_request_id, record_refusal
from kvrelay.api.service import Service
from kvrelay.errors import (
    AuthenticationError,
    BodyTooLargeError,
    DeadlineExceededError,
    InvalidRequestError,
    KvrelayError,
    OverloadedError,
    status_of,
)
from kvrelay.protobuf import REQUEST_ID_HEADER

Parsed = TypeVar("Parsed")

SKIP_BODY_S = 2.0
SEND_BYTES = 256 << 10
LINE_SEPARATOR_ESCAPES = {separator.encode(): b"\\u%04x" % ord(separator) for separator in "\x85\u2028\u2029"}
"""Readers such as `requests` also end a line at these characters, so they are escaped in an event."""


class ResponseMiddleware:
    """ASGI middleware that keeps `request.state.held` open until the response is sent, and sends it in parts.

    uvicorn would copy a whole response into the socket's buffer and call it sent, whether or not the client reads.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_parts(message: Message) -> None:
            if message["type"] == "http.response.start":
                _add_request_id(scope, MutableHeaders(scope=message))
            if len(body := message.get("body", b"")) > SEND_BYTES:
                for start in range(0, len(body), SEND_BYTES):
                    await send({**message, "body": body[start : start + SEND_BYTES], "more_body": True})
                    await asyncio.sleep(0)
                message = {**message, "body": b""}
            await send(message)

        with contextlib.ExitStack() as scope.setdefault("state", {})["held"]:
            await self._app(scope, receive, send_in_parts)


def _add_request_id(scope: Scope, headers: MutableHeaders) -> None:
    if request_id := callers_request_id(Headers(scope=scope)):
        headers[REQUEST_ID_HEADER] = request_id
    if anthropic.is_anthropic_path(scope["path"]) and REQUEST_ID_HEADER in headers:
        headers[anthropic.REQUEST_ID_HEADER] = headers[REQUEST_ID_HEADER]


def caller_of(service: Service, request: Request, read_only: bool = False) -> Caller:
    caller = request.state.caller = service.auth.caller(request.headers, read_only)
    return caller


async def read_body(service: Service, request: Request) -> bytearray:
    """Read the body, which counts against the gateway's limit on held requests until the response is sent."""
    too_large = BodyTooLargeError(f"the body is larger than the limit of {MAX_REQUEST_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise too_large
    reservation = request.state.held.enter_context(contextlib.closing(service.inputs.hold(request.state.caller.tenant)))
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_S):
            async for part in request.stream():
                body += part
                if len(body) > MAX_REQUEST_BYTES:
                    raise too_large
                reservation.resize(len(body))
    except BaseException as error:
        body.clear()  # The error's traceback keeps this frame until the next garbage collection.
        if isinstance(error, TimeoutError):
            raise DeadlineExceededError(f"the body took longer than the limit of {BODY_S:g} s to arrive") from None
        raise
    request.state.body_bytes = len(body)
    return body


async def read_json(service: Service, request: Request, parse: Callable[[JsonObject], Parsed]) -> Parsed:
    body = await read_body(service, request)
    return await service.inputs.run(request.state.caller.tenant, len(body), lambda: parse(json_object(body)))


class EventStream(Response):
    """Sends server-sent events. Its owner must end `events` if the client leaves, since it does not watch for that."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncIterator[bytes], headers: dict[str, str]) -> None:
        self._events = events
        self.status_code = 200
        self.background = None
        self.init_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        async for event in self._events:
            await send({"type": "http.response.body", "body": event, "more_body": True})
        await send({"type": "http.response.body"})


async def server_sent(events: AsyncIterator[JsonObject]) -> AsyncIterator[bytes]:
    try:
        async for event in events:
            yield b"data: %b\n\n" % _json_line(event)
    except KvrelayError as error:
        yield b"data: %b\n\n" % _json_line(openai_error(error))
    yield b"data: [DONE]\n\n"


async def named_events(events: AsyncIterator[JsonObject]) -> AsyncIterator[bytes]:
    """Encode events that are each named by their `type`. Their source reports an error as an event of its own."""
    async for event in events:
        yield b"event: %b\ndata: %b\n\n" % (event["type"].encode(), _json_line(event))


def _json_line(content: object) -> bytes:
    encoded = msgspec.json.encode(content)
    if not encoded.isascii():
        for separator, escape in LINE_SEPARATOR_ESCAPES.items():
            encoded = encoded.replace(separator, escape)
    return encoded


async def error_response(service: Service, request: Request, error: Exception) -> Response:
    status, message = _status_and_message(error)
    headers = {"www-authenticate": "Bearer"} if isinstance(error, AuthenticationError) else {}
    # Unknown routes and abandoned uploads are not counted as refused requests.
    if not isinstance(error, HTTPException | ClientDisconnect):
        tenant = request.state.caller.tenant if hasattr(request.state, "caller") else None
        headers[REQUEST_ID_HEADER] = record_refusal(service.gateway.metrics, error, request.headers, tenant)
    if status == 408:
        headers["connection"] = "close"
    elif isinstance(error, KvrelayError | HTTPException):  # Starlette lets no other error's handler read the body.
        await _skip_body(request)
    if isinstance(error, OverloadedError):
        headers["retry-after"] = f"{error.retry_after_s:.0f}"
    if status == 500:  # OpenAI's clients would otherwise retry, twice, a request that may crash workers.
        headers["x-should-retry"] = "false"
    if anthropic.is_anthropic_path(request.scope["path"]):
        body = anthropic.error_body(error, status, message, headers.get(REQUEST_ID_HEADER))
    else:
        body = openai_error(error)
    return json_response(body, status, headers)


async def _skip_body(request: Request) -> None:
    """Drain the body. Closing while the caller still sends would reset the connection and lose the error."""
    closes = request.headers.get("connection", "").lower() == "close" or request.scope["http_version"] == "1.0"
    if closes and "expect" not in request.headers and not hasattr(request.state, "body_bytes"):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SKIP_BODY_S):
                while (await request.receive()).get("more_body"):
                    pass


def _status_and_message(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    return status_of(error).http, str(error)


def openai_error(error: Exception) -> JsonObject:
    status, message = _status_and_message(error)
    return {
        "error": {
            "message": message,
            "type": "invalid_request_error" if status < 500 else "server_error",
            "param": error.field if isinstance(error, InvalidRequestError) else None,
            "code": status_of(error).openai_code,
        }
    }


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, media_type="application/json")
