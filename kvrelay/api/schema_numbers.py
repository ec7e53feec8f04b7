"""Keeps a JSON schema's numbers exact. llguidance reads each as a float64, which rounds an integer beyond 2**53."""

import math
from typing import Any

from kvrelay.errors import invalid

LARGEST_EXACT = 2**53 - 1
SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
"""The keys inside these keywords are names, and not keywords."""
ANNOTATIONS = ("default", "examples")
LOWER_BOUNDS, UPPER_BOUNDS = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")


def with_exact_numbers(schema: Any, field: str) -> Any:
    """Return the schema with its bounds narrowed to the exact range. Refuse any other number outside that range."""
    if isinstance(schema, list):
        return [with_exact_numbers(item, field) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {keyword: _exact(keyword, value, field) for keyword, value in schema.items() if keyword not in ANNOTATIONS}


def _exact(keyword: str, value: Any, field: str) -> Any:
    if keyword in SCHEMA_MAPS and isinstance(value, dict):
        return {name: with_exact_numbers(schema, field) for name, schema in value.items()}
    if keyword not in ("const", "enum") and not isinstance(value, int | float):
        return with_exact_numbers(value, field)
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
