"""`kvrelay ask`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from kvrelay.cli.flags import Server, with_flags, with_server
from kvrelay.cli.generate import REQUEST_FLAGS, show_chunk
from kvrelay.cli.reading import read_text
from kvrelay.results import Chunk, MarginNote
from kvrelay.terminal import show


@with_server
@with_flags({name: flag for name, flag in REQUEST_FLAGS.items() if name != "context"})
def ask(
    server: Server,
    file: Annotated[Path, typer.Argument(help="The document, or - to read it from standard input.")],
    question: Annotated[str, typer.Argument()],
    segment_tokens: Annotated[int | None, typer.Option(help="The most between two notes. 1024 by default.")] = None,
    note_tokens: Annotated[int | None, typer.Option(help="The longest note. 64 by default.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each note and chunk.")] = False,
    **options: Any,
) -> None:
    """Answer QUESTION on FILE, with notes on standard error while it is read. Ctrl-C stops it."""
    document = read_text(file).strip()
    with server.client() as client:
        events = client.ask(document, question, segment_tokens=segment_tokens, note_tokens=note_tokens, **options)
        with closing(events):
            for event in events:
                (_print_line if as_json else _show)(event)


def _print_line(event: MarginNote | Chunk) -> None:
    show(msgspec.json.encode({"chunk" if isinstance(event, Chunk) else "note": event}).decode())


def _show(event: MarginNote | Chunk) -> None:
    if isinstance(event, Chunk):
        show_chunk(event)
        return
    read = f"{event.tokens_read:,} of {event.document_tokens:,} tokens"
    heading = (
        f"Note {event.index + 1} of {event.segment_count}, after {read}, {'kept' if event.relevant else 'dropped'}:"
    )
    show(f"{heading}\n  {' '.join(event.text.split())}\n", dim=not event.relevant, err=True)
