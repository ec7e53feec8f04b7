"""`kvrelay serve`, and its flag for each setting."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvrelay.cli.flags import with_flags

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

QUANTITIES = ("link_limit", "ttft_slo", "tpot_slo", "host_cache", "disk_cache")
"""A quantity with a unit stays text until the settings read it."""


def command(with_settings: bool) -> Callable[..., None]:
    """Without the settings' flags, which are slow to import, the command can only appear in `kvrelay --help`."""

    def serve(
        config: Annotated[
            Path | None, typer.Option(metavar="FILE", envvar="KVRELAY_CONFIG", help="A YAML file of settings.")
        ] = None,
        **flags: Any,
    ) -> None:
        """Start a cluster and serve MODEL until interrupted.

        Each flag is also a --config key and an environment variable, such as pool_tokens and KVRELAY_POOL_TOKENS.
        """
        from kvrelay.cli.launch import launch
        from kvrelay.settings import keys_from_environment, load_settings

        flags = {name: value for name, value in flags.items() if value is not None}
        launch(load_settings(flags, config), keys_from_environment(flags))

    return with_flags(_setting_flags() if with_settings else {})(serve)


def _setting_flags() -> dict[str, Any]:
    from kvrelay.settings import KEY_SETTINGS, Settings

    kinds = dict.fromkeys(QUANTITIES, str) | dict.fromkeys(
        (*KEY_SETTINGS, "allowed_hosts", "allowed_origins", "lora_modules"), list[str]
    )
    return {
        name: _flag(name, field, kinds.get(name, field.annotation)) for name, field in Settings.model_fields.items()
    }


def _flag(name: str, field: "FieldInfo", kind: Any) -> Any:
    if name == "model":
        return Annotated[kind | None, typer.Argument(help=field.description, show_default=False)]
    default = False if field.default in (None, False, (), {}) else str(field.default)
    option = typer.Option(f"--{name.replace('_', '-')}", help=field.description, show_default=default)
    return Annotated[kind | None, option]
