"""Parses the JSON that callers send, within the limits on its elements and without holding the GIL for long."""

import codecs
import json

import msgspec
import pydantic_core

from kvrelay.api.limits.element_counts import check_json
from kvrelay.errors import invalid

PARSED_AT_ONCE_BYTES = 1 << 20


def parse_json(text: bytes | bytearray, field: str) -> object:
    check_json(text, field)
    text = text.removeprefix(codecs.BOM_UTF8)
    try:
        return pydantic_core.from_json(text) if len(text) <= PARSED_AT_ONCE_BYTES else _parse_interruptibly(text)
    except ValueError as error:
        raise invalid(field, f"is not JSON in UTF-8: {error}") from None


def _parse_interruptibly(body: bytes | bytearray) -> object:
    """Parse a large body. The GIL is released only in Python code, so each number and object calls a lambda."""
    # This pass builds nothing. It refuses lone surrogates, which `json` accepts.
    msgspec.json.decode(body, type=msgspec.Raw)
    return json.loads(
        body.decode(), parse_int=lambda text: int(text), parse_float=lambda text: float(text), object_hook=lambda it: it
    )
