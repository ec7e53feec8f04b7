"""Which schemas and grammars the gateway accepts, and how it refuses the others."""

import psutil
import pytest
from llguidance import LLMatcher

from kvrelay import InvalidRequestError
from kvrelay.api.grammars import MAX_GRAMMAR_BYTES, Grammars
from kvrelay.api.request import StructuredOutputs
from kvrelay.api.tokenization.tokenizer import Tokenizer

REF_CHAIN = {"$ref": "#/$defs/0", "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(5000)} | {"5000": {}}}
RULE_CHAIN = "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(10_000)) + 'r10000: "b"'


@pytest.fixture(scope="module")
def tokenizer(tiny_folder):
    return Tokenizer(tiny_folder)


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return Grammars(tokenizer)


@pytest.mark.parametrize(
    ("outputs", "matching", "others"),
    [
        ({"json_object": True}, ['{"a": [1]}', '{\n    "a":1\n}'], ["[]", "{  }", "{\n\n}", "{\n" + " " * 33 + "}"]),
        (
            {"json": {"type": "integer", "minimum": -(2**63), "maximum": 2**63}},
            [str(2**53 - 1), "-1"],
            [str(2**63 + 1)],
        ),
        ({"json": {"type": "number", "minimum": 0, "maximum": 1e308}}, ["0.5", "99"], ["-1"]),
        ({"json": {"properties": {"enum": {"maximum": 2**64, "default": 2**64}}}}, ['{"enum": 1}'], []),
        ({"json": {"type": "object", "propertyNames": {"type": "string"}, "uniqueItems": False}}, ['{"a": 1}'], ["1"]),
        ({"json": True}, ["1", "null"], ["nul"]),
        ({"json": {"type": "array"}, "disable_any_whitespace": True}, ["[1,2]"], ["[1, 2]"]),
        ({"json": {"type": "array"}, "whitespace_pattern": "\t+"}, ["[1,\t\t2]"], ["[1, 2]"]),
        ({"choice": ['a"\\', "😀\n\x7f", ""]}, ['a"\\', "😀\n\x7f", ""], ["a"]),
        ({"regex": r"\d+/é\n"}, ["12/é\n"], ["12/é"]),
        ({"grammar": 'root ::= "a" [0-9]+'}, ["a12"], ["a"]),
        ({"grammar": 'start: "(" start ")" | "x"'}, ["((x))"], ["((x)"]),
    ],
)
def test_each_kind_matches_what_it_says(tokenizer, grammars, outputs, matching, others):
    vocabulary, grammar = tokenizer.vocabulary.load(), grammars.for_outputs(StructuredOutputs(**outputs))

    def matches(text):
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    assert list(filter(matches, matching + others)) == matching


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("json", {"properties": {"a": {"type": "array", "uniqueItems": True}}}, '"uniqueItems" cannot be enforced'),
        ("json", {"not": {"type": "null"}, "x-guidance": {"lenient": True}}, '"not" cannot be enforced'),
        ("json", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, '"oneOf" cannot be enforced'),
        ("json", {"type": "string", "format": "isbn"}, '"format" isbn cannot be enforced'),
        ("json", {"type": "string", "pattern": "(?=a)b"}, '"pattern" cannot be enforced: look-around'),
        ("json", {"$ref": "http://127.0.0.1:1/schema"}, '"$ref" http://127.0.0.1:1/schema is not inside'),
        ("json", {"type": "integer", "minimum": 5, "maximum": 1}, "minimum (5) is greater than maximum (1)"),
        ("json", {"items": {"enum": [1, {"id": 1234567890123456789}]}}, '"enum" cannot be enforced for 12345'),
        ("json", {"type": "integer", "minimum": 2**53 + 1}, '"minimum" cannot be enforced'),
        ("json", {"const": float("nan")}, '"const" cannot be enforced for nan'),
        ("grammar", "\n" * 400_000 + 'root ::= "a"', "too complex"),
        ("json", False, "no answer is valid"),
        ("json", REF_CHAIN, "too deeply nested"),
        ("grammar", RULE_CHAIN, "too deeply nested"),
        ("grammar", "start: missing", "missing"),
        ("grammar", "root ::= (", "neither Lark nor GBNF"),
        ("regex", "(a", "unclosed group"),
        ("regex", "a" * (MAX_GRAMMAR_BYTES + 1), "larger than the limit"),
        ("json", {"properties": {f"name {i}": {} for i in range(25_000)}}, ""),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(grammars, kind, value, cause):
    with pytest.raises(InvalidRequestError) as refusal:
        grammars.for_outputs(StructuredOutputs(**{kind: value}))
    assert refusal.value.field == f"structured_outputs.{kind}" and cause in str(refusal.value)


def test_the_compiling_process_is_replaced_if_it_dies_and_ends_with_its_owner(tokenizer):
    before, grammars = set(psutil.Process().children()), Grammars(tokenizer)
    grammars.check('start: "a"', "grammar")
    [first] = set(psutil.Process().children()) - before
    first.kill()
    first.wait()
    grammars.check('start: "b"', "grammar")
    [second] = set(psutil.Process().children()) - before
    del grammars
    assert not second.is_running()
