"""The objects in the body of a Responses request, as far as kvrelay serves them."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from kvrelay.api.request import MAX_ITEMS, MAX_LOGPROBS, MAX_TOOLS, JsonObject, Name
from kvrelay.api.translation.bodies import Effort, Items, NeutralValues, WireObject

DIRECT_CALL: NeutralValues = {"async": (False,), "async_": (False,), "caller": ({"type": "direct"},)}


class TextPart(WireObject):
    without_effect = ("annotations", "logprobs", "parsed", "prompt_cache_breakpoint")

    text: str


class MessageItem(WireObject):
    without_effect = ("id", "phase", "status")

    role: Literal["system", "developer", "user", "assistant"]
    content: Any


class ReasoningItem(WireObject):
    without_effect = ("id", "status")

    content: Items = Field([])
    summary: Items = Field([])
    encrypted_content: str = ""


class FunctionCallItem(WireObject):
    without_effect = ("id", "parsed_arguments", "status")
    neutral_values: ClassVar[NeutralValues] = DIRECT_CALL

    call_id: Name
    name: Name
    arguments: str


class FunctionOutputItem(WireObject):
    without_effect = ("id", "name", "status")
    neutral_values: ClassVar[NeutralValues] = DIRECT_CALL

    call_id: Name
    output: Any


class FunctionTool(WireObject):
    neutral_values: ClassVar[NeutralValues] = {"allowed_callers": (["direct"],), "defer_loading": (False,)}

    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class NamedFunction(WireObject):
    name: Name


class AllowedTools(WireObject):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Any] = Field(min_length=1, max_length=MAX_TOOLS)


class PlainFormat(WireObject):
    pass


class ObjectFormat(WireObject):
    pass


class SchemaFormat(WireObject):
    without_effect = ("description", "name", "strict")

    json_schema: JsonObject = Field(alias="schema")


class Text(WireObject):
    neutral_values: ClassVar[NeutralValues] = {"verbosity": ("medium",)}

    format: JsonObject = Field({"type": "text"})


class Reasoning(WireObject):
    without_effect = ("generate_summary", "summary")
    neutral_values: ClassVar[NeutralValues] = {"context": ("auto",), "mode": ("standard",)}

    effort: Effort | None = None


class Body(WireObject):
    without_effect = (
        "client_metadata",
        "include_reasoning",
        "max_tool_calls",  # This counts only the calls of built-in tools.
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "safety_identifier",
        "service_tier",
        "stream_options",
        "user",
    )
    neutral_values: ClassVar[NeutralValues] = {
        "background": (False,),
        "context_management": ([],),
        "truncation": ("disabled",),
    }

    model: str | None = Field(None, max_length=1024)
    input: Any = Field([])
    instructions: str | None = None
    previous_response_id: Name | None = None
    max_output_tokens: int | None = None
    stop: Any = None
    tools: list[Any] = Field([], max_length=MAX_TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: list[str] = Field([], max_length=MAX_ITEMS, fail_fast=True)
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    metadata: JsonObject = Field({}, max_length=16)
    store: bool = True
    stream: bool = False
