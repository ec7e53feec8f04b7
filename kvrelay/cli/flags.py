"""Flags that several commands share, and decorators that add flags to a command's signature."""

import functools
import inspect
import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec
import typer
from typer.core import TyperCommand, TyperOption

from kvrelay.connecting import DEFAULT_ADDRESS
from kvrelay.errors import invalid
from kvrelay.terminal import show

if TYPE_CHECKING:
    from kvrelay.client import AsyncClient, Client

Command = TypeVar("Command", bound=Callable[..., None])
Value = TypeVar("Value")

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the result in a .png, .svg or .pdf file.")]


def print_json(value: object) -> None:
    show(msgspec.json.format(msgspec.json.encode(value)).decode())


def parse_flag(flag: str, text: str, parse: Callable[[str], Value]) -> Value:
    try:
        return parse(text.strip())
    except ValueError as error:
        raise invalid(flag, f"{text!r} {error}") from None


def check_scales(flags: Mapping[str, float | None]) -> None:
    for flag, value in flags.items():
        if value is not None and not 1e-6 <= value <= 1e6:
            raise invalid(flag, f"should be from 1e-6 to 1e6, not {value}")


def check_plot(file: Path | None) -> None:
    if file and (not file.parent.is_dir() or file.is_dir() or file.suffix not in (".png", ".svg", ".pdf")):
        raise invalid("--plot", f"{file} should be a .png, .svg or .pdf file in a folder that exists")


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


class _CommandWithoutRepeats(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for flag, count in Counter(given).items():
            if count == 1 or not isinstance(flag, TyperOption) or flag.multiple:
                continue
            if flag.secondary_opts or not flag.is_flag:  # Repeating a switch that has no --no form is harmless.
                raise invalid(flag.opts[0], f"takes one value, and was given {count} times")
        return super().parse_args(ctx, args)


def refuse_repeated_flags(app: typer.Typer) -> None:
    """Make every command under `app` refuse a repeat of a flag that takes one value. Typer would keep the last."""
    for command in app.registered_commands:
        command.cls = _CommandWithoutRepeats
    for group in app.registered_groups:
        assert group.typer_instance
        refuse_repeated_flags(group.typer_instance)


@dataclass(frozen=True)
class Server:
    """How to reach a server. A field is None if it was not given."""

    address: str | None
    api_key: str | None
    tls: bool | None
    tls_ca: Path | None
    from_environment: frozenset[str] = frozenset()
    """The names of the fields that came from environment variables."""

    def from_command_line(self) -> "Server":
        """Return the server that the command line alone names.

        If it names an address, the variables still supply the rest, as they do for every client command.
        """
        if self.address and "address" not in self.from_environment:
            return self
        unset: dict[str, Any] = dict.fromkeys(self.from_environment)
        return replace(self, **unset, from_environment=frozenset())

    def client(self) -> "Client":
        from kvrelay.client import Client

        return Client(self.address or DEFAULT_ADDRESS, api_key=self._key(), tls=bool(self.tls), tls_ca=self.tls_ca)

    def async_client(self) -> "AsyncClient":
        from kvrelay.client import AsyncClient

        address = self.address or DEFAULT_ADDRESS
        return AsyncClient(address, api_key=self._key(), tls=bool(self.tls), tls_ca=self.tls_ca)

    def _key(self) -> str | None:
        """Return the API key. A key that is exported together with an address is sent only to that address."""
        if "api_key" in self.from_environment and os.environ.get("KVRELAY_ADDRESS") not in (None, "", self.address):
            show(f"KVRELAY_API_KEY is for KVRELAY_ADDRESS, so {self.address} gets no key without --api-key", err=True)
            return None
        return self.api_key


def _server_flag(kind: Any, flag: str, help_text: str, metavar: str | None = None) -> Any:
    variable = "KVRELAY_" + flag.removeprefix("--").replace("-", "_").upper()
    option = typer.Option(flag, help=help_text, metavar=metavar, envvar=variable, rich_help_panel="Server")
    return Annotated[kind | None, option]


SERVER_FLAGS = {
    "address": _server_flag(str, "--address", f"The server's gRPC address, such as {DEFAULT_ADDRESS}.", "HOST:PORT"),
    "api_key": _server_flag(str, "--api-key", "The API key to send.", "KEY"),
    "tls": _server_flag(bool, "--tls", "Connect over TLS."),
    "tls_ca": _server_flag(Path, "--tls-ca", "Connect over TLS, trusting the CAs in this PEM file.", "FILE"),
}


def with_server(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter with the flags that make a Server."""

    @functools.wraps(command)
    def run(invocation: typer.Context, **flags: Any) -> None:
        sources = {name: invocation.get_parameter_source(name) for name in SERVER_FLAGS}
        from_environment = frozenset(
            name for name, source in sources.items() if source and source.name == "ENVIRONMENT"
        )
        command(Server(**{name: flags.pop(name) for name in SERVER_FLAGS}, from_environment=from_environment), **flags)

    _, *others = inspect.signature(command).parameters.values()
    invocation = inspect.Parameter("invocation", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context)
    run.__signature__ = inspect.Signature([invocation, *others])  # type: ignore[attr-defined]
    return with_flags(SERVER_FLAGS)(run)
