"""Flags that several commands share, or that are defined by something other than a function's signature."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import msgspec
import typer

Command = TypeVar("Command", bound=Callable[..., None])

Address = Annotated[str, typer.Option(metavar="HOST:PORT", envvar="KVRELAY_ADDRESS", help="The server's gRPC address.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def with_flags(flags: Mapping[str, Any]) -> Callable[[Command], Command]:
    """Give a command these annotated parameters, which reach its `**kwargs` as None when they are not given."""

    def extend(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in flags.items()
        ]
        command.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
        return command

    return extend
