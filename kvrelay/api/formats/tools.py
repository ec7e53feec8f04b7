"""Works out from a request's options which calls its answer may make."""

from dataclasses import dataclass

from kvrelay.api.request import JsonObject, Options
from kvrelay.errors import invalid

ANY_ARGUMENTS: JsonObject = {"type": "object"}
NO_ARGUMENTS: JsonObject = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class OfferedTool:
    name: str
    field: str
    """The name of the schema's field in the request, for error messages."""
    schema: JsonObject
    enforced: bool
    """Whether the grammar holds the arguments to the schema."""

    @property
    def grammar_schema(self) -> JsonObject:
        return self.schema if self.enforced else ANY_ARGUMENTS


@dataclass(frozen=True)
class ToolUse:
    offered: tuple[OfferedTool, ...]
    allowed: tuple[OfferedTool, ...]
    """The tools that may be called. There are none if `tool_choice` is "none"."""
    required: bool
    parallel: bool


def constrains_calls(options: Options) -> bool:
    """Return whether the request's calls need a grammar."""
    choice = options.tool_choice
    is_restricted = choice.mode != "auto" or bool(choice.names) or not options.parallel_tool_calls
    return any(is_restricted or tool.strict for tool in options.tools)


def tool_use(options: Options) -> ToolUse | None:
    """Return what the request allows, or None if it has no tools."""
    choice = options.tool_choice
    if not options.tools:
        return None
    names = set() if choice.mode == "none" else set(choice.names or (tool.name for tool in options.tools))
    offered = []
    for index, tool in enumerate(options.tools):
        field = f"tools[{index}].parameters"
        enforced = tool.name in names and (tool.strict or choice.mode == "required")
        schema = _of_object(tool.parameters, field) if enforced else tool.parameters or {}
        offered.append(OfferedTool(tool.name, field, schema, enforced))
    allowed = tuple(tool for tool in offered if tool.name in names)
    is_named = choice.mode == "required" and len(choice.names) == 1  # OpenAI calls a named function exactly once.
    return ToolUse(tuple(offered), allowed, choice.mode == "required", options.parallel_tool_calls and not is_named)


def _of_object(schema: JsonObject | None, field: str) -> JsonObject:
    """Narrow a schema to objects, which is what arguments are."""
    if not schema:
        return NO_ARGUMENTS
    declared = schema.get("type", "object")
    if "object" not in (declared if isinstance(declared, list) else [declared]):
        raise invalid(field, f'should have the "type" "object", not {declared!r:.80}')
    return schema | ANY_ARGUMENTS
