"""Lets a parser read a stream as if the whole text were there.

A parser is a generator that yields whenever it needs more text. It decides nothing on a partial marker, so its result
does not depend on where the stream was cut.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

from kvrelay.api.tokenization.encoding import spelling_pattern

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], None]
Markers = tuple[str, ...]
"""Within one tuple, no marker is a prefix of another."""

WHITESPACE = re.compile(r"[ \t\r\n]*")


class Reader:
    """The unread part of a stream. Each character is looked at a bounded number of times.

    The `take` methods hold what they read. The parser drops it if it proves to be markup, or else releases it as text.
    """

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._held: list[str] = []

    def feed(self, text: str, last: bool) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0
        self._ended = last

    def until(self, markers: Markers, sink: Sink) -> Reading[str]:
        """Pass text to `sink` up to the first marker. Return the marker, which stays unread, or "" at the end."""
        whole, whole_or_partial = _patterns(markers)
        while True:
            match = (whole if self._ended else whole_or_partial).search(self._text, self._at)
            if text := self._read_to(match.start() if match else len(self._text)):
                sink(text)
            if match and match[1]:
                return match[1]
            if self._ended:
                return ""
            yield

    def peek(self, *markers: str) -> Reading[str]:
        """Return the marker that comes next, which stays unread, or "" if none does."""
        while True:
            for marker in markers:
                if self._text.startswith(marker, self._at):
                    return marker
            rest = self._text[self._at : self._at + max(map(len, markers), default=0)]
            if self._ended or not any(marker.startswith(rest) for marker in markers):
                return ""
            yield

    def look_ahead(self, count: int) -> Reading[str]:
        """Return the next `count` characters, which stay unread, or all that the stream has left."""
        while len(self._text) - self._at < count and not self._ended:
            yield
        return self._text[self._at : self._at + count]

    def take(self, *markers: str) -> Reading[str]:
        """Read and return the marker that comes next, or return "" if none does."""
        marker = yield from self.peek(*markers)
        self.hold(self._read_to(self._at + len(marker)))
        return marker

    def take_spaced(self, *markers: str) -> Reading[str]:
        """Read any whitespace, and then do as `take` does."""
        yield from self.take_run(WHITESPACE)
        return (yield from self.take(*markers))

    def take_run(self, run: re.Pattern[str]) -> Reading[str]:
        """Read and return a run of characters. The pattern has the form `[...]*`."""
        start = len(self._held)
        while True:
            match = run.match(self._text, self._at)
            assert match
            self.hold(self._read_to(match.end()))
            if self._ended or self._at < len(self._text):
                return "".join(self._held[start:])
            yield

    def copy(self, count: int, sink: Sink) -> Reading[None]:
        """Pass the next `count` characters to `sink`, or all that the stream has left."""
        text = yield from self.look_ahead(count)
        self.skip(text)
        sink(text)

    def skip(self, text: str) -> None:
        """Drop the unread text that `until`, `peek` or `look_ahead` has just returned."""
        self._at += len(text)

    def hold(self, text: str) -> None:
        self._held.append(text)

    def release(self) -> str:
        text = "".join(self._held)
        self.drop()
        return text

    def drop(self) -> None:
        self._held.clear()

    def _read_to(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        return text


def read_string(reader: Reader, sink: Sink) -> Reading[bool]:
    """Pass on the JSON string that comes next, with its quotes. Return whether it was closed."""
    yield from reader.copy(1, sink)
    while (found := (yield from reader.until(('"', "\\"), sink))) == "\\":
        yield from reader.copy(2, sink)
    yield from reader.copy(len(found), sink)
    return bool(found)


def read_object(reader: Reader, sink: Sink, markers: Markers) -> Reading[bool]:
    """Pass on the JSON object that comes next, valid or not. Return False if the stream ended inside it.

    A marker outside the object's strings ends it too, and stays unread.
    """
    stops = ('"', "{", "}", *markers)
    depth = 0
    while found := (yield from reader.until(stops, sink)):
        if found in markers:
            return True
        if found == '"':
            yield from read_string(reader, sink)
            continue
        yield from reader.copy(1, sink)
        depth += 1 if found == "{" else -1
        if depth == 0:
            return True
    return False


@lru_cache(maxsize=256)
def _patterns(markers: Markers) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return a pattern for the markers, and one that also finds the start of a marker at the text's end."""
    whole = spelling_pattern(markers)
    starts = spelling_pattern({marker[:length] for marker in markers for length in range(1, len(marker))})
    return whole, re.compile(rf"{whole.pattern}|{starts.pattern}\Z")
