"""`kvrelay generate` and `kvrelay chat`."""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvrelay.cli.flags import AsJson, Server, print_json, with_flags, with_server
from kvrelay.cli.reading import read_text
from kvrelay.errors import InvalidRequestError
from kvrelay.progress import say
from kvrelay.results import Chunk, Codec, Report, RestoreMethod, RouteOption, Usage
from kvrelay.terminal import show

if TYPE_CHECKING:
    from kvrelay.client import Client, Prompt

System = Annotated[str | None, typer.Option(help="A system message.")]


def request_flag(kind: Any, help_text: str, *names: str) -> Any:
    return Annotated[kind | None, typer.Option(*names, help=help_text, rich_help_panel="Request")]


REQUEST_FLAGS = {
    "max_tokens": request_flag(int, "The most tokens to generate. Default: the model's, or the rest of the context."),
    "temperature": request_flag(float, "The sampling temperature; 0 is greedy. Default: the model's, or 1."),
    "top_k": request_flag(int, "Sample from this many of the likeliest tokens."),
    "top_p": request_flag(float, "Sample from the likeliest tokens with this much probability."),
    "min_p": request_flag(float, "Drop tokens with less than this share of the likeliest one's probability."),
    "seed": request_flag(int, "Makes the answer repeatable."),
    "repetition_penalty": request_flag(float, "Above 1, discourages tokens of the prompt and the answer."),
    "presence_penalty": request_flag(float, "Subtracted from the logit of each token already in the answer."),
    "frequency_penalty": request_flag(float, "Subtracted from a token's logit for each time it is in the answer."),
    "stop": request_flag(list[str], "Text that ends the answer. May be repeated."),
    "ignore_eos": request_flag(bool, "Keep generating after the EOS token.", "--ignore-eos"),
    "route": request_flag(RouteOption, "Which workers run the prefill and the decode."),
    "restore": request_flag(RestoreMethod, "How the decode worker gets the KV cache that it lacks."),
    "codec": request_flag(Codec, "How the KV cache is encoded on the link. int8 and fp8 are lossy."),
    "context": request_flag(str, "The id of a context that comes before the prompt."),
    "timeout": request_flag(float, "Seconds to allow for the whole answer."),
}


@with_server
@with_flags(REQUEST_FLAGS)
def generate(
    server: Server,
    prompt: Annotated[str, typer.Argument(help="The text to continue, or - to read it from standard input.")],
    chat: Annotated[bool, typer.Option("--chat", help="Send PROMPT as a user's message.")] = False,
    system: System = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Stream an answer to PROMPT. Its report goes to standard error."""
    text = read_text(Path(prompt)) if prompt == "-" else prompt
    request_prompt: Prompt = [*_system_messages(system), {"role": "user", "content": text}] if chat or system else text
    with server.client() as client:
        if as_json:
            print_json(client.generate(request_prompt, **options))
        else:
            for _ in _show_answer(client, request_prompt, options):
                pass


@with_server
@with_flags(REQUEST_FLAGS)
def chat(server: Server, system: System = None, **options: Any) -> None:
    """Talk with the model, a line at a time. Ctrl-C cuts an answer short, and Ctrl-D leaves."""
    history = _system_messages(system)
    with server.client() as client:
        client.status(timeout=10)  # This reports a wrong address before anything is typed.
        for line in _lines():
            question = {"role": "user", "content": line}
            texts = []
            try:
                for text in _show_answer(client, [*history, question], options):
                    texts.append(text)
            except KeyboardInterrupt:
                print()
            except InvalidRequestError as error:
                if not sys.stdin.isatty():
                    raise
                say(f"kvrelay: {error}")
                continue
            history += [question, {"role": "assistant", "content": "".join(texts)}]


def _system_messages(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


def _lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  Importing it gives `input` line editing.
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line


def _show_answer(client: "Client", prompt: "Prompt", options: dict[str, Any]) -> Iterator[str]:
    with closing(client.stream(prompt, **options)) as chunks:
        for chunk in chunks:
            show_chunk(chunk)
            yield chunk.text


def show_chunk(chunk: Chunk) -> None:
    show(chunk.text, end="\n" if chunk.report else "")
    if chunk.finish_reason == "length":
        show("The answer was cut short at its length limit, which --max-tokens sets within the context.", err=True)
    if chunk.report and chunk.usage:
        show(_describe(chunk.report, chunk.usage), dim=True, err=True)


def _describe(report: Report, usage: Usage) -> str:
    tokens, ms, expected = report.tokens, report.ms, report.predicted_ms
    path = dict.fromkeys(filter(None, (*report.prefill_workers, report.decode_worker)))
    lines = {
        "route": f"{report.route}: {report.reason}",
        "transfer": report.transport and f"{report.wire_bytes:,} bytes over {report.transport}, {' to '.join(path)}",
        "tokens": f"{usage.prompt_tokens} in ({tokens.resident} resident, {tokens.kv} as KV cache, "
        f"{tokens.hidden} as hidden states, {tokens.computed} computed), {usage.completion_tokens} out",
        "loaded": ", ".join(f"{count} tokens from {tier}" for tier, count in vars(report.loaded).items() if count),
        "ms": f"queue {ms.queue:.1f}, prefill {ms.prefill:.1f}, restore {ms.restore:.1f}, decode {ms.decode:.1f}",
        "weights": report.weights_version,
        "expected": f"queue {expected.queue:.1f}, prefill {expected.prefill:.1f}, restore {expected.restore:.1f}",
    }
    return "\n" + "\n".join(f"  {name:<9}{line}" for name, line in lines.items() if line)
