"""Reads text from a file or standard input, however an editor saved it."""

import io
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvrelay.errors import InvalidRequestError

UNDECODED = re.compile("[\0\udc80-\udcff]")
NOT_TEXT = "is not UTF-8 or UTF-16 text; save it as UTF-8"
LINE_END = re.compile(r"\r+\n|\r")


def read_text(file: Path) -> str:
    """Return the whole file, with `\\n` for every line ending. `-` is standard input."""
    return "".join(read_lines(file))


def read_lines(file: Path, *, strict: bool = True) -> Iterator[str]:
    """Yield the lines of `read_text`, with their endings, without holding the file in memory.

    Unless `strict`, NULs and bytes that are not UTF-8 stay in a line, where UNDECODED finds them.
    """
    name = "standard input" if str(file) == "-" else file
    try:
        for number, line in enumerate(_decoded_lines(file), 1):
            if strict and UNDECODED.search(line):
                raise InvalidRequestError(f"{name} {NOT_TEXT} (line {number})")
            yield line
    except OSError as error:
        raise InvalidRequestError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"{name} is damaged {error.encoding}: {error.reason}") from None


def _decoded_lines(file: Path) -> Iterator[str]:
    # A second buffer would read a terminal up to its Ctrl-D, and then wait for another.
    source: Any = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer) if str(file) == "-" else file.open("rb", 0)
    with io.BufferedReader(source) as content:
        for line in io.TextIOWrapper(content, json.detect_encoding(content.peek(4)), "surrogateescape", "\n"):
            yield from io.StringIO(LINE_END.sub("\n", line)) if "\r" in line else (line,)
