"""Random JSON schemas that use every kind of keyword that grammars enforce."""

import random

NAMES = ["a", "id", "name", "größe", "two words", 'quo"te', "back\\slash", "0", "type", "$ref?", "名前"]
CONSTANTS = [0, -1.5, True, None, "", "é\n", "</s>", [1, "x"], {"k": [None]}]
PATTERNS = [r"^[a-f]{2,4}$", r"^\d{3}-\d{2}$", "^(on|off)$", r"^[A-Z]\w?$", "x.", r'^["\\]{1,2}$']
FORMATS = ["date", "uuid", "ipv4"]


def random_schema(seed):
    rng = random.Random(seed)
    tree = {"type": "object", "properties": {"next": {"$ref": "#/$defs/tree"}}, "additionalProperties": False}
    return rng.choice([_object, _object, _array, _value])(rng, 3) | {"$defs": {"tree": tree, "leaf": _scalar(rng)}}


def _value(rng, depth):
    if not depth:
        return _scalar(rng)
    kinds = [
        lambda: _scalar(rng),
        lambda: _scalar(rng),
        lambda: _object(rng, depth - 1),
        lambda: _array(rng, depth - 1),
        lambda: {"anyOf": [_value(rng, depth - 1) for _ in range(rng.randint(1, 3))]},
        lambda: {"oneOf": [{"type": "null"}, _array(rng, depth - 1)]},
        lambda: {"allOf": [{"type": "integer", "minimum": rng.randint(-9, 0)}, {"maximum": rng.randint(0, 99)}]},
        lambda: {"$ref": rng.choice(["#/$defs/tree", "#/$defs/leaf"])},
    ]
    return rng.choice(kinds)()


def _scalar(rng):
    low, length = rng.randint(-500, 500), rng.randint(0, 4)
    return rng.choice(
        [
            {"type": "string"},
            {"type": "string", "minLength": length, "maxLength": length + rng.randint(0, 4)},
            {"type": "string", "pattern": rng.choice(PATTERNS)},
            {"type": "string", "format": rng.choice(FORMATS)},
            {"type": "integer", "minimum": low, "exclusiveMaximum": low + rng.randint(1, 300)},
            {"type": "integer", "minimum": 0, "maximum": 999, "multipleOf": rng.choice([2, 7, 25])},
            {"type": "number", "minimum": low / 8, "maximum": low / 8 + rng.choice([0.25, 40])},
            {"type": ["boolean", "null"]},
            {"enum": rng.sample(CONSTANTS, rng.randint(1, 4))},
            {"const": rng.choice(CONSTANTS)},
        ]
    )


def _array(rng, depth):
    least = rng.randint(0, 2)
    prefix = {"prefixItems": [_scalar(rng)]} if rng.random() < 0.3 else {}
    return {"type": "array", "items": _value(rng, depth), "minItems": least, "maxItems": least + 2} | prefix


def _object(rng, depth):
    names = rng.sample(NAMES, rng.randint(1, 4))
    return {
        "type": "object",
        "properties": {name: _value(rng, depth) for name in names},
        "required": rng.sample(names, rng.randint(0, len(names))),
        "additionalProperties": rng.choice([False, False, _scalar(rng)]),
    }
