"""Translates the bodies of OpenAI requests into validated `Request`s."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, Strict, TypeAdapter

from kvrelay.api.json_text import parse_json
from kvrelay.api.openai.fields import chat_messages, response_format, tool_choice, tools, without_nulls
from kvrelay.api.request import (
    JSON_OBJECT,
    LIFETIME,
    MAX_ITEMS,
    MAX_LOGPROBS,
    TEXT,
    TOKEN_IDS,
    Lifetime,
    Parsed,
    Prompt,
    Request,
    Seed,
    StrictModel,
    check,
    check_choices,
    check_count,
    check_options,
    only_prompt,
)
from kvrelay.api.translation.bodies import (
    KVRELAY_NAMES,
    Effort,
    FieldNames,
    callers_names,
    effort_variables,
    take_kvrelay_options,
)
from kvrelay.errors import invalid

COMPLETION_MAX_TOKENS = 16
RESPONSE_FORMAT_NAMES: FieldNames = {
    r"structured_outputs\.json": "response_format.json_schema.schema",
    "structured_outputs.*": "response_format",
}
WITHOUT_EFFECT = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "return_mm_kwargs",
    "safety_identifier",
    "service_tier",
    "session_id",
    "spaces_between_special_tokens",
    "store",
    "stream_interval",
    "truncation_side",
    "user",
}
# kvrelay lacks these features, so it accepts each field only at a value that turns the feature off.
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "bad_words": ([],),
    "best_of": (1,),
    "documents": ([],),
    "early_stopping": (False,),
    "ec_transfer_params": ({},),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "kv_transfer_params": ({},),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "media_io_kwargs": ({},),
    "mm_processor_kwargs": ({},),
    "modalities": (["text"],),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "routed_experts_prompt_start": (0,),
    "suffix": ("",),
    "thinking_token_budget": (-1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "watermarking": (False,),
}


class StreamOptions(StrictModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class Delivery(StrictModel):
    model: str | None = Field(None, max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    include_reasoning: bool = True
    return_tokens_as_token_ids: bool = False


class ChatLogprobs(StrictModel):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)


DELIVERY = TypeAdapter(Delivery)
CHAT_LOGPROBS = TypeAdapter(ChatLogprobs)
SEEDS = TypeAdapter(list[Annotated[Seed, Strict()]])
REASONING_EFFORT: TypeAdapter[Effort] = TypeAdapter(Effort)


@dataclass(frozen=True)
class OpenAIRequest:
    request: Request
    delivery: Delivery
    field_names: FieldNames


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
    messages = chat_messages(fields.pop("messages", []))
    wanted = check(CHAT_LOGPROBS, _take(fields, ChatLogprobs))
    if wanted.logprobs:
        fields["logprobs"] = wanted.top_logprobs
    elif wanted.top_logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    if "reasoning_effort" in fields:
        effort = check(REASONING_EFFORT, fields.pop("reasoning_effort"), "reasoning_effort")
        variables = check(JSON_OBJECT, fields.get("chat_template_kwargs", {}), "chat_template_kwargs")
        fields["chat_template_kwargs"] = effort_variables(effort) | variables
    return _finish([Prompt("messages", messages)], fields)


def parse_context(schema: TypeAdapter[Parsed], body: dict[str, Any]) -> tuple[Prompt, Parsed, bool]:
    """Return the content for a context, the call's options, and whether to stream progress."""
    text, tokens = body.pop("text", None), body.pop("tokens", None)
    fields = _effective_fields(body)
    prompt = only_prompt(
        {
            "text": None if text is None else check(TEXT, text, "text"),
            "tokens": None if tokens is None else check(TOKEN_IDS, tokens, "tokens"),
            "messages": chat_messages(fields.pop("messages", [])),
        }
    )
    streamed = check(DELIVERY, {"stream": fields.pop("stream", False)}).stream
    return prompt, check(schema, fields), streamed


def parse_lifetime(body: dict[str, Any]) -> Lifetime:
    return check(LIFETIME, _effective_fields(body))


def _finish(prompts: list[Prompt], fields: dict[str, Any], default_max_tokens: int | None = None) -> OpenAIRequest:
    field_names = {**KVRELAY_NAMES, r"(tools\[\d+\])\.(name|parameters)": r"\1.function.\2"}
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
        field_names["max_tokens"] = "max_completion_tokens"
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]] if fields["stop"] else []
    if isinstance(fields.get("stream_options"), dict):
        fields["stream_options"] = without_nulls(fields["stream_options"])
    delivery = check(DELIVERY, _take(fields, Delivery))
    own = take_kvrelay_options(fields)
    seeds = check(SEEDS, fields.pop("seed"), "seed") if isinstance(fields.get("seed"), list) else None
    if seeds is not None and len(seeds) != len(prompts):
        raise invalid("seed", f"has {len(seeds)} seeds for {len(prompts)} prompts")
    field_names |= _translate_constraints(fields)
    with callers_names(field_names):
        options = check_options(fields | own)
    return OpenAIRequest(Request(prompts, options, default_max_tokens, seeds=seeds), delivery, field_names)


def _translate_constraints(fields: dict[str, Any]) -> FieldNames:
    """Put the tools and the output's format in the validator's form, and return the field names that this changes."""
    if "tools" in fields:
        fields["tools"] = tools(fields["tools"])
    if "tool_choice" in fields:
        fields["tool_choice"] = tool_choice(fields["tool_choice"])
    if isinstance(fields.get("structured_outputs"), dict):
        structured = without_nulls(fields.pop("structured_outputs"))
        if structured.get("disable_additional_properties") is False:
            del structured["disable_additional_properties"]
        if isinstance(structured.get("json"), str):
            structured["json"] = parse_json(structured["json"].encode(), "structured_outputs.json")
        if structured:
            fields["structured_outputs"] = structured
    if formatted := response_format(fields.pop("response_format", {"type": "text"})):
        if "structured_outputs" in fields:
            raise invalid("response_format", "cannot be sent together with structured_outputs")
        fields["structured_outputs"] = formatted
        return RESPONSE_FORMAT_NAMES
    return {}


def _effective_fields(body: dict[str, Any]) -> dict[str, Any]:
    """Drop null, ignored and neutral fields. The validator refuses by name any unknown field that remains."""
    check_count("body", body, MAX_ITEMS)
    for name in body.keys() - {"prompt"}:
        check_count(name[:64], body[name], MAX_ITEMS)
    return {
        name: value
        for name, value in without_nulls(body).items()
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


def _take(fields: dict[str, Any], schema: type[StrictModel]) -> dict[str, Any]:
    return {name: fields.pop(name) for name in schema.model_fields if name in fields}
