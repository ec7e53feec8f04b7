"""Prepares a JSON schema for llguidance, which refuses some harmless keywords and rounds integers beyond 2**53."""

import math
from typing import Any

from kvrelay.errors import invalid

LARGEST_EXACT = 2**53 - 1
SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
"""The keys inside these keywords are names, and not keywords."""
ANNOTATIONS = ("default", "examples")
NEUTRAL_VALUES = {"uniqueItems": (False,), "propertyNames": ({"type": "string"}, {}, True)}
LOWER_BOUNDS, UPPER_BOUNDS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")


def for_llguidance(schema: Any, field: str) -> Any:
    """Drop the keywords that assert nothing, narrow bounds to the exact range, and refuse other numbers outside it."""
    if isinstance(schema, list):
        return [for_llguidance(item, field) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        keyword: _exact(keyword, value, field)
        for keyword, value in schema.items()
        if keyword not in ANNOTATIONS and value not in NEUTRAL_VALUES.get(keyword, ())
    }


def _exact(keyword: str, value: Any, field: str) -> Any:
    if keyword in SCHEMA_MAPS and isinstance(value, dict):
        return {name: for_llguidance(schema, field) for name, schema in value.items()}
    if keyword not in ("const", "enum") and not isinstance(value, int | float):
        return for_llguidance(value, field)
    if keyword in LOWER_BOUNDS and value < -LARGEST_EXACT:
        return -LARGEST_EXACT
    if keyword in UPPER_BOUNDS and value > LARGEST_EXACT:
        return LARGEST_EXACT
    if keyword in ("const", "enum", "multipleOf", *LOWER_BOUNDS, *UPPER_BOUNDS):
        _check_exact(keyword, value, field)
    return value


def _check_exact(keyword: str, value: Any, field: str) -> None:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _check_exact(keyword, item, field)
    elif isinstance(value, int | float) and (abs(value) > LARGEST_EXACT or math.isnan(value)):
        raise invalid(field, f'"{keyword}" cannot be enforced for {value!r:.40}; numbers must be within ±(2**53 - 1)')
