"""Prints text that users, models or servers wrote, escaped so that it cannot send commands to a terminal."""

import re
import sys
from typing import IO, Any

import typer

# These are the C0 and C1 controls other than tabs and line ends, and the marks that reorder the rest of a line.
_CONTROLS = re.compile(r"(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LAYOUT = re.compile(r"[\t\r\n]")


def escape_controls(text: str, stream: IO[Any], *, one_line: bool = False) -> str:
    """Return the text unchanged for a pipe or a file, and with its control characters escaped for a terminal.

    The escapes are JSON's, so JSON stays valid. `one_line` also escapes tabs and line ends.
    """
    if not _is_terminal(stream):
        return text
    return _CONTROLS.sub(_escape, _LAYOUT.sub(_escape, text) if one_line else text)


def show(text: str = "", *, end: str = "\n", err: bool = False, **style: Any) -> None:
    """Print the text, to standard error if `err`. On a terminal it is escaped, and `style` goes to `typer.style`."""
    stream = sys.stderr if err else sys.stdout
    text = escape_controls(text, stream)
    print(typer.style(text, **style) if style and _is_terminal(stream) else text, end=end, file=stream, flush=True)


def _is_terminal(stream: IO[Any]) -> bool:
    # While a progress bar is up, rich puts a proxy in the stream's place.
    return getattr(stream, "rich_proxied_file", stream).isatty()


def _escape(control: re.Match[str]) -> str:
    return f"\\u{ord(control[0]):04x}"
