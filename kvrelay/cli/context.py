import json
import math
from collections.abc import Iterable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from kvrelay import terminal
from kvrelay.cli.flags import AsJson, Server, parse_flag, print_json, with_server
from kvrelay.cli.reading import read_text
from kvrelay.errors import InvalidRequestError
from kvrelay.progress import say, showing_progress
from kvrelay.results import Context
from kvrelay.tables import print_table
from kvrelay.units import format_size, parse_seconds

if TYPE_CHECKING:
    from kvrelay.client import Prompt

Identifier = Annotated[str, typer.Argument(metavar="ID", help="The id that `create` printed, or the context's name.")]
File = Annotated[Path, typer.Argument(help="The document, or - to read it from standard input.")]
Ttl = Annotated[str, typer.Option(help="How long from now to keep it, such as 90s, 30m, 12h or 7d.")]
Kind = Literal["text", "system", "messages", "tokens"]
ChangeKind = Annotated[Kind | None, typer.Option("--as", help="How to read FILE. Default: as the context was made.")]
ExpectedVersion = Annotated[int | None, typer.Option(help="Change nothing unless the context is at this version.")]

app = typer.Typer(no_args_is_help=True, help="Keep a document's KV cache, to ask about it many times.")


@app.command()
@with_server
def create(
    server: Server,
    file: File,
    kind: Annotated[
        Kind, typer.Option("--as", help="Text to continue, a chat's system message, or a JSON list.")
    ] = "text",
    ttl: Ttl = "1d",
    name: Annotated[str | None, typer.Option(help="A name to use for the id. Default: the file's, if free.")] = None,
    compact: Annotated[
        float | None, typer.Option(metavar="RATIO", help="Make its KV cache this many times smaller. This is lossy.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Prefill FILE and store its tokens. Print the id to pass to other commands as --context."""
    ttl_s = _seconds(ttl)
    content = _content(file, kind)
    with server.client() as client, showing_progress("tokens") as show:
        create_named = partial(client.create_context, content, ttl_seconds=ttl_s, compact=compact, on_progress=show)
        try:
            context = create_named(name=file.name.removeprefix("-")[:200] if name is None else name)
        except InvalidRequestError as error:
            if name is not None or error.field != "name":
                raise
            say(f"The new context gets no name, because of its file's {error}")
            context = create_named()
    if compact:
        say(compaction_summary(context))
    print_json(context) if as_json else terminal.show(context.id)


@app.command()
@with_server
def append(
    server: Server,
    identifier: Identifier,
    file: File,
    kind: ChangeKind = None,
    expected_version: ExpectedVersion = None,
    same_line: Annotated[bool, typer.Option("--same-line", help="Continue a last line that has no ending.")] = False,
    as_json: AsJson = False,
) -> None:
    """Add FILE to the end of a context. Text starts on a new line, and keeps its blank lines."""
    with server.client() as client, showing_progress("tokens") as show:
        kind = kind or _kind_of(client.get_context(identifier))
        content = _text(file, keep_blank=True) if kind in ("text", "system") else _content(file, kind)
        context = client.append_context(
            identifier, content, expected_version=expected_version, on_new_line=not same_line, on_progress=show
        )
    print_json(context) if as_json else _print([context])


@app.command()
@with_server
def replace(
    server: Server,
    identifier: Identifier,
    file: File,
    kind: ChangeKind = None,
    expected_version: ExpectedVersion = None,
    as_json: AsJson = False,
) -> None:
    """Swap a context's content for FILE. Only what follows the first difference is computed."""
    with server.client() as client, showing_progress("tokens") as show:
        content = _content(file, kind or _kind_of(client.get_context(identifier)))
        context = client.replace_context(identifier, content, expected_version=expected_version, on_progress=show)
    print_json(context) if as_json else _print([context])


@app.command("list")
@with_server
def list_all(server: Server, as_json: AsJson = False) -> None:
    """List your contexts, oldest first. An operator sees those of every tenant."""
    with server.client() as client:
        contexts = client.list_contexts()
    print_json({"contexts": contexts}) if as_json else _print(contexts)


@app.command()
@with_server
def usage(server: Server, as_json: AsJson = False) -> None:
    """Show what your contexts take of your quota. An operator sees every tenant."""
    with server.client() as client:
        tenants = client.context_usage()
    if as_json:
        print_json({"tenants": tenants})
        return
    rows = ((u.tenant, *(f"{n:,}" for n in (u.contexts, u.tokens, u.charged_tokens, u.quota_tokens))) for u in tenants)
    print_table(("tenant", "contexts", "tokens", "charged", "quota"), rows)


@app.command()
@with_server
def show(server: Server, identifier: Identifier, as_json: AsJson = False) -> None:
    """Show a context's length, version, size and expiry."""
    with server.client() as client:
        context = client.get_context(identifier)
    print_json(context) if as_json else _print([context])


@app.command()
@with_server
def extend(server: Server, identifier: Identifier, ttl: Ttl = "1d", as_json: AsJson = False) -> None:
    """Set when a context expires."""
    with server.client() as client:
        context = client.extend_context(identifier, _seconds(ttl))
    print_json(context) if as_json else _print([context])


@app.command()
@with_server
def delete(server: Server, identifier: Identifier) -> None:
    """Remove a context's tokens, and the KV cache that no other context shares."""
    with server.client() as client:
        client.delete_context(identifier)
    terminal.show(f"Deleted {identifier}")


def compaction_summary(context: Context) -> str:
    if context.loss is None:
        return f"{context.tokens:,} tokens are too few to compact, so they stay exact"
    size = format_size(context.state_bytes)
    return f"Compacted {context.tokens:,} tokens to {size}, with a loss of {context.loss:.3f} nats"


def _kind_of(context: Context) -> Kind:
    return "text" if context.kind == "unknown" else context.kind


def _text(file: Path, keep_blank: bool = False) -> str:
    text = read_text(file)
    if not (text if keep_blank else text.strip()):
        raise InvalidRequestError(f"{file} is empty")
    return text


def _content(file: Path, kind: Kind) -> "Prompt":
    text = _text(file)
    if kind in ("text", "system"):
        lines = text.split("\n")
        filled = [number for number, line in enumerate(lines) if line.strip()]
        final_newline = "\n" if filled[-1] < len(lines) - 1 else ""
        text = "\n".join(lines[filled[0] : filled[-1] + 1]) + final_newline
        return text if kind == "text" else [{"role": "system", "content": text}]
    try:
        items = json.loads(text)
    except ValueError as error:
        raise InvalidRequestError(f"{file} is not JSON: {error}") from None
    if not (isinstance(items, list) and all(isinstance(item, dict if kind == "messages" else int) for item in items)):
        raise InvalidRequestError(f"{file} should hold a JSON list of {kind}")
    return items


def _seconds(ttl: str) -> int:
    return math.ceil(parse_flag("--ttl", ttl, parse_seconds))


def _print(contexts: Iterable[Context]) -> None:
    def when(seconds: int) -> str:
        return f"{datetime.fromtimestamp(seconds).astimezone():%Y-%m-%d %H:%M:%S %Z}"

    def length(context: Context) -> str:
        return f"{context.tokens:,} of another tokenizer" if context.other_tokenizer else f"{context.tokens:,}"

    def state(context: Context) -> str:
        ratio = f", compact {context.compact:g}" if context.compact else ""
        loss = "" if context.loss is None else f", loss {context.loss:.3f}"
        return format_size(context.state_bytes) + ratio + loss

    rows = (
        (
            c.id,
            c.name,
            length(c),
            f"{c.version} ({c.sha256[:8]})",
            state(c),
            when(c.created_at),
            when(c.expires_at),
            c.tenant,
        )
        for c in contexts
    )
    print_table(("id", "name", "tokens", "version", "state", "created", "expires", "tenant"), rows)
