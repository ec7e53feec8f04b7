"""The HTTP routes of Anthropic's Messages API."""

from fastapi import APIRouter, Request, Response

from kvrelay.api.anthropic.answers import MessageFormatter
from kvrelay.api.anthropic.errors import MESSAGES_PATH
from kvrelay.api.anthropic.requests import parse_messages
from kvrelay.api.http.delivery import Deliveries
from kvrelay.api.http.messages import EventStream, json_response, named_events, read_json
from kvrelay.api.service import Service
from kvrelay.api.translation.bodies import callers_names
from kvrelay.errors import invalid


def add_anthropic_routes(router: APIRouter, service: Service, deliveries: Deliveries) -> None:
    """Add the routes to a router that has authenticated each call and set `request.state.caller`."""

    @router.post(MESSAGES_PATH)
    async def create_message(request: Request) -> Response:
        caller = request.state.caller
        service.check_capacity(caller)
        parsed = await read_json(service, request, parse_messages)
        service.check_model(parsed.model)
        max_tokens = parsed.request.fitted_max_tokens
        if max_tokens is None:
            raise invalid("max_tokens", "is required")
        with callers_names(parsed.field_names):
            answer = await service.answer(parsed.request.for_model(parsed.model), caller)
        headers = deliveries.begin(request, answer)
        message = MessageFormatter(answer, answer.adapter or service.name, max_tokens)
        if parsed.stream:
            return EventStream(named_events(message.events()), headers)
        return json_response(await message.whole(), headers=headers)

    @router.post(f"{MESSAGES_PATH}/count_tokens")
    async def count_tokens(request: Request) -> Response:
        parsed = await read_json(service, request, parse_messages)
        service.check_model(parsed.model)
        [prompt] = parsed.request.prompts
        with callers_names(parsed.field_names):
            tokens = await service.tokenize(prompt, parsed.request.options, request.state.caller)
        return json_response({"input_tokens": len(tokens)})
