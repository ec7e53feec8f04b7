"""The HTTP routes of OpenAI's Responses API."""

import re
from contextlib import closing
from dataclasses import replace
from functools import partial

import msgspec
from fastapi import APIRouter, Request, Response

from kvrelay.api import request as schema
from kvrelay.api.answer import Answer
from kvrelay.api.auth import Caller
from kvrelay.api.http.delivery import Deliveries
from kvrelay.api.http.messages import EventStream, json_response, named_events, read_json
from kvrelay.api.request import MAX_REQUEST_BYTES, JsonObject, Message
from kvrelay.api.responses.answers import ResponseFormatter
from kvrelay.api.responses.requests import FIELD_NAMES, ResponsesRequest, parse_response_request
from kvrelay.api.responses.store import ResponseStore, Turn
from kvrelay.api.service import Service
from kvrelay.api.translation.bodies import callers_names
from kvrelay.errors import InvalidRequestError, invalid

RELAXED_ONE_BY_ONE = 3
"""This many tools may lose their default strictness alone. After that, all do, since each try compiles a grammar."""


def add_responses_routes(router: APIRouter, service: Service, deliveries: Deliveries) -> None:
    """Add the routes to a router that has authenticated each call and set `request.state.caller`."""
    routes = _Routes(service, deliveries)
    router.post("/v1/responses")(routes.create_response)
    router.get("/v1/responses/{name}")(routes.show_response)
    router.delete("/v1/responses/{name}")(routes.delete_response)


class _Routes:
    def __init__(self, service: Service, deliveries: Deliveries) -> None:
        self._service = service
        self._deliveries = deliveries
        self._store = ResponseStore()

    async def create_response(self, request: Request) -> Response:
        service = self._service
        caller = request.state.caller
        service.check_capacity(caller)
        parsed = await read_json(service, request, parse_response_request)
        service.check_model(parsed.body.model)
        previous_id = parsed.body.previous_response_id
        previous = self._store.get(caller.tenant, previous_id, "previous_response_id").turn if previous_id else None
        history = await self._history(request, previous) if previous else []
        with callers_names(FIELD_NAMES):
            asked = parsed.after(history).for_model(parsed.body.model)
            answer = await self._start(asked, set(parsed.strict_by_default), caller)
        headers = self._deliveries.begin(request, answer)
        on_finish = partial(self._keep, request, parsed, previous)
        response = ResponseFormatter(answer, answer.adapter or service.name, parsed.echoed, on_finish)
        if parsed.body.stream:
            return EventStream(named_events(response.events()), headers)
        return json_response(await response.whole(), headers=headers)

    async def show_response(self, request: Request, name: str) -> Response:
        if request.query_params.get("stream") == "true":
            raise invalid("stream", "is not supported for a stored response")
        return Response(self._store.get(request.state.caller.tenant, name).body, media_type="application/json")

    async def delete_response(self, request: Request, name: str) -> Response:
        self._store.delete(request.state.caller.tenant, name)
        return json_response({"id": name, "object": "response", "deleted": True})

    async def _history(self, request: Request, previous: Turn) -> list[Message]:
        """Return the conversation so far. It counts against the limits on inputs, as if it were in the body."""
        inputs, tenant, size = self._service.inputs, request.state.caller.tenant, previous.conversation_size
        if size > MAX_REQUEST_BYTES:
            raise invalid("previous_response_id", f"its conversation is over the limit of {MAX_REQUEST_BYTES} bytes")
        request.state.held.enter_context(closing(inputs.hold(tenant, size)))
        return await inputs.run(tenant, size, previous.conversation)

    async def _start(self, request: schema.Request, strict_by_default: set[int], caller: Caller) -> Answer:
        """Start the answer. A tool that is strict only by default stops being so if its schema cannot be enforced."""
        refusals = 0
        while True:
            try:
                return await self._service.answer(request, caller)
            except InvalidRequestError as error:
                refusals += 1
                relaxed = _blamed_tools(error, strict_by_default)
                if not relaxed:
                    raise
            if refusals > RELAXED_ONE_BY_ONE:
                relaxed = strict_by_default
            request = _without_strictness(request, relaxed)
            strict_by_default = strict_by_default - relaxed

    async def _keep(
        self, request: Request, parsed: ResponsesRequest, previous: Turn | None, response: JsonObject, output: Message
    ) -> None:
        def encode() -> tuple[bytes, Turn]:
            return msgspec.json.encode(response), Turn(previous, [*parsed.messages, output])

        if parsed.body.store:
            tenant = request.state.caller.tenant
            body, turn = await self._service.inputs.run(tenant, request.state.body_bytes + len(output.content), encode)
            self._store.add(tenant, response["id"], body, turn)


def _blamed_tools(error: InvalidRequestError, suspects: set[int]) -> set[int]:
    """Return the suspects that may have caused the error: the one that it names, or all if it names only `tools`."""
    named = re.match(r"tools(?:\[(\d+)\])?", error.field or "")
    if not named:
        return set()
    return suspects & {int(named[1])} if named[1] else suspects


def _without_strictness(request: schema.Request, indexes: set[int]) -> schema.Request:
    tools = [
        tool.model_copy(update={"strict": False}) if index in indexes else tool
        for index, tool in enumerate(request.options.tools)
    ]
    return replace(request, options=request.options.model_copy(update={"tools": tools}))
