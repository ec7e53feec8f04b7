"""`kvrelay generate` and `kvrelay chat`."""

import json
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from kvrelay.cli.flags import AsJson, Server, print_json, with_flags, with_server
from kvrelay.cli.printer import AnswerPrinter
from kvrelay.cli.reading import read_text
from kvrelay.errors import InvalidRequestError, invalid
from kvrelay.progress import say
from kvrelay.results import Chunk, Codec, RestoreMethod, RouteOption

if TYPE_CHECKING:
    from kvrelay.client import Client, Prompt

System = Annotated[str | None, typer.Option(help="A system message.")]


def request_flag(kind: Any, help_text: str, *names: str) -> Any:
    return Annotated[kind | None, typer.Option(*names, help=help_text, rich_help_panel="Request")]


def _json_flag(flag: str, kind: type[list[Any] | dict[str, Any]], help_text: str) -> Any:
    def parse(given: str) -> object:
        try:
            value = json.loads(read_text(Path(given[1:])) if given.startswith("@") else given)
        except (ValueError, RecursionError) as error:
            raise invalid(flag, f"should be JSON, or @FILE for a file that holds JSON: {error}") from None
        if not isinstance(value, kind):
            raise invalid(flag, f"should be a JSON {'list' if kind is list else 'object'}")
        return value

    option = typer.Option(flag, help=help_text, parser=parse, metavar="JSON|@FILE", rich_help_panel="Request")
    return Annotated[object | None, option]


REQUEST_FLAGS = {
    "model": request_flag(str, "The name of a LoRA adapter. Default: the base model."),
    "max_tokens": request_flag(int, "The most tokens to generate. Default: the model's, or the rest of the context."),
    "min_tokens": request_flag(int, "The fewest tokens to generate."),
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
    "structured_outputs": _json_flag(
        "--structured-outputs", dict, 'What the answer must match, such as {"choice": ["yes", "no"]}.'
    ),
    "tools": _json_flag("--tools", list, "The tools that the model may call, in OpenAI's form."),
    "tool_choice": request_flag(Literal["auto", "none", "required"], "Whether the model must call a tool."),
    "chat_template_kwargs": _json_flag(
        "--chat-template-kwargs", dict, 'Variables for the chat template, such as {"enable_thinking": false}.'
    ),
    "cache_salt": request_flag(str, "Only requests with the same salt share KV cache."),
    "priority": request_flag(int, "Among a tenant's requests, a lower number goes first."),
    "route": request_flag(RouteOption, "Which workers run the prefill and the decode."),
    "restore": request_flag(RestoreMethod, "How the decode worker gets the KV cache that it lacks."),
    "codec": request_flag(Codec, "How KV cache is sent. int8 and fp8 are lossy, and progressive is at first."),
    "context": request_flag(str, "The id or name of a context that comes before the prompt."),
    "timeout": request_flag(float, "Seconds to allow for the whole answer."),
}


def request_flags_except(*names: str) -> dict[str, Any]:
    return {name: flag for name, flag in REQUEST_FLAGS.items() if name not in names}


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
    """Stream an answer to PROMPT. Its reasoning and its report go to standard error."""
    text = read_text(Path(prompt)) if prompt == "-" else prompt
    request_prompt: Prompt = [*_system_messages(system), {"role": "user", "content": text}] if chat or system else text
    with server.client() as client:
        if as_json:
            print_json(client.generate(request_prompt, **options))
        else:
            for _ in _show_answer(client, request_prompt, options):
                pass


@with_server
@with_flags(request_flags_except("tools", "tool_choice"))
def chat(server: Server, system: System = None, **options: Any) -> None:
    """Talk with the model, a line at a time. Ctrl-C cuts an answer short, and Ctrl-D leaves."""
    history = _system_messages(system)
    with server.client() as client:
        client.status(timeout=10)  # This reports a wrong address before anything is typed.
        for line in _lines():
            question = {"role": "user", "content": line}
            answer = {"role": "assistant", "content": "", "reasoning": ""}
            try:
                for chunk in _show_answer(client, [*history, question], options):
                    answer["content"] += chunk.text
                    answer["reasoning"] += chunk.reasoning
            except KeyboardInterrupt:
                print()
            except InvalidRequestError as error:
                if not sys.stdin.isatty():
                    raise
                say(f"kvrelay: {error}")
                continue
            history += [question, answer]


def _system_messages(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


def _lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  Importing it gives `input` line editing.
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line


def _show_answer(client: "Client", prompt: "Prompt", options: dict[str, Any]) -> Iterator[Chunk]:
    printer = AnswerPrinter()
    with closing(client.stream(prompt, **options)) as chunks:
        for chunk in chunks:
            printer.print(chunk)
            yield chunk
