"""The HTTP routes that turn a prompt into tokens and back, with vLLM's fields."""

from typing import Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from kvrelay.api.http.messages import json_response, read_json
from kvrelay.api.openai.fields import chat_messages, tools
from kvrelay.api.request import TOKEN_IDS, JsonObject, Options, Prompt, check, check_options, only_prompt
from kvrelay.api.service import Service
from kvrelay.api.translation.bodies import Items, NeutralValues, WireObject, parse
from kvrelay.errors import invalid


class TokenizeBody(WireObject):
    neutral_values: ClassVar[NeutralValues] = {"media_io_kwargs": ({},), "mm_processor_kwargs": ({},)}

    model: str | None = Field(None, max_length=1024)
    prompt: str | None = None
    messages: Items = Field([])
    tools: Items = Field([])
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = Field({})
    return_token_strs: bool = False


class DetokenizeBody(WireObject):
    model: str | None = Field(None, max_length=1024)
    tokens: Any


def add_token_routes(router: APIRouter, service: Service) -> None:
    """Add the routes to a router that has authenticated each call and set `request.state.caller`."""

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        caller = request.state.caller
        body, prompt, options = await read_json(service, request, _parse_tokenize)
        service.check_model(body.model)
        # A chat template writes its own special tokens, whatever `add_special_tokens` says.
        add_bos = prompt.is_chat or body.add_special_tokens is not False
        tokens = await service.tokenize(prompt, options, caller, add_bos) if prompt.content else []
        spelt = await service.token_pieces(tokens, caller) if body.return_token_strs else None
        return json_response(
            {"count": len(tokens), "max_model_len": service.max_model_len, "tokens": tokens, "token_strs": spelt}
        )

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        model, tokens = await read_json(service, request, _parse_detokenize)
        service.check_model(model)
        return json_response({"prompt": await service.detokenize(tokens, request.state.caller)})


def _parse_tokenize(fields: JsonObject) -> tuple[TokenizeBody, Prompt, Options]:
    body = parse(TokenizeBody, fields)
    prompt = only_prompt({"prompt": body.prompt, "messages": chat_messages(body.messages)})
    if prompt.is_chat and body.add_special_tokens:
        raise invalid("add_special_tokens", "should be false with messages, because the chat template writes them")
    options = {
        "tools": tools(body.tools),
        "add_generation_prompt": body.add_generation_prompt,
        "continue_final_message": body.continue_final_message,
        "chat_template_kwargs": body.chat_template_kwargs,
    }
    return body, prompt, check_options(options)


def _parse_detokenize(fields: JsonObject) -> tuple[str | None, list[int]]:
    body = parse(DetokenizeBody, fields)
    return body.model, check(TOKEN_IDS, body.tokens, "tokens")
