"""Decides from a tool's schema what the text of each XML parameter means.

A string is written without quotes, so only the schema tells the string "1" from the number 1.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from kvrelay.api.request import JsonObject
from kvrelay.errors import invalid

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Qwen's templates print values as Python does, so its models write them that way too."""
TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
ALL_TYPES = frozenset({*TYPE_NAMES.values(), "null"})
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
ROOT_ANNOTATIONS = ANNOTATIONS | {"$schema", "$defs", "definitions"}
OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
MAX_ALTERNATIVES = 64
"""A parameter with more alternatives and references than this is taken to allow every type."""


@dataclass(frozen=True)
class Parameter:
    types: frozenset[str] = ALL_TYPES
    """The JSON types that the value may have. Integers count as numbers."""
    is_json: bool = False
    """Whether the grammar makes the model write the value as JSON, with quotes if it is a string."""
    choices: tuple[str, ...] | None = None
    """The strings that a value without quotes may be. None allows any."""
    words: tuple[str, ...] = ()
    """The spellings of true, false and null that are certainly valid."""

    @property
    def is_string(self) -> bool:
        return self.types == {"string"} and not self.is_json

    def to_json(self, text: str) -> str:
        """Return the value as JSON. Text that is no JSON value of an allowed type is a string."""
        value = PYTHON_WORDS.get(text.strip(), text.strip())
        if self.is_json:
            return value
        with suppress(ValueError, RecursionError):
            if _type_of(json.loads(value, parse_constant=_refuse_constant)) in self.types - {"string"}:
                return value
        return json.dumps(text, ensure_ascii=False)


def object_schema(root: JsonObject) -> JsonObject:
    """Return the schema that lists the parameters. Pydantic puts it behind a reference if it is recursive."""
    target = _resolve(root.get("$ref"), root)
    return target if isinstance(target, dict) and root.keys() <= ROOT_ANNOTATIONS | {"$ref", "type"} else root


def parameter_schemas(root: JsonObject) -> dict[str, Any]:
    """Return the schemas of the parameters that are declared or required. The schema need not be valid."""
    schema = object_schema(root)
    properties, required = schema.get("properties"), schema.get("required")
    schemas = dict(properties) if isinstance(properties, dict) else {}
    for name in required if isinstance(required, list) else ():
        if isinstance(name, str):
            schemas.setdefault(name, other_parameters(root))
    return schemas


def other_parameters(root: JsonObject) -> Any:
    return object_schema(root).get("additionalProperties", True)


def check_enforceable(root: JsonObject, field: str) -> None:
    """Refuse a schema that says more about the arguments than what each parameter may be."""
    problem = "cannot be enforced on a model that writes its arguments as XML parameters"
    for keyword in object_schema(root):
        if keyword not in OBJECT_KEYWORDS | ROOT_ANNOTATIONS and not keyword.startswith("x-"):
            raise invalid(field, f'the keyword "{keyword:.80}" at the top of the schema {problem}')
    for name in parameter_schemas(root):
        if not name or {"<", ">", "\n"} & set(name):
            raise invalid(field, f"the property {name!r:.80} {problem}")


def describe(schema: Any, root: JsonObject, enforced: bool) -> Parameter:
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
        listed = [_listed_strings(one) for one in alternatives if one != {"type": "null"}]
        choices = tuple([choice for strings in listed for choice in strings])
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
            elif key not in ROOT_ANNOTATIONS:
                copied[key] = item if key in ("const", "enum") else copy(item)
        return copied

    result = copy(schema)
    # Copying a target may add more targets, which the loop then reaches.
    definitions = {str(number): copy(target) for number, target in enumerate(targets)}
    return result | {"$defs": definitions} if definitions else result


def _alternatives(schema: Any, root: JsonObject) -> list[JsonObject]:
    """Return schemas, without annotations, of which a value has to match one."""
    alternatives: list[JsonObject] = []
    waiting = [schema]
    for _ in range(MAX_ALTERNATIVES):
        one = waiting.pop()
        keywords = {key: value for key, value in one.items() if key not in ANNOTATIONS} if isinstance(one, dict) else {}
        if keywords.keys() == {"anyOf"} and isinstance(keywords["anyOf"], list):
            waiting += keywords["anyOf"][:MAX_ALTERNATIVES]
        elif keywords.keys() == {"$ref"} and (target := _resolve(keywords["$ref"], root)) is not None:
            waiting.append(target)
        elif one is not False:
            alternatives.append(keywords)
        if not waiting:
            return alternatives
    return [{"allOf": [schema]}]


def _resolve(reference: Any, root: JsonObject) -> Any:
    """Return what a JSON pointer into the schema points at, or None."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        members = {str(at): item for at, item in enumerate(target)} if isinstance(target, list) else target
        target = members.get(unquote(step).replace("~1", "/").replace("~0", "~")) if isinstance(members, dict) else None
    return target


def _types(schema: JsonObject) -> frozenset[str]:
    if declared := schema.get("type"):
        names = [name for name in (declared if isinstance(declared, list) else [declared]) if isinstance(name, str)]
        return ALL_TYPES & {"number" if name == "integer" else name for name in names} or ALL_TYPES
    return frozenset(map(_type_of, _listed(schema))) or ALL_TYPES


def _listed(schema: JsonObject) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def _listed_strings(schema: JsonObject) -> list[str]:
    """Return the strings that a schema allows, if it does no more than list strings."""
    values = _listed(schema)
    only_lists = schema.keys() - {"type"} in ({"enum"}, {"const"}) and "string" in _types(schema)
    return values if only_lists and all(isinstance(value, str) for value in values) else []


def _type_of(value: Any) -> str:
    return TYPE_NAMES.get(type(value), "null")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")
