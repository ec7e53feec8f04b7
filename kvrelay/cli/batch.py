import itertools
import json
import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvrelay.cli.batch_context import RunContext, check_shared_text, context_hash
from kvrelay.cli.batch_lines import PLAIN_MAX_TOKENS, Batch, Json, Line, LineDefaults, open_batch
from kvrelay.cli.batch_results import open_results
from kvrelay.cli.flags import Server, with_flags, with_server
from kvrelay.cli.generate import System, request_flag, request_flags_except
from kvrelay.cli.reading import read_text
from kvrelay.errors import invalid
from kvrelay.progress import say, showing_progress

if TYPE_CHECKING:
    from kvrelay.client import Client

FLAGS = request_flags_except("timeout") | {
    "max_tokens": request_flag(int, f"The most tokens to generate. Default for plain lines: {PLAIN_MAX_TOKENS}.")
}


@with_server
@with_flags(FLAGS)
def batch(
    server: Server,
    file: Annotated[Path, typer.Argument(help="A prompt on each line, or OpenAI's batch JSONL; - is standard input.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: FILE.results.jsonl.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each plain line as a user's message.")] = False,
    system: System = None,
    prefix: Annotated[Path | None, typer.Option(metavar="FILE", help="Text to put before each plain line.")] = None,
    compact: Annotated[
        float | None,
        typer.Option(
            metavar="RATIO", help="Make the KV cache of --system and --prefix this many times smaller. Lossy."
        ),
    ] = None,
    allow_mixed_weights: Annotated[
        bool, typer.Option("--allow-mixed-weights", help="Resume an output that has answers from other weights.")
    ] = False,
    **options: Any,
) -> None:
    """Answer every line of FILE, at lower priority than interactive requests. Run it again to resume.

    A prefix that the prompts share is computed once. The exit status is 1 if any line failed.
    """
    if output is None and str(file) == "-":
        raise invalid("--output", "is needed when the prompts come from standard input")
    if str(file) == str(prefix) == "-":
        raise invalid("--prefix", "cannot come from standard input when the prompts do")
    output = output or file.with_name(f"{file.name}.results.jsonl")
    given = {name: value for name, value in options.items() if value is not None}
    makes_context = compact is not None and "context" not in given
    defaults = LineDefaults(given, chat, system, read_text(prefix) if prefix else "", makes_context)
    if makes_context:
        check_shared_text(defaults)
    failed = 0
    with open_batch(file, defaults) as lines, server.client() as client:
        lines.context_hash = context_hash(client, defaults, compact)
        weights_version = client.status(timeout=30).weights_version
        with open_results(output, lines, weights_version, allow_mixed_weights) as results, ExitStack() as stack:
            before, context = results.answers, None
            if makes_context and before < lines.size:
                context = stack.enter_context(closing(RunContext(client, defaults, compact)))
            show = stack.enter_context(showing_progress("prompts"))
            outcomes = stack.enter_context(closing(_outcomes(client, lines, context.id if context else None)))
            show(before, lines.size)
            for line, body, error in outcomes:
                results.add(line, body, error)
                if error:
                    failed += 1
                    say(f"{file}, line {line.number}: {error['message']}")
                show(results.answers + failed, lines.size)
                if context:
                    context.keep_alive()
    say(f"{results.answers - before} answered, {before} already there, {failed} failed; see {output}")
    if results.truncated_answers:
        say(f"{results.truncated_answers} of the answers were cut short at their length limit (finish_reason `length`)")
    raise typer.Exit(1 if failed else 0)


def _outcomes(
    client: "Client", lines: Batch, context: str | None
) -> Generator[tuple[Line, Json | None, Json | None], None, None]:
    """Yield each unanswered line with its response's body or its error."""
    from kvrelay.v1.kvrelay_pb2 import GenerateBatchRequest, OpenAIRequest

    for line in lines.unanswered():
        if line.problem:
            yield line, None, {"code": "invalid_argument", "message": line.problem}
    unsent = (line for line in lines.unanswered() if not line.problem)
    in_flight: dict[int, Line] = {}
    reading = threading.Lock()

    def requests() -> Iterator[GenerateBatchRequest]:
        """gRPC reads these from another thread, and only as fast as its flow control lets it send them."""
        for index in itertools.count():
            with reading:
                if (line := next(unsent, None)) is None:
                    return
            in_flight[index] = line
            yield GenerateBatchRequest(openai=OpenAIRequest(url=line.url, body=line.body_on(context)))

    try:
        with closing(client._batch(requests())) as responses:
            for response in responses:
                line = in_flight.pop(response.index)
                if response.HasField("error"):
                    yield line, None, {"code": response.error.code.lower(), "message": response.error.message}
                else:
                    yield line, json.loads(response.openai_body), None
    finally:
        with reading:  # gRPC's thread must stop reading the database before it is closed.
            unsent.close()
