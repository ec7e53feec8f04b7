"""Starts the answer to an OpenAI request's body, for HTTP routes and for gRPC batches."""

import codecs
import json
from collections.abc import Callable
from dataclasses import replace

import msgspec
import pydantic_core

from kvrelay.api.answer import Answer
from kvrelay.api.auth import Caller
from kvrelay.api.limits.element_counts import check_json
from kvrelay.api.openai.requests import Delivery, OpenAIRequest, parse_chat, parse_completion, with_callers_field_name
from kvrelay.api.openai.responses import ChatResponse, Json, Response, TextResponse
from kvrelay.api.service import Service
from kvrelay.errors import InvalidRequestError, UnknownModelError, invalid

PARSED_AT_ONCE_BYTES = 1 << 20
CALLS: dict[str, tuple[Callable[[Json], OpenAIRequest], type[TextResponse | ChatResponse]]] = {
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
    try:
        answer = await service.answer(replace(parsed.request, background=background), caller)
    except InvalidRequestError as error:
        raise with_callers_field_name(error, parsed.field_names) from None
    return answer, shape(answer, service.name), parsed.delivery


def check_model(service: Service, name: str | None) -> None:
    if name and name != service.name:
        raise UnknownModelError(f"model: this server has {service.name}, not {name[:200]}", "model")


def json_object(body: bytes | bytearray) -> Json:
    check_json(body)
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        content = pydantic_core.from_json(body) if len(body) <= PARSED_AT_ONCE_BYTES else _parse_interruptibly(body)
    except ValueError as error:
        raise invalid("body", f"is not JSON in UTF-8: {error}") from None
    if not isinstance(content, dict):
        raise invalid("body", "should be a JSON object")
    return content


def _parse_interruptibly(body: bytes | bytearray) -> object:
    """Parse a large body. The GIL is released only in Python code, so each number and object calls a lambda."""
    # This pass builds nothing. It refuses lone surrogates, which `json` accepts.
    msgspec.json.decode(body, type=msgspec.Raw)
    return json.loads(
        body.decode(), parse_int=lambda text: int(text), parse_float=lambda text: float(text), object_hook=lambda it: it
    )
