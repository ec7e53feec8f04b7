"""The objects in the body of a Messages request, as far as kvrelay serves them."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from kvrelay.api.request import MAX_TOOLS, JsonObject, Name
from kvrelay.api.translation.bodies import Items, NeutralValues, WireObject


class CacheControl(WireObject):
    without_effect = ("scope",)

    type: Literal["ephemeral"]
    ttl: Literal["5m", "1h"] = "5m"


class Cacheable(WireObject):
    cache_control: CacheControl | None = None


class TextBlock(Cacheable):
    without_effect = ("citations", "parsed_output")

    text: str


class ThinkingBlock(Cacheable):
    without_effect = ("signature",)

    thinking: str


class ToolUseBlock(Cacheable):
    neutral_values: ClassVar[NeutralValues] = {"caller": ({"type": "direct"},)}

    id: Name
    name: Name
    input: JsonObject


class ToolResultBlock(Cacheable):
    tool_use_id: Name
    content: Any = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class Turn(WireObject):
    neutral_values: ClassVar[NeutralValues] = {"clear_at": ("never",)}

    role: Literal["system", "user", "assistant"]
    content: Any


class CustomTool(Cacheable):
    without_effect = ("eager_input_streaming",)
    neutral_values: ClassVar[NeutralValues] = {
        "allowed_callers": (["direct"],),
        "defer_loading": (False,),
        "input_examples": ([],),
    }

    name: str
    description: str | None = None
    input_schema: JsonObject
    strict: bool = False


class ToolChoice(WireObject):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool = False


class Thinking(WireObject):
    without_effect = ("display",)

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class OutputFormat(WireObject):
    type: Literal["json_schema"]
    json_schema: JsonObject = Field(alias="schema")


class OutputConfig(WireObject):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class ContextManagement(WireObject):
    edits: Items = Field([])


class ClearThinking(WireObject):
    keep: Any = None


class Body(Cacheable):
    without_effect = ("diagnostics", "inference_geo", "metadata", "service_tier", "speed")
    neutral_values: ClassVar[NeutralValues] = {"mcp_servers": ([],)}

    model: str | None = Field(None, max_length=1024)
    messages: Items
    system: Any = ""
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: Items = Field([])
    stream: bool = False
    tools: list[Any] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    context_management: ContextManagement = ContextManagement()
