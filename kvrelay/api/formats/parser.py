"""Runs a format's parser over a choice's chunks, and collects what it finds."""

import secrets
import string
from collections.abc import Callable
from dataclasses import replace

from kvrelay.api.formats.reader import Reader, Reading, Sink
from kvrelay.results import Chunk, ToolCall

ID_CHARACTERS = string.ascii_letters + string.digits


def openai_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def mistral_id() -> str:
    """Mistral's templates refuse any id but one of nine letters and digits."""
    return "".join(secrets.choice(ID_CHARACTERS) for _ in range(9))


class Trimmer:
    """Passes text on, but holds back its trailing `characters` until other text follows them."""

    def __init__(self, sink: Sink, characters: str) -> None:
        self._sink = sink
        self._characters = characters
        self._trailing: list[str] = []

    def write(self, text: str) -> None:
        if kept := text.rstrip(self._characters):
            self.flush()
            self._sink(kept)
        self._trailing.append(text[len(kept) :])

    def flush(self) -> None:
        self._sink("".join(self._trailing))
        self.drop()

    def drop(self) -> None:
        self._trailing.clear()


class Parts:
    """The text, reasoning and calls that a parser has found since the last chunk."""

    def __init__(self, new_id: Callable[[], str], has_tools: bool) -> None:
        self.call_count = 0
        self.ended_in_call = False
        self.is_cut_short = False
        """Whether `max_tokens` or a stop string has ended the answer."""
        self._new_id = new_id
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[tuple[ToolCall, list[str]]] = []
        # The whitespace around calls belongs to the format.
        self._trimmer = Trimmer(self._text.append, string.whitespace if has_tools else "")
        self.text: Sink = self._trimmer.write
        self.reasoning: Sink = self._reasoning.append

    def open_call(self, name: str) -> None:
        self._trimmer.drop()
        self._calls.append((ToolCall(index=self.call_count, id=self._new_id(), name=name), []))
        self.call_count += 1

    def arguments(self, text: str) -> None:
        """Add to the arguments of the last call that was opened."""
        if not self._calls:
            self._calls.append((ToolCall(index=self.call_count - 1), []))
        self._calls[-1][1].append(text)

    def move_into(self, chunk: Chunk) -> Chunk:
        finish_reason = chunk.finish_reason
        if finish_reason and not self.call_count:
            self._trimmer.flush()
        if finish_reason == "stop" and self.call_count and not self.ended_in_call:
            finish_reason = "tool_calls"
        calls = (replace(call, arguments="".join(pieces)) for call, pieces in self._calls)
        chunk = replace(
            chunk,
            text="".join(self._text),
            reasoning="".join(self._reasoning),
            tool_calls=tuple([call for call in calls if call.name or call.arguments]),
            finish_reason=finish_reason,
        )
        self._text.clear()
        self._reasoning.clear()
        self._calls.clear()
        return chunk


class Parser:
    """Parses one choice. It takes time in proportion to the text, so it may run on the event loop."""

    def __init__(
        self, read: Callable[[Reader, Parts], Reading[None]], new_id: Callable[[], str], has_tools: bool
    ) -> None:
        self._reader = Reader()
        self._parts = Parts(new_id, has_tools)
        self._reading = read(self._reader, self._parts)

    def push(self, chunk: Chunk) -> Chunk:
        """Return the chunk with its text split into `text`, `reasoning` and `tool_calls`.

        Text that may be the start of a marker comes with a later chunk, and at the latest with `finish_reason`.
        """
        self._reader.feed(chunk.text, last=chunk.finish_reason is not None)
        self._parts.is_cut_short = chunk.finish_reason == "length" or chunk.stop_string is not None
        next(self._reading, None)
        return self._parts.move_into(chunk)
