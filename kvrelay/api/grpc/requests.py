"""Translates gRPC's request messages into validated requests."""

from typing import Any

from kvrelay.api.json_text import parse_json
from kvrelay.api.request import (
    MAX_ITEMS,
    MAX_TOOLS,
    MESSAGES,
    QUESTION,
    WARM_PREFIX,
    Options,
    PastToolCall,
    Prompt,
    Question,
    Request,
    check,
    check_count,
    check_options,
    only_prompt,
)
from kvrelay.errors import invalid
from kvrelay.protobuf import to_plain
from kvrelay.v1 import kvrelay_pb2 as pb

ContentRequest = pb.CreateContextRequest | pb.AppendContextRequest | pb.ReplaceContextRequest


def parse_request(message: pb.GenerateRequest) -> Request:
    check_count("logit_bias", message.logit_bias, MAX_ITEMS)
    prompt, fields = prompt_in(message, "prompt")
    warm_prefix = check(WARM_PREFIX, fields.pop("warm_prefix"), "warm_prefix") if "warm_prefix" in fields else None
    return Request([prompt], _options(fields), warm_prefix=warm_prefix)


def parse_question(message: pb.AskRequest) -> tuple[Question, Options]:
    check_count("logit_bias", message.options.logit_bias, MAX_ITEMS)
    for field, _ in message.options.ListFields():
        if field.name in ("prompt", "token_ids", "messages", "warm_prefix"):
            raise invalid(field.name, "cannot be sent together with a document")
    fields = to_plain(message)
    options = {name: value for name, value in fields.pop("options", {}).items() if value not in ("", [])}
    return check(QUESTION, fields), _options(options)


def prompt_in(message: pb.GenerateRequest | ContentRequest, text_field: str) -> tuple[Prompt, dict[str, Any]]:
    """Return the message's prompt, and its other fields that are set."""
    check_count("messages", message.messages, MAX_ITEMS)
    fields = to_plain(message)
    given = {text_field: fields.pop(text_field, None), "token_ids": fields.pop("token_ids")}
    messages = fields.pop("messages")
    for one in messages:
        calls = [{name: call[name] for name in PastToolCall.model_fields if call[name]} for call in one["tool_calls"]]
        one["tool_calls"] = calls or None
    prompt = only_prompt(given | {"messages": check(MESSAGES, messages, "messages")})
    return prompt, {name: value for name, value in fields.items() if value != ""}


def _options(fields: dict[str, Any]) -> Options:
    """Validate a request's options. Those that hold a JSON value have it as text."""
    _parse_field(fields, "chat_template_kwargs")
    check_count("tools", fields.get("tools"), MAX_TOOLS)
    for index, tool in enumerate(fields.get("tools", ())):
        _parse_field(tool, "parameters", f"tools[{index}].")
    if structured := fields.get("structured_outputs"):
        _parse_field(structured, "json", "structured_outputs.")
        structured["choice"] = structured["choice"] or None
    return check_options(fields)


def _parse_field(fields: dict[str, Any], name: str, path: str = "") -> None:
    if name in fields:
        fields[name] = parse_json(fields[name].encode(), path + name)
