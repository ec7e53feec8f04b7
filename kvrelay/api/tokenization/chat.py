"""A conversation with all else that its rendering depends on, in a form that is the same for every model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kvrelay.api.request import Options, Tool
from kvrelay.errors import invalid

MAX_PAST_CALLS = 2048
"""The most tool calls in a conversation. gpt-oss's template takes time that grows with the square of their number."""

Conversation = Sequence[dict[str, Any]]
"""Each message has the fields of a `Message` that are set. Contexts are stored in this form."""


@dataclass(frozen=True)
class Chat:
    messages: Conversation
    tools: Sequence[dict[str, Any]] = ()
    """Each tool has a name, and may have a description and parameters."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    generation_prompt: bool = True
    continues: bool = False
    """Whether the last message is left open, for the answer to continue."""
    now: float = 0
    """The time that a template which prints the date is shown. 0 means the time of rendering."""

    def with_options(self, options: Options) -> "Chat":
        last = self.messages[-1]
        if options.continue_final_message and is_tool_message(last):
            raise invalid("continue_final_message", "cannot continue a tool's result or a message with tool calls")
        return replace(
            self,
            tools=tuple(map(_described, options.tools)),
            variables=options.chat_template_kwargs,
            generation_prompt=options.add_generation_prompt and not options.continue_final_message,
            continues=options.continue_final_message,
        )


def is_tool_message(message: Mapping[str, Any]) -> bool:
    return message["role"] == "tool" or bool(message.get("tool_calls"))


def count_leading_system(messages: Conversation) -> int:
    return next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))


def has_later_system(messages: Conversation) -> bool:
    return any(message["role"] == "system" for message in messages[count_leading_system(messages) :])


def check_messages(messages: Conversation) -> None:
    """Refuse fields that a template would ignore on that role, and too many calls."""
    for message in messages:
        for name, role in (("tool_calls", "assistant"), ("reasoning", "assistant"), ("tool_call_id", "tool")):
            if message.get(name) and message["role"] != role:
                raise invalid("messages", f"a {message['role']} message has {name}, which only the role {role} may")
    if (calls := sum(len(message.get("tool_calls", ())) for message in messages)) > MAX_PAST_CALLS:
        raise invalid("messages", f"have {calls} tool calls, and the limit is {MAX_PAST_CALLS}")


def _described(tool: Tool) -> dict[str, Any]:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {name: value for name, value in fields.items() if value is not None}
