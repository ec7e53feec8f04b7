"""Reads UTF-8 or UTF-16 text from a file or standard input."""

import io
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvrelay.errors import InvalidRequestError

NOT_TEXT = "is not UTF-8 or UTF-16 text; save it as UTF-8"


def read_text(file: Path) -> str:
    """Return the whole file, with `\\n` for every line ending. `-` is standard input."""
    return "".join(read_lines(file))


def read_lines(file: Path, errors: str = "strict") -> Iterator[str]:
    """Yield the lines of `read_text`, with their endings, without holding the file in memory."""
    is_stdin = str(file) == "-"
    name = "standard input" if is_stdin else file
    try:
        # A second buffer over stdin's own would read a terminal up to its Ctrl-D, and then wait for another.
        source: Any = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer) if is_stdin else file.open("rb", 0)
        with io.BufferedReader(source) as content:
            yield from io.TextIOWrapper(content, json.detect_encoding(content.peek(4)), errors)
    except OSError as error:
        raise InvalidRequestError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"{name} {NOT_TEXT} ({error.encoding}: {error.reason})") from None
