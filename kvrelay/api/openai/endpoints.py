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
from kvrelay.errors import UnknownModelError, invalid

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
    check_model(service, parsed.delivery.model)
    with callers_names(parsed.field_names):
        answer = await service.answer(replace(parsed.request, background=background), caller)
    return answer, shape(answer, service.name, parsed), parsed.delivery


def check_model(service: Service, name: str | None) -> None:
    if name and name != service.name:
        raise UnknownModelError(f"model: this server has {service.name}, not {name[:200]}", "model")


def json_object(body: bytes | bytearray) -> JsonObject:
    content = parse_json(body, "body")
    if not isinstance(content, dict):
        raise invalid("body", "should be a JSON object")
    return content
