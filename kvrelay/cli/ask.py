from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from kvrelay.cli.flags import Server, with_flags, with_server
from kvrelay.cli.generate import request_flags_except
from kvrelay.cli.printer import AnswerPrinter
from kvrelay.cli.reading import read_text
from kvrelay.results import Chunk, MarginNote
from kvrelay.terminal import show


@with_server
@with_flags(request_flags_except("context", "tools", "tool_choice", "chat_template_kwargs"))
def ask(
    server: Server,
    file: Annotated[Path, typer.Argument(help="The document, or - to read it from standard input.")],
    question: Annotated[str, typer.Argument()],
    segment_tokens: Annotated[int | None, typer.Option(help="Most tokens between notes. Default: 1024.")] = None,
    note_tokens: Annotated[int | None, typer.Option(help="Most tokens in a note. Default: 64.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each note and chunk.")] = False,
    **options: Any,
) -> None:
    """Answer QUESTION about FILE, and print notes to standard error while FILE is read. Ctrl-C stops it."""
    document = read_text(file).strip()
    printer = AnswerPrinter()
    with server.client() as client:
        events = client.ask(document, question, segment_tokens=segment_tokens, note_tokens=note_tokens, **options)
        with closing(events):
            for event in events:
                if as_json:
                    show(msgspec.json.encode({"chunk" if isinstance(event, Chunk) else "note": event}).decode())
                elif isinstance(event, Chunk):
                    printer.print(event)
                else:
                    show_note(event)


def show_note(note: MarginNote) -> None:
    read = f"{note.tokens_read:,} of {note.document_tokens:,} tokens"
    verdict = "kept" if note.relevant else "dropped"
    heading = f"Note {note.index + 1} of {note.segment_count}, after {read}, {verdict}:"
    show(f"{heading}\n  {' '.join(note.text.split())}\n", dim=not note.relevant, err=True)
