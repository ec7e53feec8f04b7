"""Builds gRPC's request messages from the prompts and options of the Python clients."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

from google.protobuf.message import Message

from kvrelay.errors import invalid
from kvrelay.results import Codec, RestoreMethod, RouteOption, ToolCall
from kvrelay.v1 import kvrelay_pb2 as pb

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids, or chat messages in OpenAI's form."""

Request = TypeVar("Request", bound=Message)


class Options(TypedDict, total=False):
    """The keyword arguments of `generate` and `stream`. None is the same as leaving one out."""

    model: str | None
    """The name of a LoRA adapter."""
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | Sequence[int] | None
    """A batch may have a seed for each prompt."""
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    logprobs: int | None
    n: int | None
    ignore_eos: bool | None
    route: RouteOption | None
    restore: RestoreMethod | None
    codec: Codec | None
    context: str | None
    min_tokens: int | None
    skip_special_tokens: bool | None
    include_stop_str_in_output: bool | None
    echo: bool | None
    prompt_logprobs: int | None
    return_token_ids: bool | None
    cache_salt: str | None
    priority: int | None
    structured_outputs: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    warm_prefix: Mapping[str, float] | None


def generate_request(prompt: Prompt, options: Options) -> pb.GenerateRequest:
    return message_of(pb.GenerateRequest, **_prompt_fields(prompt, "prompt"), **_option_fields(options))


def ask_request(
    document: str, question: str, segment_tokens: int | None, note_tokens: int | None, options: Options
) -> pb.AskRequest:
    sizes = {"segment_tokens": segment_tokens, "note_tokens": note_tokens}
    answer_options = message_of(pb.GenerateRequest, **_option_fields(options))
    return message_of(pb.AskRequest, document=document, question=question, **sizes, options=answer_options)


def _option_fields(options: Options) -> dict[str, Any]:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(Options.__annotations__)}")
    return dict(options)


def context_request(kind: type[Request], content: Prompt, **options: object) -> Request:
    return message_of(kind, **_prompt_fields(content, "text"), **options)


def batch_requests(prompts: Iterable[Prompt], options: Options) -> list[pb.GenerateBatchRequest]:
    """Build every request up front, because gRPC swallows an exception that its request iterator raises."""
    if isinstance(prompts, str):
        raise invalid("prompts", "should be a list of prompts, not one text")
    prompts = list(prompts)
    seed: Any = options.get("seed")
    seeds = list(seed) if isinstance(seed, Iterable) else [seed] * len(prompts)
    if len(seeds) != len(prompts):
        raise invalid("seed", f"has {len(seeds)} seeds for {len(prompts)} prompts")
    return [
        pb.GenerateBatchRequest(request=generate_request(prompt, options | {"seed": seed}))
        for prompt, seed in zip(prompts, seeds, strict=True)
    ]


def _prompt_fields(prompt: Prompt, text_field: str) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {text_field: prompt}
    if isinstance(prompt, bytes | Mapping) or not hasattr(prompt, "__len__"):
        raise invalid(
            text_field, f"must be text, a list of token ids or a list of messages, not {type(prompt).__name__}"
        )
    return {"messages" if len(prompt) and isinstance(prompt[0], Mapping) else "token_ids": prompt}


def message_of(kind: type[Request], **fields: Any) -> Request:
    """Build a message one field at a time, so that an error can name the field."""
    request = kind()
    for name, value in fields.items():
        try:
            if value is not None:
                request.MergeFrom(kind(**{name: CONVERSIONS[name](value) if name in CONVERSIONS else value}))
        except KeyError as error:
            raise invalid(name, f"lacks {error}") from error
        except (TypeError, ValueError, OverflowError, AttributeError) as error:
            raise invalid(name, str(error)) from error
    return request


def _message(message: Mapping[str, Any]) -> Mapping[str, Any]:
    fields = {name: value for name, value in message.items() if value not in (None, [])}
    if "reasoning_content" in fields:
        fields.setdefault("reasoning", fields.pop("reasoning_content"))
    if fields.get("role") == "developer":
        fields["role"] = "system"
    if isinstance(parts := fields.get("content"), list):
        fields["content"] = "\n".join(part["text"] for part in parts)
    return fields | {"tool_calls": [_past_call(call) for call in fields.get("tool_calls", ())]}


def _structured_outputs(structured: Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(structured.get("choice"), str):
        raise ValueError("choice should be a list of texts, not one text")
    return _with_json(structured, "json")


def _past_call(call: ToolCall | Mapping[str, Any]) -> dict[str, Any]:
    return _with_json(vars(call) if isinstance(call, ToolCall) else _flattened(call), "arguments")


def _tool_choice(choice: str | Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(choice, str):
        return {"mode": choice}
    if allowed := choice.get("allowed_tools"):
        return {"mode": allowed["mode"], "names": [_flattened(tool)["name"] for tool in allowed["tools"]]}
    return {"mode": "required", "names": [_flattened(choice)["name"]]}


def _flattened(item: Mapping[str, Any]) -> dict[str, Any]:
    """Merge OpenAI's `function` object into the tool, call or choice that has it."""
    if item.get("type", "function") != "function":
        raise ValueError(f"only the type function is supported, not {item['type']!r}")
    outer = {name: value for name, value in item.items() if name not in ("type", "function")}
    return outer | dict(item.get("function", {}))


def _with_json(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {**fields, name: _as_json(fields.get(name))}


def _as_json(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


CONVERSIONS: dict[str, Callable[[Any], object]] = {
    "messages": lambda messages: [_message(message) for message in messages],
    "stop": lambda stop: [stop] if isinstance(stop, str) else stop,
    "structured_outputs": _structured_outputs,
    "tools": lambda tools: [_with_json(_flattened(tool), "parameters") for tool in tools],
    "tool_choice": _tool_choice,
    "chat_template_kwargs": _as_json,
}
"""These turn a Python value into its field of the message, where the two differ."""
