"""Translates the bodies of OpenAI requests into validated `Request`s."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field, TypeAdapter

from kvrelay.api.request import (
    CONTEXT_OPTIONS,
    LIFETIME,
    MAX_ITEMS,
    MAX_LOGPROBS,
    MAX_PARTS,
    MESSAGES,
    TEXT,
    TOKEN_IDS,
    ContextOptions,
    Lifetime,
    Message,
    Prompt,
    Request,
    StrictModel,
    check,
    check_choices,
    check_count,
    check_options,
    only_prompt,
)
from kvrelay.errors import InvalidRequestError, invalid

COMPLETION_MAX_TOKENS = 16
MAX_MESSAGE_FIELDS = 32
KVRELAY_OPTIONS = ("route", "restore", "codec", "context")
WITHOUT_EFFECT = {
    "include_reasoning",
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "return_mm_kwargs",
    "safety_identifier",
    "service_tier",
    "session_id",
    "store",
    "stream_interval",
    "truncation_side",
    "user",
}
# kvrelay lacks these features, so it accepts each field only at a value that turns the feature off.
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "documents": ([],),
    "early_stopping": (False,),
    "ec_transfer_params": ({},),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_stop_str_in_output": (False,),
    "kv_transfer_params": ({},),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "media_io_kwargs": ({},),
    "min_tokens": (0,),
    "mm_processor_kwargs": ({},),
    "modalities": (["text"],),
    "priority": (0,),
    "response_format": ({"type": "text"},),
    "return_prompt_text": (False,),
    "return_token_ids": (False,),
    "return_token_offsets": (False,),
    "return_tokens_as_token_ids": (False,),
    "routed_experts_prompt_start": (0,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True, False),  # Special tokens are never shown.
    "structured_outputs": ({},),
    "suffix": ("",),
    "thinking_token_budget": (-1,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "watermarking": (False,),
}
EMPTY_MESSAGE_FIELDS = ("name", "reasoning", "reasoning_content", "refusal")
"""Clients send these as empty strings when they mean nothing by them."""


class StreamOptions(StrictModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class Delivery(StrictModel):
    model: str | None = Field(None, max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class ChatLogprobs(StrictModel):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)


DELIVERY = TypeAdapter(Delivery)
CHAT_LOGPROBS = TypeAdapter(ChatLogprobs)


@dataclass(frozen=True)
class OpenAIRequest:
    request: Request
    delivery: Delivery
    field_names: dict[str, str]
    """This maps the validator's field names to the body's, where they differ."""


def parse_completion(body: dict[str, Any]) -> OpenAIRequest:
    fields = _effective_fields(body)
    if fields.get("add_special_tokens") is True:
        del fields["add_special_tokens"]
    prompts = _prompts(fields.pop("prompt", ""))
    return _finish(prompts, fields, COMPLETION_MAX_TOKENS)


def parse_chat(body: dict[str, Any]) -> OpenAIRequest:
    fields = _effective_fields(body)
    if fields.get("add_special_tokens") is False:  # The chat template writes them.
        del fields["add_special_tokens"]
    messages = _messages(fields.pop("messages", []))
    wanted = check(CHAT_LOGPROBS, _take(fields, ChatLogprobs))
    if wanted.logprobs:
        fields["logprobs"] = wanted.top_logprobs
    elif wanted.top_logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    return _finish([Prompt("messages", messages)], fields)


def parse_context(body: dict[str, Any]) -> tuple[Prompt, ContextOptions, bool]:
    """Return a new context's prompt, its options, and whether to stream progress."""
    text, tokens = body.pop("text", None), body.pop("tokens", None)
    fields = _effective_fields(body)
    prompt = only_prompt(
        {
            "text": None if text is None else check(TEXT, text, "text"),
            "tokens": None if tokens is None else check(TOKEN_IDS, tokens, "tokens"),
            "messages": _messages(fields.pop("messages", [])),
        }
    )
    streamed = check(DELIVERY, {"stream": fields.pop("stream", False)}).stream
    return prompt, check(CONTEXT_OPTIONS, fields), streamed


def parse_lifetime(body: dict[str, Any]) -> Lifetime:
    return check(LIFETIME, _effective_fields(body))


def with_callers_field_name(error: InvalidRequestError, field_names: dict[str, str]) -> InvalidRequestError:
    """Return the error with its field renamed to the name that the caller used."""
    if error.field not in field_names:
        return error
    field = field_names[error.field]
    return type(error)(f"{field}: {str(error).removeprefix(f'{error.field}: ')}", field)


def _finish(prompts: list[Prompt], fields: dict[str, Any], default_max_tokens: int | None = None) -> OpenAIRequest:
    field_names = {name: f"kvrelay.{name}" for name in KVRELAY_OPTIONS}
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
        field_names["max_tokens"] = "max_completion_tokens"
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]] if fields["stop"] else []
    if isinstance(fields.get("stream_options"), dict):
        fields["stream_options"] = _without_nulls(fields["stream_options"])
    delivery = check(DELIVERY, _take(fields, Delivery))
    own = _own_options(fields)
    try:
        options = check_options(fields | own)
    except InvalidRequestError as error:
        raise with_callers_field_name(error, field_names) from None
    return OpenAIRequest(Request(prompts, options, default_max_tokens), delivery, field_names)


def _own_options(fields: dict[str, Any]) -> dict[str, Any]:
    own = fields.pop("kvrelay", {})
    if not isinstance(own, dict):
        raise invalid("kvrelay", "should be an object")
    for name in KVRELAY_OPTIONS:
        if name in fields:
            raise invalid(name, "belongs inside the kvrelay object")
    own = _without_nulls(own)
    for name in own.keys() - KVRELAY_OPTIONS:
        raise invalid(f"kvrelay.{name[:64]}", "is not supported")
    return own


def _effective_fields(body: dict[str, Any]) -> dict[str, Any]:
    """Drop null, ignored and neutral fields. The validator refuses by name any unknown field that remains."""
    check_count("body", body, MAX_ITEMS)
    for name in body.keys() - {"prompt"}:
        check_count(name[:64], body[name], MAX_ITEMS)
    return {
        name: value
        for name, value in _without_nulls(body).items()
        if name not in WITHOUT_EFFECT and value not in NEUTRAL_VALUES.get(name, ())
    }


def _prompts(prompt: object) -> list[Prompt]:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        check_choices(len(prompt), 1)
        return [_prompt(one, f"prompt[{index}]") for index, one in enumerate(prompt)]
    return [_prompt(prompt, "prompt")]


def _prompt(content: object, field: str) -> Prompt:
    if not isinstance(content, str | list):
        raise invalid(field, "should be text or a list of token ids")
    return Prompt(field, content if isinstance(content, str) else check(TOKEN_IDS, content, field))


def _messages(messages: object) -> list[Message]:
    if isinstance(messages, list):
        contents = (message.get("content") for message in messages if isinstance(message, dict))
        if (parts := sum(len(content) for content in contents if isinstance(content, list))) > MAX_PARTS:
            raise invalid("messages", f"have {parts} content parts, and the limit is {MAX_PARTS}")
        messages = [_plain_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    return check(MESSAGES, messages, "messages")


def _plain_message(message: object, field: str) -> object:
    if not isinstance(message, dict):
        return message
    check_count(field, message, MAX_MESSAGE_FIELDS)
    # A client that sends an answer back as history includes its empty tool calls, annotations and so on.
    plain = {name: value for name, value in message.items() if value not in (None, [], {})}
    for name in EMPTY_MESSAGE_FIELDS:
        if plain.get(name) == "":
            del plain[name]
    if plain.get("role") == "developer":
        plain["role"] = "system"
    if isinstance(parts := plain.get("content"), list):
        for index, part in enumerate(parts):
            if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                raise invalid(f"{field}.content[{index}]", "only parts of type text are supported")
        plain["content"] = "\n".join(part["text"] for part in parts)
    return plain


def _take(fields: dict[str, Any], schema: type[StrictModel]) -> dict[str, Any]:
    return {name: fields.pop(name) for name in schema.model_fields if name in fields}


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
