"""Rewrites tools' JSON schemas for a chat template that reads only part of them."""

import json
from typing import Any
from urllib.parse import unquote

MAX_INLINED_CHARACTERS = 100_000
"""The most JSON that inlining copies for one request. References can otherwise grow a schema exponentially."""
MAX_INLINED_DEPTH = 8
SUBSCHEMA_KEYWORDS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


class ReferenceInliner:
    """Replaces local references with their targets. One that is recursive, broken or beyond a limit stays as it is."""

    def __init__(self) -> None:
        self._characters_left = MAX_INLINED_CHARACTERS

    def inline(self, schema: Any, root: dict[str, Any], open_references: tuple[str, ...] = ()) -> Any:
        if isinstance(schema, list):
            return [self.inline(item, root, open_references) for item in schema]
        if not isinstance(schema, dict):
            return schema
        if target := self._target(schema.get("$ref"), root, open_references):
            siblings = {keyword: value for keyword, value in schema.items() if keyword != "$ref"}
            return self.inline(target | siblings, root, (*open_references, schema["$ref"]))
        changed = {key: self.inline(schema[key], root, open_references) for key in SUBSCHEMA_KEYWORDS if key in schema}
        if isinstance(properties := schema.get("properties"), dict):
            changed["properties"] = {name: self.inline(one, root, open_references) for name, one in properties.items()}
        return schema | changed

    def _target(self, reference: Any, root: dict[str, Any], open_references: tuple[str, ...]) -> dict[str, Any] | None:
        if not isinstance(reference, str) or not reference.startswith("#/") or reference in open_references:
            return None
        if len(open_references) >= MAX_INLINED_DEPTH or self._characters_left < 0:
            return None
        target = root
        for step in unquote(reference).split("/")[1:]:
            member = target.get(step.replace("~1", "/").replace("~0", "~"))
            if not isinstance(member, dict):
                return None
            target = member
        self._characters_left -= len(reference) + len(json.dumps(target, ensure_ascii=False))
        return target if self._characters_left >= 0 else None


def with_text_defaults(schema: dict[str, Any]) -> dict[str, Any]:
    """Write the default of each parameter that has an `enum` or a `oneOf` as JSON, unless it is a string."""
    if not isinstance(properties := schema.get("properties"), dict):
        return schema
    return schema | {"properties": {name: _with_text_default(one) for name, one in properties.items()}}


def _with_text_default(parameter: Any) -> Any:
    is_choice = isinstance(parameter, dict) and (parameter.get("enum") or parameter.get("oneOf"))
    if not is_choice or isinstance(parameter.get("default", ""), str):
        return parameter
    return parameter | {"default": json.dumps(parameter["default"], ensure_ascii=False)}
