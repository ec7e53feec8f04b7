"""Turns an `LLM`'s keyword arguments into the settings of a server that only its owner can use."""

import secrets
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError

from kvrelay.errors import InvalidRequestError, invalid
from kvrelay.settings import Settings

SERVE_ONLY = ("host", "api_key", "operator_key", "allow_anonymous", "tls_cert", "tls_key", "detach", "gateways")
"""These would open the server to others, or let it outlive its owner."""
NO_VARIABLES = "="
"""No environment variable's name can start with this."""


def private_settings(model: str, stated: Mapping[str, Any], operator_key: str) -> Settings:
    """Validate the settings. They come from the arguments alone, and None is the same as leaving one out."""
    allowed = [name for name in Settings.model_fields if name not in (*SERVE_ONLY, "model")]
    for name in stated:
        if name in SERVE_ONLY:
            raise invalid(name, "an LLM's server is private to this process; `kvrelay serve` has this setting")
        if name not in allowed:
            close = get_close_matches(name, allowed, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(allowed)}"
            raise invalid(name, f"is not a setting; {hint}")
    values: dict[str, Any] = {"model": model, "grpc_port": 0, "http_port": 0}
    values |= {name: value for name, value in stated.items() if value is not None}
    # A server refuses callers without a key only if it has an API key. Nobody is told this one.
    values |= {"operator_key": operator_key, "api_key": secrets.token_hex(32)}
    try:
        return Settings(_env_prefix=NO_VARIABLES, **values)
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            raise InvalidRequestError(message) from None
        raise invalid(str(problem["loc"][0]), message) from None
