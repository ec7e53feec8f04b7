"""What the formats of tool calls have in common."""

import re
from abc import ABC, abstractmethod
from typing import ClassVar

from kvrelay.api.formats.lark import LarkWriter
from kvrelay.api.formats.parser import Parts, openai_id
from kvrelay.api.formats.reader import WHITESPACE, Markers, Reader, Reading, read_object
from kvrelay.api.formats.tools import ToolUse
from kvrelay.api.tokenization.general_form import call_block

OPEN_TOOL_CALL, CLOSE_TOOL_CALL = call_block("").split()
"""The general form's tags, which Hermes' format and Qwen's XML share."""
NAME_RUN = re.compile(r"[A-Za-z0-9_.:/-]*")
MAX_TOOL_NAME = 128


class CallFormat(ABC):
    """How a family of models writes calls into its answers. An instance serves one request."""

    signature: ClassVar[re.Pattern[str]]
    """This matches a prompt that has a call to the tool `probe` in this format."""
    openers: ClassVar[Markers]
    """The markers that start calls. A required call starts with the first."""
    markers: ClassVar[Markers]
    """The openers, and every other marker of the format that a tokenizer may have a token for."""
    stop_markers: ClassVar[Markers] = ()
    """The tokens with which the model may end a turn that has calls."""
    new_id = staticmethod(openai_id)

    def __init__(self, use: ToolUse) -> None:
        self.use = use

    @abstractmethod
    def read(self, opener: str, reader: Reader, parts: Parts) -> Reading[None]:
        """Read the calls after an opener. The reader holds the opener, and text that stays held is not a call."""

    @abstractmethod
    def rules(self, lark: LarkWriter) -> dict[str, str]:
        """Return, for each opener, an expression for the rest of the answer after it."""

    def read_unmarked(self, reader: Reader, parts: Parts) -> Reading[None]:
        """Read calls that start an answer without an opener, if the format has such calls."""
        yield from ()

    def unmarked_start(self) -> str | None:
        """Return a terminal for the prefix of a call that has no opener, or None if every call has one.

        For Llama the prefix is `{"name": "`. An ordinary answer in JSON may start the same way.
        """
        return None

    def after_unmarked_start(self, lark: LarkWriter) -> list[str]:
        """Return the alternatives after that prefix: the rest of each tool's call, or of an ordinary answer."""
        return []

    def repeated(self, call: str, separator: str) -> str:
        return f"{call} ({separator} {call})*" if self.use.parallel else call


def is_name(text: str) -> bool:
    return 0 < len(text) <= MAX_TOOL_NAME and bool(NAME_RUN.fullmatch(text))


def read_arguments(name: str, reader: Reader, parts: Parts, markers: Markers) -> Reading[bool]:
    """Open a call and stream its arguments, if `name` is a name and a JSON object comes next. Return whether so."""
    yield from reader.take_run(WHITESPACE)
    if not is_name(name) or not (yield from reader.peek("{")):
        return False
    reader.drop()
    parts.open_call(name)
    parts.ended_in_call = not (yield from read_object(reader, parts.arguments, markers))
    return True


def read_omitted_arguments(name: str, reader: Reader, parts: Parts, ends: Markers) -> Reading[bool]:
    """Make a call with `{}` if one of `ends`, or the end of the model's turn, comes next. Return whether so."""
    yield from reader.take_run(WHITESPACE)
    is_omitted = (yield from reader.peek(*ends)) or not ((yield from reader.look_ahead(1)) or parts.is_cut_short)
    if not is_name(name) or not is_omitted:
        return False
    reader.drop()
    parts.open_call(name)
    parts.arguments("{}")
    return True


def drop_markup(reader: Reader, *markers: str) -> Reading[str]:
    """Drop one of the markers and the whitespace before it, if it comes next. Return the marker, or ""."""
    marker = yield from reader.take_spaced(*markers)
    if marker:
        reader.drop()
    return marker
