"""The HTTP routes for named contexts."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import TypeAdapter
from starlette.convertors import PathConvertor, register_url_convertor

from kvrelay.api.contexts.operations import in_parts
from kvrelay.api.contexts.writer import ContextProgress, Steps
from kvrelay.api.http.messages import json_response, read_json, server_sent
from kvrelay.api.openai.requests import parse_context, parse_lifetime
from kvrelay.api.request import APPEND_OPTIONS, CONTEXT_OPTIONS, REPLACE_OPTIONS, JsonObject
from kvrelay.api.service import Service
from kvrelay.results import Context


class _NameConvertor(PathConvertor):
    """A context's name may contain slashes and line breaks, and Starlette's `path` matches no line break."""

    regex = "(?s:.+)"


register_url_convertor("context_name", _NameConvertor())


def add_context_routes(router: APIRouter, service: Service) -> None:
    """Add the routes to a router that has authenticated each call and set `request.state.caller`."""

    @router.post("/v1/contexts")
    async def create(request: Request) -> Response:
        service.check_capacity(request.state.caller)
        prompt, options, streamed = await read_json(service, request, partial(parse_context, CONTEXT_OPTIONS))
        return await _respond(request, service.create_context(prompt, options, request.state.caller), streamed)

    @router.post("/v1/contexts/{name:context_name}/append")
    async def append(request: Request, name: str) -> Response:
        return await change(request, name, APPEND_OPTIONS)

    @router.post("/v1/contexts/{name:context_name}/replace")
    async def replace(request: Request, name: str) -> Response:
        return await change(request, name, REPLACE_OPTIONS)

    async def change(request: Request, name: str, schema: TypeAdapter[Any]) -> Response:
        service.check_capacity(request.state.caller)
        prompt, options, streamed = await read_json(service, request, partial(parse_context, schema))
        return await _respond(request, service.change_context(name, prompt, options, request.state.caller), streamed)

    @router.get("/v1/contexts")
    async def list_all(request: Request) -> Response:
        found = await service.contexts.describe(request.state.caller)
        shown = [_shown(context) async for part in in_parts(found) for context in part]
        return json_response({"object": "list", "data": shown})

    @router.get("/v1/contexts/usage")
    async def usage(request: Request) -> Response:
        tenants = await service.contexts.usage(request.state.caller)
        return json_response({"object": "list", "data": [{"object": "context.usage", **vars(one)} for one in tenants]})

    @router.get("/v1/contexts/{name:context_name}")
    async def show(request: Request, name: str) -> Response:
        [found] = await service.contexts.describe(request.state.caller, name)
        return json_response(_shown(found))

    @router.patch("/v1/contexts/{name:context_name}")
    async def extend(request: Request, name: str) -> Response:
        ttl_s = (await read_json(service, request, parse_lifetime)).ttl_seconds
        return json_response(_shown(await service.contexts.extend(name, ttl_s, request.state.caller)))

    @router.delete("/v1/contexts/{name:context_name}")
    async def delete(request: Request, name: str) -> Response:
        identifier = await service.contexts.delete(name, request.state.caller)
        return json_response({"id": identifier, "object": "context", "deleted": True})


async def _respond(request: Request, steps: Steps, streamed: bool) -> Response:
    # The first event is awaited before responding, so that a refusal gets its own HTTP status.
    events = _events(await anext(steps), steps)
    if streamed:
        return StreamingResponse(server_sent(events), media_type="text/event-stream")
    async with aclosing(events):
        async for event in events:
            if "id" not in event and await request.is_disconnected():
                break
    return json_response(event)


async def _events(first: ContextProgress | Context, rest: Steps) -> AsyncGenerator[JsonObject, None]:
    async with aclosing(rest):
        yield _shown(first)
        async for step in rest:
            yield _shown(step)


def _shown(step: ContextProgress | Context) -> JsonObject:
    if isinstance(step, Context):
        return {"object": "context", **vars(step)}
    return {"object": "context.progress", **step._asdict()}
