"""Text from users, models and servers cannot send commands to a terminal, and reaches a pipe unchanged."""

import io
import json
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from kvrelay.cli import app, ask
from kvrelay.cli.flags import print_json
from kvrelay.cli.printer import AnswerPrinter
from kvrelay.cli.reading import read_text
from kvrelay.progress import say, showing_progress
from kvrelay.results import Chunk, MarginNote
from kvrelay.tables import print_table

TEXT = "a\x1b[2J\x9b31m\x07\x08\u202e[/bold]:smile:é"
ESCAPED = r"a\u001b[2J\u009b31m\u0007\u0008\u202e[/bold]:smile:é"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def printed(stream, write):
    with redirect_stdout(stream), redirect_stderr(stream):
        write()
    return stream.getvalue()


def answer():
    for character in TEXT:
        AnswerPrinter().print(Chunk(text=character))


def reasoning():
    AnswerPrinter().print(Chunk(reasoning=TEXT))


def note():
    counts = dict.fromkeys(("index", "segment_count", "tokens_read", "document_tokens"), 1)
    ask.show_note(MarginNote(text=TEXT, token_ids=(), relevant=False, usage=None, report=None, **counts))


def table():
    print_table(("name", TEXT), [(TEXT, "x" * 300)])


def message_under_a_progress_bar():
    with showing_progress("prompts"):
        say(TEXT)


@pytest.mark.parametrize("write", [answer, reasoning, note, table, message_under_a_progress_bar])
def test_controls_are_escaped_on_a_terminal_and_kept_in_a_pipe(write):
    shown = printed(Terminal(), write)
    assert ESCAPED in shown and "\x1b[2J" not in shown
    assert TEXT in printed(io.StringIO(), write)


def test_an_answer_keeps_its_lines_but_cannot_overwrite_one():
    assert printed(Terminal(), lambda: AnswerPrinter().print(Chunk(text="a\n\tb\r\nc\rd"))) == "a\n\tb\r\nc\\u000dd"


def test_a_cell_cannot_add_a_row():
    assert printed(Terminal(), lambda: print_table(("name",), [("a\nb",)])).count("\n") == 2


def test_json_on_a_terminal_is_escaped_and_means_the_same():
    shown = printed(Terminal(), lambda: print_json({"name": TEXT}))
    assert json.loads(shown) == {"name": TEXT} and shown.replace("\n", "").isprintable()


def test_an_error_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["kvrelay", "bench", "compare", TEXT])
    with pytest.raises(SystemExit) as stopped:
        printed(Terminal(), app.main)
    assert ESCAPED in stopped.value.code


def test_one_ctrl_d_ends_text_that_is_typed_at_a_terminal(monkeypatch):
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"typed\n\x04later\n\x04")
    monkeypatch.setattr("sys.stdin", os.fdopen(terminal))
    assert read_text(Path("-")) == "typed\n"
    os.close(keyboard)
