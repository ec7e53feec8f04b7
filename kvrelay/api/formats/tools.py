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

    @property
    def needs_grammar(self) -> bool:
        restricted = len(self.allowed) < len(self.offered) or not self.parallel
        return restricted or any(tool.enforced for tool in self.allowed)


def tool_use(options: Options) -> ToolUse | None:
    """Return what the request allows, or None if it has no tools."""
    choice = options.tool_choice
    if not options.tools:
        return None
    offered = []
    for index, tool in enumerate(options.tools):
        field = f"tools[{index}].parameters"
        enforced = tool.strict or choice.mode == "required"
        schema = _of_object(tool.parameters, field) if enforced else tool.parameters or {}
        offered.append(OfferedTool(tool.name, field, schema, enforced))
    names = set(choice.names)
    allowed = [] if choice.mode == "none" else [tool for tool in offered if not names or tool.name in names]
    return ToolUse(tuple(offered), tuple(allowed), choice.mode == "required", options.parallel_tool_calls)


def _of_object(schema: JsonObject | None, field: str) -> JsonObject:
    """Narrow a schema to objects, which is what arguments are."""
    if not schema:
        return NO_ARGUMENTS
    declared = schema.get("type", "object")
    if "object" not in (declared if isinstance(declared, list) else [declared]):
        raise invalid(field, f'should have the "type" "object", not {declared!r:.80}')
    return schema | ANY_ARGUMENTS
