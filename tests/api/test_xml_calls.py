"""The parameters of XML calls: where a value ends, which type it has, and how its schema is enforced."""

import json

import jsonschema
import pytest

from kvrelay.api.formats.xml_parameters import MAX_MIN_LENGTH, describe
from tests.support.sample_calls import REQUIRED, SCHEMA, TOOLS, called, xml_call


def with_property(schema, **root):
    return [{"name": "f", "parameters": {"type": "object", "properties": {"a": schema}, "required": ["a"]} | root}]


@pytest.mark.parametrize(
    ("body", "arguments", "fits_grammar"),
    [
        ("<parameter=a>\nx\n<parameter=b>\n1\n</parameter>\n", {"a": "x", "b": 1}, True),
        ("<parameter=b>\n1\n<parameter=a>\nx\n", {"b": 1, "a": "x"}, True),
        ("<parameter=a>\n<parameter=b>1\n", {"a": "", "b": 1}, True),
        ("<parameter=a>\nx</parameter><parameter=b>\n1</parameter>", {"a": "x", "b": 1}, False),
        ("<parameter=a>\nx</parameter>\n  <parameter=b>1</parameter>\n", {"a": "x", "b": 1}, False),
    ],
)
def test_a_missing_or_misplaced_closing_tag_still_ends_an_xml_value(models, body, arguments, fits_grammar):
    bare = f"<function=f>\n{body}</function>"
    asked = models["qwen3-coder"].ask(tools=with_property({"type": "string"}), parallel_tool_calls=False)

    for answer in (f"<tool_call>\n{bare}\n</tool_call>", bare):
        assert asked.parse_any_cut(answer) == called(("f", json.dumps(arguments)))
        assert asked.accepts(answer) == fits_grammar


def test_an_xml_file_is_one_value(models):
    file = "<function>\n  <parameter>1</parameter><parameter>2</parameter>\n  <b/>\n</function>\n<a> <parameter=c>"

    assert models["qwen3-coder"].ask(tools=TOOLS).parse_any_cut(xml_call(a=file)).decoded_calls == [("f", {"a": file})]


def test_an_enforced_xml_string_ends_only_at_its_closing_tag(models):
    text = "x\n<parameter=b>\n</function>\n"
    asked = models["qwen3-coder"].ask(tools=TOOLS, tool_choice=REQUIRED)

    assert asked.accepts(xml_call(a=text))
    assert asked.parse_any_cut(xml_call(a=text)).decoded_calls == [("f", {"a": text})]


def test_the_grammar_of_free_xml_parameters_allows_only_one_whole_call(models):
    asked = models["qwen3-coder"].ask(tools=TOOLS, parallel_tool_calls=False)
    start = "<tool_call>\n<function=f>\n<parameter=a>\nx\n</function>\n"

    assert not asked.accepts(start + "<function=g>\n</parameter>\n</function>\n</tool_call>")
    for answer in filter(None, map(asked.random_answer, range(6))):
        assert len(asked.parse(answer).decoded_calls) <= 1


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "1", "1"),
        ({"type": "string"}, '\n "a" </parameter> \n', '\n "a" </parameter> \n'),
        ({"type": "integer"}, "1", 1),
        ({"type": "integer"}, "one", "one"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "1", "1"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/a"}, "[1]", [1]),
        ({"type": [[]], "anyOf": 3}, "2", 2),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ({"type": "array"}, "['a', 'b']", ["a", "b"]),
        (
            {"type": "object"},
            str({"None": [None, True, "it's", "\"'\\\x01"]}),
            {"None": [None, True, "it's", "\"'\\\x01"]},
        ),
        ({"type": "array"}, "['a', b()]", "['a', b()]"),
        ({"type": "array"}, "['a]", "['a]"),
        ({"type": "string"}, "['a']", "['a']"),
        ({"oneOf": [{"type": "string"}, {"type": "null"}]}, "123", "123"),
        ({"allOf": [{"minLength": 1}, {"type": "string"}]}, "123", "123"),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": "string"}]}, "123", "123"),
        ({"anyOf": [{"type": "string"}], "x-order": 1, "maxLength": 5}, "123", "123"),
        ({"$ref": "#/properties/a/x/1", "x": [{}, {"type": "string"}]}, "123", "123"),
        ({"$ref": "#/properties/a/x/2", "x": [{}, {"type": "string"}]}, "123", 123),
    ],
)
def test_an_xml_parameter_is_typed_by_its_schema(models, schema, text, value):
    parsed = models["qwen3-coder"].ask(tools=with_property(schema)).parse_any_cut(xml_call(a=text))

    assert parsed.decoded_calls == [("f", {"a": value})]


@pytest.mark.parametrize(
    ("schema", "refused"),
    [
        ({"type": "string", "nullable": True, "x-order": 1, "$schema": "http://json-schema.org/draft-07/schema#"}, []),
        ({"oneOf": [{"type": "string"}, {"type": "null"}]}, []),
        ({"type": "string", "minLength": 1}, ["", "a</parameter>b", "<</parameter>"]),
        ({"type": "string", "minLength": MAX_MIN_LENGTH, "maxLength": 100_000}, ["x" * (MAX_MIN_LENGTH - 1)]),
        ({"allOf": [{"type": "string"}, {"type": "string", "maxLength": 64}]}, ["é" * 65]),
        ({"anyOf": [{"type": "string", "minLength": 5}, {"type": "null"}]}, ["four"]),
    ],
)
def test_an_enforced_xml_string_needs_no_quotes_for_annotations_or_a_length(models, schema, refused):
    text = "<</parameter </b>" + "é\n" * 23 + "<"
    tools = with_property(schema, **{"$id": "tool", "strict": True, "propertyNames": {"type": "string"}})
    asked = models["qwen3-coder"].ask(tools=tools, tool_choice=REQUIRED)

    assert asked.accepts(xml_call(a=text)) and not any(asked.accepts(xml_call(a=one)) for one in refused)
    assert asked.parse(xml_call(a=text)).decoded_calls == [("f", {"a": text})]


def test_describing_a_parameter_walks_no_long_list():
    class LongList(list):
        def __iter__(self):
            raise AssertionError("Each parameter that refers to this list would walk it.")

    root = {"x": LongList([{"enum": LongList(["a"] * 2000)}, {"type": "string"}] * 1000)}

    assert describe({"$ref": "#/x/1999"}, root, enforced=False).is_string
    assert describe({"$ref": "#/x/0"}, root, enforced=True).is_json


@pytest.mark.slow_after(3)
@pytest.mark.parametrize(
    "tools",
    [
        with_property({}),
        with_property({"type": "string", "pattern": "^[0-9]{2}$"}),
        with_property({"type": "string", "format": "date"}),
        with_property({"type": "string", "minLength": 2, "maxLength": 3}),
        with_property({"anyOf": [{"type": "string", "maxLength": 1}, {"type": "integer", "minimum": 5}]}),
        with_property({"allOf": [{"type": "string", "maxLength": 2}, {"maxLength": 9}]}),
        with_property({"oneOf": [{"const": "1"}, {"const": "long"}], "maxLength": 2}),
        with_property({"enum": ["None", "1", 2, None]}),
        with_property({"anyOf": [{"const": "None"}, {"type": "null"}]}),
        with_property({"anyOf": [{"$ref": "#"}, {"type": "boolean"}]}, additionalProperties=False),
        [{"name": "f", "parameters": {"$ref": "#/$defs/A", "$defs": {"A": SCHEMA | {"required": ["a"]}}}}],
        [{"name": "f", "parameters": {"additionalProperties": {"type": "boolean"}}}],
        [{"name": "f", "parameters": {"required": ["b"], "properties": {"a": False}}}],
    ],
)
def test_xml_parameters_are_valid_under_any_schema_that_is_taken(models, tools):
    asked = models["qwen3-coder"].ask(tools=tools, tool_choice=REQUIRED, parallel_tool_calls=False)
    answers = list(filter(None, map(asked.random_answer, range(6))))

    assert answers
    for answer in answers:
        [(_, arguments)] = asked.parse(answer).decoded_calls
        jsonschema.validate(arguments, tools[0]["parameters"])
