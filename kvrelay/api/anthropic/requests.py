"""Translates the body of a Messages request into a validated `Request`."""

import json
import re
from dataclasses import dataclass

from kvrelay.api.anthropic import shapes
from kvrelay.api.request import JsonObject, Message, PastToolCall, Prompt, Request, WarmPrefix
from kvrelay.api.translation.bodies import (
    KVRELAY_NAMES,
    FieldNames,
    as_blocks,
    build_options,
    callers_names,
    parse,
    parse_by_type,
    take_options,
    thinking_switches,
)
from kvrelay.api.translation.conversation import Conversation
from kvrelay.errors import invalid

TTL_S = {"5m": 300, "1h": 3600}
ERROR_PREFIX = "Error: "
"""Chat templates have no flag for a tool's failure, so the text of a failed result begins with this."""
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
"""Claude Code begins its system prompt with this line. It differs in each request, which would defeat the cache."""
TOOL_MODES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
BLOCKS: dict[str, dict[str, type[shapes.Cacheable]]] = {
    "system": {"text": shapes.TextBlock},
    "user": {"text": shapes.TextBlock, "tool_result": shapes.ToolResultBlock},
    "assistant": {"text": shapes.TextBlock, "thinking": shapes.ThinkingBlock, "tool_use": shapes.ToolUseBlock},
}


@dataclass(frozen=True)
class MessagesRequest:
    request: Request
    model: str | None
    stream: bool
    field_names: FieldNames


def parse_messages(fields: JsonObject) -> MessagesRequest:
    passed = take_options(fields)
    body = parse(shapes.Body, fields)
    _check_context_edits(body.context_management)
    reader = _PromptReader()
    tools = reader.read_tools(body.tools)
    messages = reader.read_messages(body)
    output_format = body.output_config.format or body.output_format
    if body.output_config.format and body.output_format:
        raise invalid("output_format", "cannot be sent together with output_config.format")
    translated = {
        "stop": body.stop_sequences,
        "tools": tools,
        "tool_choice": _tool_choice(body.tool_choice),
        "parallel_tool_calls": not body.tool_choice.disable_parallel_tool_use,
        "structured_outputs": {"json_schema": output_format.json_schema} if output_format else None,
        "continue_final_message": messages[-1].role == "assistant",
    }
    template_kwargs = thinking_switches(body.thinking.type != "disabled")
    if body.output_config.effort:
        template_kwargs["reasoning_effort"] = body.output_config.effort
    field_names = _field_names(body)
    with callers_names(field_names):
        options = build_options(passed | translated, template_kwargs)
    # Anthropic's clients rely on max_tokens shrinking to the room that the prompt leaves.
    request = Request(
        [Prompt("messages", messages)], options, fitted_max_tokens=body.max_tokens, warm_prefix=reader.warm_prefix
    )
    return MessagesRequest(request, body.model, body.stream, field_names)


class _PromptReader:
    """Reads the parts of a prompt in the order that `cache_control` counts them: tools, system, messages."""

    def __init__(self) -> None:
        self.warm_prefix: WarmPrefix | None = None
        self._conversation = Conversation("messages")

    def read_tools(self, listed: list[object]) -> list[JsonObject]:
        tools = []
        for index, value in enumerate(listed):
            tool = parse_by_type({"custom": shapes.CustomTool}, value, f"tools[{index}]", default="custom")
            described = {"name": tool.name, "description": tool.description}
            tools.append(described | {"parameters": tool.input_schema, "strict": tool.strict})
            self._note_cache_control(tool)
        return tools

    def read_messages(self, body: shapes.Body) -> list[Message]:
        for value, field in as_blocks(body.system, "system", "text"):
            block = parse_by_type({"text": shapes.TextBlock}, value, field)
            if text := BILLING_LINE.sub("", block.text):
                self._conversation.add_text("system", text)
            self._note_cache_control(block)
        system_messages = len(self._conversation)
        for index, value in enumerate(body.messages):
            self._read_turn(parse(shapes.Turn, value, f"messages[{index}]"), f"messages[{index}].content")
        messages = self._conversation.messages()
        if messages[-1:] == [Message(role="assistant", content="")]:  # An empty prefill leaves nothing to continue.
            messages.pop()
        if len(messages) <= system_messages:
            raise invalid("messages", "is empty")
        self._note_cache_control(body)
        if self.warm_prefix:
            self.warm_prefix = WarmPrefix(min(self.warm_prefix.messages, len(messages)), self.warm_prefix.seconds)
        return messages

    def _read_turn(self, turn: shapes.Turn, content_field: str) -> None:
        # Many chat templates refuse a later system message, or move it to the top, which would defeat the cache.
        role = "user" if turn.role == "system" and self._conversation.has_dialogue else turn.role
        for value, field in as_blocks(turn.content, content_field, "text"):
            block = parse_by_type(BLOCKS[turn.role], value, field)
            if isinstance(block, shapes.TextBlock):
                self._conversation.add_text(role, block.text)
            elif isinstance(block, shapes.ThinkingBlock):
                self._conversation.add_reasoning(block.thinking)
            elif isinstance(block, shapes.ToolUseBlock):
                arguments = json.dumps(block.input, ensure_ascii=False)
                self._conversation.add_call(PastToolCall(id=block.id, name=block.name, arguments=arguments))
            elif isinstance(block, shapes.ToolResultBlock):
                self._read_result(block, f"{field}.content")
            self._note_cache_control(block)

    def _read_result(self, result: shapes.ToolResultBlock, content_field: str) -> None:
        self._conversation.begin("tool", result.tool_use_id)
        prefix = ERROR_PREFIX if result.is_error or result.status == "failed" else ""
        for value, field in as_blocks(result.content or "", content_field, "text"):
            block = parse_by_type({"text": shapes.TextBlock}, value, field)
            self._conversation.add_text("tool", prefix + block.text)
            self._note_cache_control(block)
            prefix = ""

    def _note_cache_control(self, part: shapes.Cacheable) -> None:
        """Extend the warm prefix over all that has been read, if the part has a marker. The longest TTL applies."""
        if part.cache_control:
            earlier_s = self.warm_prefix.seconds if self.warm_prefix else 0
            self.warm_prefix = WarmPrefix(len(self._conversation), max(earlier_s, TTL_S[part.cache_control.ttl]))


def _tool_choice(choice: shapes.ToolChoice) -> JsonObject:
    if (choice.type == "tool") != (choice.name is not None):
        raise invalid("tool_choice.name", "should be set if the type is tool, and only then")
    return {"mode": TOOL_MODES[choice.type], "names": [choice.name] if choice.name else []}


def _check_context_edits(management: shapes.ContextManagement) -> None:
    """Refuse every edit but the one that changes nothing, which Claude Code sends."""
    for index, value in enumerate(management.edits):
        field = f"context_management.edits[{index}]"
        edit = parse_by_type({"clear_thinking_20251015": shapes.ClearThinking}, value, field)
        if edit.keep not in ("all", {"type": "all"}):
            raise invalid(f"{field}.keep", "should be all, because kvrelay does not edit a conversation")


def _field_names(body: shapes.Body) -> FieldNames:
    output_format = "output_format" if body.output_format else "output_config.format"
    return {
        **KVRELAY_NAMES,
        "stop": "stop_sequences",
        "continue_final_message": "messages",
        # A turn may become several messages, so the validator's index is not the caller's.
        r"messages\[.*": "messages",
        r"(tools\[\d+\])(\.function)?\.parameters": r"\1.input_schema",
        r"tool_choice\.names.*": "tool_choice.name",
        r"structured_outputs(\.json\w*)?": f"{output_format}.schema",
    }
