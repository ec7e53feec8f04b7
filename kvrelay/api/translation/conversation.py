"""Gathers a list of blocks into chat messages, in which one message holds a turn's reasoning, text and calls."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from kvrelay.api.request import MAX_ITEMS, MAX_PARTS, MAX_TOOLS, Message, PastToolCall
from kvrelay.errors import invalid

Speaker = Literal["system", "user", "assistant", "tool"]


@dataclass
class _Draft:
    role: Speaker
    tool_call_id: str | None = None
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[PastToolCall] = field(default_factory=list)

    def message(self) -> Message:
        # An assistant's blocks are pieces of what the model wrote, so joining them must add nothing.
        separator = "" if self.role == "assistant" else "\n"
        return Message(
            role=self.role,
            content=separator.join(self.texts),
            reasoning="".join(self.thoughts) or None,
            tool_calls=self.calls or None,
            tool_call_id=self.tool_call_id,
        )


class Conversation:
    """A block joins the last message if that has its role, and otherwise begins a new one."""

    def __init__(self, field_name: str) -> None:
        self._field_name = field_name
        self._drafts: list[_Draft] = []
        self._parts = 0

    def __len__(self) -> int:
        return len(self._drafts)

    @property
    def has_dialogue(self) -> bool:
        """Whether the conversation has moved on from its opening system message."""
        return bool(self._drafts) and self._drafts[-1].role != "system"

    def begin(self, role: Speaker, tool_call_id: str | None = None) -> None:
        """Begin a new message, even if the last one has this role."""
        if len(self._drafts) >= MAX_ITEMS:
            raise invalid(self._field_name, f"has more than the limit of {MAX_ITEMS} messages")
        self._drafts.append(_Draft(role, tool_call_id))

    def add_text(self, role: Speaker, text: str) -> None:
        self._draft_for(role).texts.append(text)

    def add_reasoning(self, text: str) -> None:
        self._draft_for("assistant").thoughts.append(text)

    def add_call(self, call: PastToolCall) -> None:
        calls = self._draft_for("assistant").calls
        if len(calls) >= MAX_TOOLS:
            raise invalid(self._field_name, f"has a turn with more than the limit of {MAX_TOOLS} tool calls")
        calls.append(call)

    def messages(self) -> list[Message]:
        return [draft.message() for draft in self._drafts]

    def _draft_for(self, role: Speaker) -> _Draft:
        self._parts += 1
        if self._parts > MAX_PARTS:
            raise invalid(self._field_name, f"has more than the limit of {MAX_PARTS} content parts")
        if not self._drafts or self._drafts[-1].role != role:
            self.begin(role)
        return self._drafts[-1]


def with_later_system_as_user(messages: list[Message]) -> list[Message]:
    """Turn each system message after the first message into a user's, and join neighbouring users' messages.

    Many chat templates refuse a later system message, or move it to the top, which would defeat the cache.
    """
    opening = messages[:1] if messages and messages[0].role == "system" else []
    joined = []
    for is_users, run in groupby(messages[len(opening) :], key=lambda message: message.role in ("system", "user")):
        same = list(run)
        joined += [Message(role="user", content="\n".join(one.content for one in same))] if is_users else same
    return opening + joined
