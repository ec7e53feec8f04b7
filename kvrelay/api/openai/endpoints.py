"""Starts the answer to an OpenAI request's body, for HTTP routes and for gRPC batches."""

from collections.abc import Callable
from dataclasses import replace

from kvrelay.api.answer import Answer
from kvrelay.api.auth import Caller
from kvrelay.api.json_text import parse_json
from kvrelay.api.openai.answers import ChatResponse, Response, TextResponse
from kvrelay.api.openai.requests import Delivery, OpenAIRequest, parse_chat, parse_completion
from kvrelay.api.request import JsonObject
from kvrelay.api.service import Service
from kvrelay.api.translation.bodies import callers_names
from kvrelay.errors import invalid

CALLS: dict[str, tuple[Callable[[JsonObject], OpenAIRequest], type[TextResponse | ChatResponse]]] = {
    "/v1/completions": (parse_completion, TextResponse),
    "/v1/chat/completions": (parse_chat, ChatResponse),
}


async def start_answer(
    service: Service, url: str, body: bytes | bytearray, caller: Caller, background: bool = False
) -> tuple[Answer, Response, Delivery]:
    """Parse and start a request to the endpoint at `url`. The caller must close the answer."""
    if url not in CALLS:
        raise invalid("url", f"should be {' or '.join(CALLS)}, not {url[:80]!r}")
    parse, shape = CALLS[url]
    parsed = await service.inputs.run(caller.tenant, len(body), lambda: parse(json_object(body)))
    request = replace(parsed.request, background=background).for_model(parsed.delivery.model)
    with callers_names(parsed.field_names):
        answer = await service.answer(request, caller)
    return answer, shape(answer, answer.adapter or service.name, parsed), parsed.delivery


def json_object(body: bytes | bytearray) -> JsonObject:
    content = parse_json(body, "body")
    if not isinstance(content, dict):
        raise invalid("body", "should be a JSON object")
    return content
