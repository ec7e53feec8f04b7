"""Translates the nested fields of Chat Completions: messages, tools, `tool_choice` and `response_format`."""

from typing import Any, Literal

from pydantic import Field, TypeAdapter

from kvrelay.api.request import (
    MAX_PARTS,
    MAX_TOOLS,
    MESSAGES,
    JsonObject,
    Message,
    Name,
    PastToolCall,
    StrictModel,
    StructuredOutputs,
    Tool,
    ToolChoice,
    check,
    check_count,
)
from kvrelay.errors import invalid

MAX_MESSAGE_FIELDS = 32
EMPTY_MESSAGE_FIELDS = ("name", "reasoning", "reasoning_content", "refusal")
"""Clients send these as empty strings when they mean nothing by them."""
CLIENT_SIDE_FIELDS = ("parsed", "parsed_arguments", "provider_specific_fields", "cache_control")
"""OpenAI's SDK and LiteLLM add the first three to an answer, which a caller may send back. The last is only a hint."""


class Function(StrictModel):
    name: Name


class NamedFunction(StrictModel):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(StrictModel):
    mode: Literal["auto", "required"]
    tools: list[NamedFunction] = Field(min_length=1, max_length=MAX_TOOLS)


class FunctionTool(StrictModel):
    type: Literal["function"] = "function"
    function: Tool


class FunctionCall(StrictModel):
    name: Name
    arguments: str = ""


class MessageCall(StrictModel):
    index: int = 0
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class SchemaFormat(StrictModel):
    name: str = ""
    description: str = ""
    json_schema: JsonObject | bool = Field(True, validation_alias="schema")
    strict: bool = False
    """The schema is enforced whether or not this is set."""


NAMED_FUNCTION = TypeAdapter(NamedFunction)
ALLOWED_TOOLS = TypeAdapter(AllowedTools)
FUNCTION_TOOL = TypeAdapter(FunctionTool)
MESSAGE_CALL = TypeAdapter(MessageCall)
PAST_CALL = TypeAdapter(PastToolCall)
SCHEMA_FORMAT = TypeAdapter(SchemaFormat)


def chat_messages(messages: object) -> list[Message]:
    if isinstance(messages, list):
        dicts = [message for message in messages if isinstance(message, dict)]
        lists = (message.get(name) for message in dicts for name in ("content", "tool_calls"))
        if (parts := sum(len(items) for items in lists if isinstance(items, list))) > MAX_PARTS:
            raise invalid("messages", f"have {parts} content parts and tool calls, and the limit is {MAX_PARTS}")
        messages = [_plain_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    return check(MESSAGES, messages, "messages")


def tools(given: object) -> list[Tool]:
    if not isinstance(given, list):
        raise invalid("tools", "should be a list")
    check_count("tools", given, MAX_TOOLS)
    return [check(FUNCTION_TOOL, _trimmed(tool), f"tools[{index}]").function for index, tool in enumerate(given)]


def tool_choice(given: Any) -> ToolChoice:
    match given:
        case "auto" | "none" | "required":
            return ToolChoice.model_validate({"mode": given})
        case {"type": "allowed_tools"}:
            allowed = check(ALLOWED_TOOLS, given.get("allowed_tools"), "tool_choice.allowed_tools")
            return ToolChoice(mode=allowed.mode, names=[tool.function.name for tool in allowed.tools])
        case dict():
            return ToolChoice(mode="required", names=[check(NAMED_FUNCTION, given, "tool_choice").function.name])
    raise invalid("tool_choice", "should be auto, none, required, or an object that names tools")


def response_format(given: Any) -> StructuredOutputs | None:
    match given:
        case {"type": "text"} if without_nulls(given).keys() == {"type"}:
            return None
        case {"type": "json_object"} if without_nulls(given).keys() == {"type"}:
            return StructuredOutputs(json_object=True)
        case {"type": "json_schema"} if without_nulls(given).keys() <= {"type", "json_schema"}:
            described = check(SCHEMA_FORMAT, _trimmed(given.get("json_schema")), "response_format.json_schema")
            return StructuredOutputs(json_schema=described.json_schema)
    raise invalid("response_format", "should have the type text, json_object, or json_schema with a json_schema object")


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _trimmed(given: object) -> object:
    """Drop the null and client-side fields of an object, and of its `function`."""
    if not isinstance(given, dict):
        return given
    kept = {name: value for name, value in without_nulls(given).items() if name not in CLIENT_SIDE_FIELDS}
    return kept | {"function": _trimmed(kept["function"])} if "function" in kept else kept


def _plain_message(message: object, field: str) -> object:
    if not isinstance(message, dict):
        return message
    check_count(field, message, MAX_MESSAGE_FIELDS)
    # A client that sends an answer back as history includes its empty tool calls, annotations and so on.
    plain = {
        name: value for name, value in message.items() if value not in (None, [], {}) and name not in CLIENT_SIDE_FIELDS
    }
    for name in EMPTY_MESSAGE_FIELDS:
        if plain.get(name) == "":
            del plain[name]
    if "reasoning_content" in plain:
        plain.setdefault("reasoning", plain.pop("reasoning_content"))
    if plain.get("role") == "developer":
        plain["role"] = "system"
    if plain.get("role") in ("assistant", "tool"):
        plain.setdefault("content", "")
    if isinstance(parts := plain.get("content"), list):
        for index, part in enumerate(parts):
            if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                raise invalid(f"{field}.content[{index}]", "only parts of type text are supported")
        plain["content"] = "\n".join(part["text"] for part in parts)
    if isinstance(calls := plain.get("tool_calls"), list):
        plain["tool_calls"] = [_past_call(call, f"{field}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return plain


def _past_call(given: object, field: str) -> PastToolCall:
    call = check(MESSAGE_CALL, _trimmed(given), field)
    arguments = call.function.arguments or "{}"
    return check(PAST_CALL, {"id": call.id, "name": call.function.name, "arguments": arguments}, field)
