"""Reads HTTP bodies, and writes answers, events and errors."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from fastapi import Request, Response
from starlette.exceptions import HTTPException

from kvrelay.api.openai_calls import UnknownModelError
from kvrelay.api.openai_responses import Json
from kvrelay.api.request import MAX_REQUEST_BYTES
from kvrelay.errors import (
    AuthenticationError,
    ContextLengthError,
    InvalidRequestError,
    KvrelayError,
    NotFoundError,
    OverloadedError,
    PermissionDeniedError,
    QuotaExceededError,
    UnavailableError,
)

SKIP_BODY_S = 2.0


HTTP_STATUSES = {
    UnknownModelError: 404,
    NotFoundError: 404,
    QuotaExceededError: 429,
    ContextLengthError: 400,
    InvalidRequestError: 400,
    PermissionDeniedError: 403,
    UnavailableError: 503,
    AuthenticationError: 401,
    OverloadedError: 429,
}
ERROR_CODES: dict[type[Exception], str] = {
    UnknownModelError: "model_not_found",
    NotFoundError: "context_not_found",
    ContextLengthError: "context_length_exceeded",
    QuotaExceededError: "insufficient_quota",
    AuthenticationError: "invalid_api_key",
    OverloadedError: "rate_limit_exceeded",
}


async def read_body(request: Request) -> bytearray:
    too_large = HTTPException(413, f"the body is larger than the limit of {MAX_REQUEST_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_REQUEST_BYTES:
            raise too_large
    request.state.body_read = True
    return body


async def server_sent(events: AsyncIterator[Json]) -> AsyncIterator[bytes]:
    try:
        async for event in events:
            yield b"data: %b\n\n" % msgspec.json.encode(event)
    except KvrelayError as error:
        yield b"data: %b\n\n" % msgspec.json.encode(_error(error)[1])
    yield b"data: [DONE]\n\n"


async def error_response(request: Request, error: Exception) -> Response:
    status, body = _error(error)
    await _skip_body(request)
    headers = {"www-authenticate": "Bearer"} if isinstance(error, AuthenticationError) else {}
    if isinstance(error, OverloadedError):
        headers["retry-after"] = f"{error.retry_after_s:.0f}"
    if status == 500:  # OpenAI's clients would otherwise send a request that kills workers twice more
        headers["x-should-retry"] = "false"
    return json_response(body, status, headers)


async def _skip_body(request: Request) -> None:
    """Closing on a caller that is still sending would reset the connection, and it would never read the refusal."""
    closes = request.headers.get("connection", "").lower() == "close" or request.scope["http_version"] == "1.0"
    if closes and "expect" not in request.headers and not getattr(request.state, "body_read", False):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SKIP_BODY_S):
                while (await request.receive()).get("more_body"):
                    pass


def _error(error: Exception) -> tuple[int, Json]:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status, message = HTTP_STATUSES.get(type(error), 500), str(error)
    return status, {
        "error": {
            "message": message,
            "type": "invalid_request_error" if status < 500 else "server_error",
            "param": error.field if isinstance(error, InvalidRequestError) else None,
            "code": ERROR_CODES.get(type(error)),
        }
    }


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, media_type="application/json")
