"""Translates the body of a Responses request into a validated `Request`."""

from dataclasses import dataclass

import msgspec

from kvrelay.api.request import MAX_ITEMS, JsonObject, Message, Options, PastToolCall, Prompt, Request, check_count
from kvrelay.api.responses import shapes
from kvrelay.api.translation.bodies import (
    KVRELAY_NAMES,
    FieldNames,
    WireObject,
    as_blocks,
    build_options,
    callers_names,
    effort_variables,
    parse,
    parse_by_type,
    take_options,
)
from kvrelay.api.translation.conversation import Conversation, Speaker, with_later_system_as_user
from kvrelay.errors import invalid

INCLUDE_LOGPROBS = "message.output_text.logprobs"
ITEMS: dict[str, type[WireObject]] = {
    "message": shapes.MessageItem,
    "reasoning": shapes.ReasoningItem,
    "function_call": shapes.FunctionCallItem,
    "function_call_output": shapes.FunctionOutputItem,
}
TEXT_PARTS = dict.fromkeys(("input_text", "output_text"), shapes.TextPart)
REASONING_PARTS = dict.fromkeys(("reasoning_text", "summary_text"), shapes.TextPart)
FORMATS: dict[str, type[WireObject]] = {
    "text": shapes.PlainFormat,
    "json_object": shapes.ObjectFormat,
    "json_schema": shapes.SchemaFormat,
}
TOOL_CHOICES: dict[str, type[WireObject]] = {"function": shapes.NamedFunction, "allowed_tools": shapes.AllowedTools}
FIELD_NAMES: FieldNames = {
    **KVRELAY_NAMES,
    "max_tokens": "max_output_tokens",
    # Several items may become one message, so the validator's index is not the caller's.
    "messages.*": "input",
    r"(tools\[\d+\])\.function": r"\1",
    r"tool_choice\..*": "tool_choice",
    r"structured_outputs\.json(_schema)?": "text.format.schema",
    "structured_outputs.*": "text.format",
}


@dataclass(frozen=True)
class ResponsesRequest:
    body: shapes.Body
    messages: list[Message]
    """This request's own input, without its instructions and without the turns that it continues."""
    options: Options
    strict_by_default: frozenset[int]
    """The indexes of the tools that left `strict` out. Each is strict only if its schema can be enforced."""
    echoed: JsonObject
    """The request's fields that every response object repeats."""

    def after(self, history: list[Message]) -> Request:
        """Return the request that continues `history`."""
        messages = with_later_system_as_user([*history, *self.messages])
        if not messages:
            raise invalid("input", "is empty")
        check_count("input", messages, MAX_ITEMS)
        if instructions := self.body.instructions:
            # Many chat templates take only one system message.
            if messages[0].role == "system":
                instructions += f"\n\n{messages.pop(0).content}"
            messages.insert(0, Message(role="system", content=instructions))
        return Request([Prompt("input", messages)], self.options)


def parse_response_request(fields: JsonObject) -> ResponsesRequest:
    passed = take_options(fields)
    body = parse(shapes.Body, fields)
    tools = [
        parse_by_type({"function": shapes.FunctionTool}, tool, f"tools[{index}]")
        for index, tool in enumerate(body.tools)
    ]
    translated = {
        "max_tokens": body.max_output_tokens,
        "stop": [body.stop] if body.stop and isinstance(body.stop, str) else body.stop or None,
        "logprobs": body.top_logprobs if body.top_logprobs or INCLUDE_LOGPROBS in body.include else None,
        "tools": [dict(tool) | {"strict": tool.strict is not False} for tool in tools],
        "tool_choice": _tool_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "structured_outputs": _structured_outputs(body.text),
    }
    with callers_names(FIELD_NAMES):
        options = build_options(passed | translated, effort_variables(body.reasoning.effort))
    strict_by_default = frozenset(index for index, tool in enumerate(tools) if tool.strict is None)
    return ResponsesRequest(body, _messages(body.input), options, strict_by_default, _echoed(body, passed))


def _messages(items: object) -> list[Message]:
    if isinstance(items, str):
        return [Message(role="user", content=items)]
    conversation = Conversation("input")
    previous = None
    for value, field in as_blocks(items, "input", "message"):
        item = parse_by_type(ITEMS, value, field, default="message")
        if isinstance(item, shapes.MessageItem):
            role: Speaker = "system" if item.role == "developer" else item.role
            # An assistant's text joins the reasoning and the calls before it. Neighbouring system messages join too.
            if role == "user" or (role == "assistant" and isinstance(previous, shapes.MessageItem)):
                conversation.begin(role)
            _add_text(conversation, role, item.content, f"{field}.content")
        elif isinstance(item, shapes.ReasoningItem):
            _add_reasoning(conversation, item, field)
        elif isinstance(item, shapes.FunctionCallItem):
            conversation.add_call(PastToolCall(id=item.call_id, name=item.name, arguments=item.arguments))
        elif isinstance(item, shapes.FunctionOutputItem):
            conversation.begin("tool", item.call_id)
            _add_text(conversation, "tool", item.output, f"{field}.output")
        previous = item
    return conversation.messages()


def _add_text(conversation: Conversation, role: Speaker, content: object, content_field: str) -> None:
    for part, field in as_blocks(content, content_field, "input_text"):
        conversation.add_text(role, parse_by_type(TEXT_PARTS, part, field).text)


def _add_reasoning(conversation: Conversation, item: shapes.ReasoningItem, item_field: str) -> None:
    if item.encrypted_content and not item.content:
        raise invalid(f"{item_field}.encrypted_content", "cannot be read by this server; send the item's content")
    name, parts = ("content", item.content) if item.content else ("summary", item.summary)
    for part, field in as_blocks(parts, f"{item_field}.{name}", "reasoning_text"):
        conversation.add_reasoning(parse_by_type(REASONING_PARTS, part, field).text)


def _tool_choice(value: object) -> JsonObject:
    if isinstance(value, str):
        return {"mode": value}
    choice = parse_by_type(TOOL_CHOICES, value, "tool_choice")
    if isinstance(choice, shapes.NamedFunction):
        return {"mode": "required", "names": [choice.name]}
    assert isinstance(choice, shapes.AllowedTools)
    names = [
        parse_by_type({"function": shapes.NamedFunction}, tool, f"tool_choice.tools[{index}]").name
        for index, tool in enumerate(choice.tools)
    ]
    return {"mode": choice.mode, "names": names}


def _structured_outputs(text: shapes.Text) -> JsonObject | None:
    wanted = parse_by_type(FORMATS, text.format, "text.format")
    if isinstance(wanted, shapes.SchemaFormat):
        return {"json_schema": wanted.json_schema}
    return {"json_object": True} if isinstance(wanted, shapes.ObjectFormat) else None


def _echoed(body: shapes.Body, passed: JsonObject) -> JsonObject:
    """Return the fields to repeat. Each is encoded here, once and off the event loop, since some can be large."""
    echoed = {
        "background": False,
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "previous_response_id": body.previous_response_id,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "store": body.store,
        "temperature": passed["temperature"],
        "text": {"format": body.text.format},
        "tool_choice": body.tool_choice,
        "tools": body.tools,
        "top_logprobs": body.top_logprobs,
        "top_p": passed["top_p"],
        "truncation": "disabled",
    }
    return {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in echoed.items()}
