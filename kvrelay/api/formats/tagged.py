"""The layout of most models' answers: reasoning between two tags, then text, then calls."""

import re
from collections.abc import Set
from dataclasses import dataclass
from enum import Enum, auto

from kvrelay.api.formats.calls import CallFormat
from kvrelay.api.formats.lark import LarkWriter, one_of
from kvrelay.api.formats.layout import Turn
from kvrelay.api.formats.parser import Parts, Trimmer
from kvrelay.api.formats.reader import WHITESPACE, Markers, Reader, Reading, Sink
from kvrelay.api.grammars import quoted
from kvrelay.api.tokenization.encoding import spelling_pattern

NEWLINES = re.compile(r"\n*")


@dataclass(frozen=True)
class ReasoningTags:
    open: str
    close: str
    gap: str
    """The text between the closing tag and the answer. If it has line breaks, so do the reasoning's edges."""


REASONING_TAGS = (ReasoningTags("<think>", "</think>", "\n\n"), ReasoningTags("[THINK]", "[/THINK]", ""))


class Start(Enum):
    """Where the prompt leaves off."""

    BEFORE_REASONING = auto()
    AT_REASONING = auto()
    WITHIN_REASONING = auto()
    AFTER_REASONING = auto()


def find_start(tags: ReasoningTags | None, turn: Turn) -> Start:
    if not tags:
        return Start.AFTER_REASONING
    ending = turn.text.rstrip()
    if ending.endswith(tags.open):
        return Start.AT_REASONING
    if ending.endswith(tags.close) or (turn.is_continued and tags.close in ending):
        return Start.AFTER_REASONING
    return Start.WITHIN_REASONING if turn.is_continued and tags.open in ending else Start.BEFORE_REASONING


class TaggedLayout:
    def __init__(
        self, tags: ReasoningTags | None, start: Start, calls: CallFormat | None, structured: bool, special: Set[str]
    ) -> None:
        """`special` has the spellings of the special tokens. Such a marker is dropped where it is out of place."""
        self._tags = None if start is Start.AFTER_REASONING else tags
        self._start = start
        self._format = calls
        self._calls = calls if calls and calls.use.allowed else None
        self._structured = structured
        self._tag_markers = (self._tags.open, self._tags.close) if self._tags else ()
        self.markers: Markers = self._tag_markers + (self._calls.markers if self._calls else ())
        self.stop_markers: Markers = calls.stop_markers if calls else ()
        self._openers = self._calls.openers if self._calls else ()
        self._reasoning_openers = self._openers[:1]
        """A model may go from its reasoning straight to a call, without the closing tag."""
        self._hidden = tuple([marker for marker in self.markers if marker in special])
        self._hidden_pattern = spelling_pattern(self._hidden)

    def read(self, reader: Reader, parts: Parts) -> Reading[None]:
        if self._tags:
            yield from self._read_reasoning(self._tags, reader, parts)
        stops = self._openers
        if self._tags and parts.call_count:
            # A call ended the reasoning, so a closing tag that comes late is markup.
            stops += (self._tags.close,)
        elif self._structured and not (yield from reader.peek(*self._openers)) and not self._requires_call:
            # The text matches the caller's grammar, so whatever looks like a marker in it is text.
            parts.text(reader.release())
            yield from reader.until((), parts.text)
            return
        elif self._calls:
            yield from self._calls.read_unmarked(reader, parts)
        parts.text(self._release(reader))
        while found := (yield from self._until(stops, reader, parts.text)):
            if found in self._openers:
                yield from self._read_calls(found, reader, parts)
                parts.text(self._release(reader))
            else:
                reader.skip(found)

    def rule(self, lark: LarkWriter, outputs: str | None) -> str:
        tags = self._tags
        after_opener = self._calls.rules(lark) if self._calls else {}
        answer = lark.rule(self._answer(lark, outputs, after_opener))
        if not tags:
            return answer
        text = lark.text([tags.close, *self._reasoning_openers])
        closed = lark.text_then(text, tags.close)
        if self._requires_call:
            closed += r" /\n{1,2}/?"
        elif outputs and tags.gap:
            closed += f" {quoted(tags.gap)}"
        unclosed = [f"{lark.text_then(text, opener)} {after_opener[opener]}" for opener in self._reasoning_openers]
        from_reasoning = one_of([f"{closed} {answer}", *unclosed])
        if self._start is Start.BEFORE_REASONING:
            return one_of([f"{lark.marker(tags.open)} {from_reasoning}", answer])
        return from_reasoning

    @property
    def _requires_call(self) -> bool:
        return self._calls is not None and self._calls.use.required

    def _answer(self, lark: LarkWriter, outputs: str | None, after_opener: dict[str, str]) -> str:
        """Return an expression for what follows the reasoning."""
        marked = [f"{lark.marker(opener)} {rest}" for opener, rest in after_opener.items()]
        unmarked = self._format.unmarked_start() if self._format else None
        if self._requires_call:
            return one_of(marked[:1] + (list(after_opener.values())[:1] if unmarked else []))
        if outputs:
            # A call without an opener could not be told from an answer in JSON.
            return one_of([outputs, *marked[:1]])
        not_starting = [unmarked] if unmarked else []
        if self._tags and self._start is Start.BEFORE_REASONING:
            not_starting.append(rf"/\n*/ {quoted(self._tags.open)}")
        text = lark.text(self._format.openers if self._format else (), not_starting)
        after_text = [f"{lark.text_then(text, opener)} {rest}" for opener, rest in after_opener.items()]
        answers = [text, *after_text]
        if self._format and unmarked:
            answers.append(f"{lark.terminal(unmarked)} {one_of(self._format.after_unmarked_start(lark))}")
        return one_of(answers)

    def _read_reasoning(self, tags: ReasoningTags, reader: Reader, parts: Parts) -> Reading[None]:
        if self._start is not Start.WITHIN_REASONING:
            if not self._structured or self._start is Start.AT_REASONING:
                yield from reader.take_run(NEWLINES)
            if not (yield from reader.take(tags.open)) and self._start is Start.BEFORE_REASONING:
                return
            if tags.gap:
                yield from reader.take_run(NEWLINES)
            reader.drop()
        reasoning = Trimmer(parts.reasoning, tags.gap)
        stops = (tags.close, *self._reasoning_openers)
        while (found := (yield from self._until(stops, reader, reasoning.write))) in self._reasoning_openers:
            yield from self._read_calls(found, reader, parts)
            if parts.call_count:
                return
            # The reasoning only mentioned the opener.
            reasoning.write(self._release(reader))
        if not found:
            reasoning.flush()
            return
        reader.skip(tags.close)
        if self._structured and not self._requires_call:
            yield from reader.take(tags.gap)
        elif tags.gap:
            yield from reader.take_run(NEWLINES)
        reader.drop()

    def _read_calls(self, opener: str, reader: Reader, parts: Parts) -> Reading[None]:
        assert self._calls
        yield from reader.take(opener)
        yield from reader.take_run(WHITESPACE)
        # Mistral's parser would take the bracket of a reasoning tag for the start of a list.
        if not (yield from reader.peek(*self._tag_markers)):
            yield from self._calls.read(opener, reader, parts)

    def _release(self, reader: Reader) -> str:
        """Return the held text without its special tokens."""
        return self._hidden_pattern.sub("", reader.release())

    def _until(self, markers: Markers, reader: Reader, sink: Sink) -> Reading[str]:
        """Do as `Reader.until` does, and drop the special tokens on the way."""
        stops = markers + self._hidden
        while (found := (yield from reader.until(stops, sink))) and found not in markers:
            reader.skip(found)
        return found
