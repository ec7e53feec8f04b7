"""The OpenAI-compatible HTTP routes."""

import asyncio
import codecs
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import msgspec
import pydantic_core
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kvrelay.api import openai_responses
from kvrelay.api.answer import Answer
from kvrelay.api.openai_requests import OpenAIRequest, parse_chat, parse_completion, respelt
from kvrelay.api.openai_responses import ChatResponse, Json, TextResponse
from kvrelay.api.request import MAX_REQUEST_BYTES
from kvrelay.api.service import Service
from kvrelay.errors import InvalidRequestError, KvrelayError, UnavailableError, invalid


class UnknownModelError(InvalidRequestError):
    pass


HTTP_STATUSES = {UnknownModelError: 404, InvalidRequestError: 400, UnavailableError: 503}


def http_app(service: Service) -> FastAPI:
    routes = _Routes(service)
    app = FastAPI(openapi_url=None)
    app.post("/v1/completions")(routes.completions)
    app.post("/v1/chat/completions")(routes.chat_completions)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.get("/v1/cluster")(routes.cluster)
    app.get("/health")(routes.health)
    for kind in (KvrelayError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


class _Routes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._watchers: set[asyncio.Task[None]] = set()
        self._model = {
            "id": service.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "kvrelay",
            "max_model_len": service.max_model_len,
        }

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, parse_completion, TextResponse)

    async def chat_completions(self, request: Request) -> Response:
        return await self._generate(request, parse_chat, ChatResponse)

    async def models(self) -> Response:
        return _json({"object": "list", "data": [self._model]})

    async def model(self, name: str) -> Response:
        self._check_model(name)
        return _json(self._model)

    async def cluster(self) -> Response:
        return _json(await self._service.status())

    async def health(self) -> Response:
        if not self._service.serving:
            raise UnavailableError("no request would be served")
        return _json({"status": "ok"})

    async def _generate(
        self, request: Request, parse: Callable[[Json], OpenAIRequest], shape: type[openai_responses.Response]
    ) -> Response:
        body = await _read_body(request)
        parsed = await asyncio.to_thread(lambda: parse(_json_object(body)))
        self._check_model(parsed.delivery.model)
        try:
            answer = await self._service.answer(parsed.request)
        except InvalidRequestError as error:
            raise respelt(error, parsed.spelling) from None
        watcher = asyncio.create_task(_close_when_caller_leaves(request, answer))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)

        response = shape(answer, self._service.name)
        if not parsed.delivery.stream:
            return _json(await response.whole())
        events = _server_sent(response.events(parsed.delivery.stream_options))
        return StreamingResponse(events, media_type="text/event-stream", headers={"cache-control": "no-cache"})

    def _check_model(self, name: str | None) -> None:
        if name and name != self._service.name:
            raise UnknownModelError(f"model: this server has {self._service.name}, not {name[:200]}", "model")


async def _read_body(request: Request) -> bytearray:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_REQUEST_BYTES:
            raise HTTPException(413, f"the body is larger than the limit of {MAX_REQUEST_BYTES} bytes")
    return body


def _json_object(body: bytearray) -> Json:
    try:
        content = pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise invalid("body", f"is not JSON in UTF-8: {error}") from None
    if not isinstance(content, dict):
        raise invalid("body", "should be a JSON object")
    return content


async def _close_when_caller_leaves(request: Request, answer: Answer) -> None:
    """The server also says that the caller has left once the response is complete, so this always ends."""
    try:
        while (await request.receive())["type"] != "http.disconnect":
            pass
    finally:
        answer.close()


async def _server_sent(events: AsyncIterator[Json]) -> AsyncIterator[bytes]:
    try:
        async for event in events:
            yield b"data: %b\n\n" % msgspec.json.encode(event)
    except KvrelayError as error:
        yield b"data: %b\n\n" % msgspec.json.encode(_error(error)[1])
    yield b"data: [DONE]\n\n"


async def _error_response(_: Request, error: Exception) -> Response:
    status, body = _error(error)
    return _json(body, status)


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
            "code": "model_not_found" if isinstance(error, UnknownModelError) else None,
        }
    }


def _json(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")
