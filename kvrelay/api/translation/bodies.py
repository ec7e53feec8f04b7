"""Validates the objects in a request's body, and names a bad field as the caller knows it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field, TypeAdapter, model_validator
from pydantic_core import PydanticCustomError

from kvrelay.api.request import MAX_ITEMS, JsonObject, Options, StrictModel, check, check_count, check_options
from kvrelay.errors import InvalidRequestError, invalid

Shape = TypeVar("Shape", bound="WireObject")

Items = Annotated[list[Any], Field(max_length=MAX_ITEMS)]
"""A list whose items are validated one at a time, each by its `type`."""
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
NeutralValues = Mapping[str, tuple[object, ...]]
FieldNames = Mapping[str, str]
"""This maps a regex for the start of the validator's name for a field to its replacement in the caller's name."""

PASSED_OPTIONS = (
    "cache_salt",
    "chat_template_kwargs",
    "frequency_penalty",
    "ignore_eos",
    "include_stop_str_in_output",
    "logit_bias",
    "min_p",
    "min_tokens",
    "presence_penalty",
    "priority",
    "repetition_penalty",
    "seed",
    "skip_special_tokens",
    "stop_token_ids",
    "temperature",
    "top_k",
    "top_p",
)
"""These fields have the same name and meaning as in Chat Completions."""
KVRELAY_OPTIONS = ("route", "restore", "codec", "context")
KVRELAY_NAMES: FieldNames = {name: f"kvrelay.{name}" for name in KVRELAY_OPTIONS}


class WireObject(StrictModel):
    """An object in a body. A null field counts as absent, and an unknown field is refused by name."""

    without_effect: ClassVar[tuple[str, ...]] = ()
    """These fields cannot change the answer, so they are dropped."""
    neutral_values: ClassVar[NeutralValues] = {}
    """kvrelay lacks these features, so it accepts each field only at a value that turns the feature off."""

    @model_validator(mode="before")
    @classmethod
    def _effective_fields(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MAX_ITEMS:
            raise PydanticCustomError("too_long", f"has {len(fields)} fields, and the limit is {MAX_ITEMS}")
        return {
            name: value
            for name, value in fields.items()
            if value is not None and name not in cls.without_effect and value not in cls.neutral_values.get(name, ())
        }


def parse(shape: type[Shape], value: object, field: str = "") -> Shape:
    parsed: Shape = check(_adapter(shape), value, field)
    return parsed


def parse_by_type(shapes: Mapping[str, type[Shape]], value: object, field: str, default: str | None = None) -> Shape:
    """Validate an object as the shape that its `type` names. `default` is the type of an object that has none."""
    if not isinstance(value, dict):
        raise invalid(field, "should be an object")
    kind = value.get("type") or default
    if not isinstance(kind, str):
        raise invalid(f"{field}.type", f"should be one of {', '.join(shapes)}")
    if kind not in shapes:
        raise invalid(f"{field}.type", f"{kind[:64]!r} is not supported; the supported types are {', '.join(shapes)}")
    return parse(shapes[kind], value | {"type": None}, field)


def as_blocks(content: object, field: str, text_type: str) -> Iterator[tuple[object, str]]:
    """Yield each block of some content, with its field's name. Plain text counts as one block of `text_type`."""
    if isinstance(content, str):
        yield {"type": text_type, "text": content}, field
    elif isinstance(content, list):
        check_count(field, content, MAX_ITEMS)
        for index, block in enumerate(content):
            yield block, f"{field}[{index}]"
    else:
        raise invalid(field, "should be text or a list")


def take_options(body: JsonObject) -> JsonObject:
    """Remove from the body the fields that need no translation, and return them under the validator's names."""
    check_count("body", body, MAX_ITEMS)
    return {name: body.pop(name, None) for name in PASSED_OPTIONS} | take_kvrelay_options(body)


def take_kvrelay_options(body: JsonObject) -> JsonObject:
    """Remove the `kvrelay` object from the body, and return its options that are not null."""
    own = body.pop("kvrelay", None)
    if own is not None and not isinstance(own, dict):
        raise invalid("kvrelay", "should be an object")
    for name in KVRELAY_OPTIONS:
        if body.get(name) is not None:
            raise invalid(name, "belongs inside the kvrelay object")
    check_count("kvrelay", own, MAX_ITEMS)
    options = {name: value for name, value in (own or {}).items() if value is not None}
    for name in options.keys() - KVRELAY_OPTIONS:
        raise invalid(f"kvrelay.{name[:64]}", "is not supported")
    return options


def thinking_switches(is_on: bool) -> JsonObject:
    """Return the chat template variables that turn reasoning on or off. DeepSeek's templates read `thinking`."""
    return {"enable_thinking": is_on, "thinking": is_on}


def effort_variables(effort: Effort | None) -> JsonObject:
    return {"reasoning_effort": effort} | thinking_switches(effort != "none") if effort else {}


def build_options(fields: JsonObject, template_kwargs: JsonObject) -> Options:
    """Validate the options that are not None. The caller's own `chat_template_kwargs` override `template_kwargs`."""
    options = check_options({name: value for name, value in fields.items() if value is not None})
    return options.model_copy(update={"chat_template_kwargs": template_kwargs | options.chat_template_kwargs})


@contextmanager
def callers_names(names: FieldNames) -> Iterator[None]:
    """Rename the field of an `InvalidRequestError` by the first of `names` that matches it."""
    try:
        yield
    except InvalidRequestError as error:
        for pattern, replacement in names.items():
            field, matches = re.subn(rf"^{pattern}(?!\w)", replacement, error.field or "")
            if matches:
                raise type(error)(f"{field}: {str(error).removeprefix(f'{error.field}: ')}", field) from None
        raise


@cache
def _adapter(shape: type[WireObject]) -> TypeAdapter[Any]:
    return TypeAdapter(shape)
