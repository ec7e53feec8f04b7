"""Decides from a tool's schema what the text of each XML parameter means.

A string is written without quotes, so only the schema tells the string "1" from the number 1.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from kvrelay.api.request import JsonObject
from kvrelay.api.schemas import NEUTRAL_VALUES
from kvrelay.errors import invalid

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Qwen's templates print values as Python does, so its models write them that way too."""
PYTHON_TOKEN = re.compile(r"""(['"])((?:\\.|(?!\1).)*+)(\1?)|True|False|None""", re.DOTALL)
"""This matches a word or a string. It matches an unclosed string too, so that no text is searched twice."""
ESCAPE_OR_QUOTE = re.compile(r'\\.|"')
JSON_ESCAPES = {r"\'": "'", '"': r"\"", r"\x": r"\u00"}
MAX_PYTHON_LITERAL = 1 << 15
"""A longer value is not read as Python, because values are converted on the event loop."""
TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
ALL_TYPES = frozenset({*TYPE_NAMES.values(), "null"})
OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
ASSERTIONS = OBJECT_KEYWORDS | {
    "$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "const", "enum",
    "minLength", "maxLength", "pattern", "format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum",
    "multipleOf", "items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems",
    "contains", "minContains", "maxContains", "patternProperties", "propertyNames", "unevaluatedProperties",
    "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas",
}  # fmt: skip
"""The keywords of JSON Schema that can make a value invalid. Any other key is an annotation or holds definitions."""
MAX_SUBSCHEMAS = 64
"""A parameter with more subschemas and references than this is taken to allow every type."""
MAX_LISTED = 1024
"""A longer `enum` or `$ref` is not looked into, since each of many parameters may lead to the same one."""
MAX_MIN_LENGTH = 64
MAX_LENGTH = 2**31
"""A string whose `minLength` or `maxLength` is above these limits is left to llguidance's JSON."""


@dataclass(frozen=True)
class Parameter:
    types: frozenset[str] = ALL_TYPES
    """The JSON types that the value may have. Integers count as numbers."""
    is_json: bool = False
    """Whether the grammar makes the model write the value as JSON, with quotes if it is a string."""
    choices: tuple[str, ...] | None = None
    """The strings that a value without quotes may be. None allows any."""
    lengths: tuple[int, int] | None = None
    """The least and the most characters of a value without quotes. None allows any number."""
    words: tuple[str, ...] = ()
    """The spellings of true, false and null that are certainly valid."""

    @property
    def is_string(self) -> bool:
        return self.types == {"string"} and not self.is_json

    def to_json(self, text: str) -> str:
        """Return the value as JSON. Text that is no JSON value of an allowed type is a string."""
        value = text.strip()
        if self.is_json:
            return PYTHON_WORDS.get(value, value)
        if len(value) <= MAX_PYTHON_LITERAL:
            value = PYTHON_TOKEN.sub(_python_to_json, value)
        with suppress(ValueError, RecursionError):
            if _type_of(json.loads(value, parse_constant=_refuse_constant)) in self.types - {"string"}:
                return value
        return json.dumps(text, ensure_ascii=False)


def object_schema(root: JsonObject) -> JsonObject:
    """Return the schema that lists the parameters. Pydantic puts it behind a reference if it is recursive."""
    target = _resolve(root.get("$ref"), root)
    return target if isinstance(target, dict) and _assertions(root).keys() <= {"$ref", "type"} else root


def parameter_schemas(root: JsonObject) -> dict[str, Any]:
    """Return the schemas of the parameters that are declared or required. The schema need not be valid."""
    schema = object_schema(root)
    properties, required = schema.get("properties"), schema.get("required")
    schemas = dict(properties) if isinstance(properties, dict) else {}
    others = other_parameters(root)
    for name in required if isinstance(required, list) else ():
        if isinstance(name, str):
            schemas.setdefault(name, others)
    return schemas


def other_parameters(root: JsonObject) -> Any:
    return object_schema(root).get("additionalProperties", True)


def check_enforceable(root: JsonObject, field: str) -> None:
    """Refuse a schema that says more about the arguments than what each parameter may be."""
    problem = "cannot be enforced on a model that writes its arguments as XML parameters"
    if keywords := _assertions(object_schema(root)).keys() - OBJECT_KEYWORDS:
        raise invalid(field, f'the keyword "{min(keywords)}" at the top of the schema {problem}')
    for name in parameter_schemas(root):
        if not name or {"<", ">", "\n"} & set(name):
            raise invalid(field, f"the property {name!r:.80} {problem}")


def describe(schema: Any, root: JsonObject, enforced: bool) -> Parameter:
    """Return how a parameter is read and, if its schema is enforced, how the grammar makes the model write it."""
    alternatives = _alternatives(schema, root)
    types = frozenset().union(*map(_types, alternatives))
    if not enforced:
        return Parameter(types)
    if any(not alternative for alternative in alternatives):
        return Parameter()
    unconstrained = frozenset().union(*(_types(one) for one in alternatives if one.keys() == {"type"}))
    words = ("True", "False") if "boolean" in unconstrained else ()
    null_words = ("None", "null") if "null" in unconstrained else ()
    if "string" in types and types - {"string"} <= unconstrained & {"null"}:
        if "string" in unconstrained:
            return Parameter(types)
        strings = [one for one in alternatives if one != {"type": "null"}]
        if len(strings) == 1 and (lengths := _lengths(strings[0])):
            return Parameter(types, lengths=lengths, words=null_words)
        listed = list(map(_listed_strings, strings))
        choices = tuple([choice for one in listed for choice in one])
        reads_as_null = bool(null_words) and any(choice.strip() in null_words for choice in choices)
        if all(listed) and not reads_as_null and not any("</parameter>" in choice for choice in choices):
            return Parameter(types, choices=choices, words=null_words)
    return Parameter(types, is_json=True, words=words + null_words[:1])


def standalone(schema: Any, root: JsonObject) -> Any:
    """Return a parameter's schema, with the parts of the tool's schema that it refers to and without annotations."""
    numbers: dict[str, int] = {}
    targets: list[Any] = []

    def copy(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(copy, value))
        if not isinstance(value, dict):
            return value
        copied: JsonObject = {}
        for key, item in value.items():
            if key == "$ref" and (target := _resolve(item, root)) is not None:
                if numbers.setdefault(item, len(targets)) == len(targets):
                    targets.append(target)
                copied[key] = f"#/$defs/{numbers[item]}"
            elif key in ("properties", "patternProperties") and isinstance(item, dict):
                copied[key] = {name: copy(one) for name, one in item.items()}
            elif key in ASSERTIONS:
                copied[key] = item if key in ("const", "enum") else copy(item)
        return copied

    result = copy(schema)
    # Copying a target may add more targets, which the loop then reaches.
    definitions = {str(number): copy(target) for number, target in enumerate(targets)}
    return result | {"$defs": definitions} if definitions else result


def _assertions(schema: Any) -> JsonObject:
    """Return the part of a schema that can make a value invalid."""
    if not isinstance(schema, dict):
        return {}
    return {key: schema[key] for key in schema.keys() & ASSERTIONS if schema[key] not in NEUTRAL_VALUES.get(key, ())}


def _alternatives(schema: Any, root: JsonObject) -> list[JsonObject]:
    """Return flat schemas of which a value has to match one. What cannot be flattened stays under "allOf".

    "oneOf" counts as "anyOf", because an enforced one is refused if its alternatives overlap.
    """
    alternatives: list[JsonObject] = []
    # Each alternative in the making has the keywords that are merged so far, and the schemas that are still to merge.
    waiting: list[tuple[JsonObject, list[Any]]] = [({}, [schema])]
    for _ in range(MAX_SUBSCHEMAS):
        merged, (one, *rest) = waiting.pop()
        keywords = _assertions(one)
        if (target := _resolve(keywords.get("$ref"), root)) is not None:
            del keywords["$ref"]
            rest.append(target)
        rest += _pop_subschemas(keywords, "allOf")
        branches = _pop_subschemas(keywords, "anyOf") or _pop_subschemas(keywords, "oneOf")
        merged = _merge(merged, keywords)
        if len(waiting) + len(branches) + len(rest) > MAX_SUBSCHEMAS:
            break
        if one is False:
            pass
        elif branches:
            waiting += [(merged, [branch, *rest]) for branch in branches]
        elif rest:
            waiting.append((merged, rest))
        else:
            alternatives.append(merged)
        if not waiting:
            return alternatives
    return [_assertions(schema) | {"allOf": [schema]}]


def _pop_subschemas(keywords: JsonObject, keyword: str) -> list[Any]:
    subschemas = keywords.get(keyword)
    if not isinstance(subschemas, list) or len(subschemas) > MAX_SUBSCHEMAS:
        return []
    del keywords[keyword]
    return subschemas


def _merge(first: JsonObject, second: JsonObject) -> JsonObject:
    """Return a schema for the values that match both."""
    shared = first.keys() & second.keys()
    if not shared or (shared == {"type"} and _types(first) == _types(second) == {"string"}):
        return first | second
    narrower = min(first, second, key=lambda one: len(_types(one)))
    return narrower | {"allOf": [first, second]}


def _resolve(reference: Any, root: JsonObject) -> Any:
    """Return what a JSON pointer into the schema points at, or None."""
    if not isinstance(reference, str) or len(reference) > MAX_LISTED or reference.split("/")[0] != "#":
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        if isinstance(target, dict):
            target = target.get(unquote(step).replace("~1", "/").replace("~0", "~"))
        elif isinstance(target, list) and step.isdecimal() and int(step) < len(target):
            target = target[int(step)]
        else:
            return None
    return target


def _types(schema: JsonObject) -> frozenset[str]:
    if declared := schema.get("type"):
        listed = declared[:MAX_SUBSCHEMAS] if isinstance(declared, list) else [declared]
        names = {"number" if name == "integer" else name for name in listed if isinstance(name, str)}
        return ALL_TYPES & names or ALL_TYPES
    return frozenset(map(_type_of, _listed(schema))) or ALL_TYPES


def _lengths(schema: JsonObject) -> tuple[int, int] | None:
    """Return the bounds on a string's length, if the schema does no more than bound it."""
    shortest, longest = schema.get("minLength", 0), schema.get("maxLength", MAX_LENGTH)
    if schema.keys() - {"minLength", "maxLength"} != {"type"} or {type(shortest), type(longest)} != {int}:
        return None
    return (shortest, longest) if 0 <= shortest <= MAX_MIN_LENGTH and shortest <= longest <= MAX_LENGTH else None


def _listed(schema: JsonObject) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) and len(values) <= MAX_LISTED else []


def _listed_strings(schema: JsonObject) -> list[str]:
    """Return the strings that a schema allows, if it does no more than list strings."""
    values = _listed(schema)
    only_lists = schema.keys() - {"type"} in ({"enum"}, {"const"}) and "string" in _types(schema)
    return values if only_lists and all(isinstance(value, str) for value in values) else []


def _type_of(value: Any) -> str:
    return TYPE_NAMES.get(type(value), "null")


def _python_to_json(token: re.Match[str]) -> str:
    """Respell a Python word or string as JSON. A JSON string stays as it is."""
    if not token[3]:
        return PYTHON_WORDS.get(token[0], token[0])
    return '"' + ESCAPE_OR_QUOTE.sub(lambda escape: JSON_ESCAPES.get(escape[0], escape[0]), token[2]) + '"'


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")
