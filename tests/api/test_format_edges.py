"""Answers that no template renders, prompts that begin an answer, and requests that are refused."""

import json
import re
from dataclasses import replace
from functools import partial

import jsonschema
import pytest

from kvrelay.api.formats.json_calls import DeepSeek
from kvrelay.api.formats.plan import AnswerPlan
from kvrelay.api.formats.xml_parameters import MAX_MIN_LENGTH, describe
from kvrelay.api.request import MAX_TOOLS, check_options
from kvrelay.errors import InvalidRequestError
from tests.support import real_templates
from tests.support.answers import QUESTION, Models, Parsed

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "additionalProperties": False}
TOOLS = [{"name": "f", "parameters": SCHEMA}, {"name": "g"}]
REQUIRED = {"mode": "required"}
YES_OR_NO = {"choice": ["yes", "no"]}
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "x"}}\n</tool_call>'
CALLED = (("f", '{"a": "x"}'),)
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("formats"))


def called(*calls, **fields):
    return Parsed(calls=calls or CALLED, finish_reason="tool_calls", **fields)


def xml_call(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def with_property(schema, **root):
    return [{"name": "f", "parameters": {"type": "object", "properties": {"a": schema}, "required": ["a"]} | root}]


@pytest.mark.parametrize(
    ("family", "answer", "expected"),
    [
        ("qwen2.5", '<tool_call>{"arguments": {"a": "x"}, "name": "f"}</tool_call>', called()),
        ("qwen2.5", r'<tool_call>{"name": "f", "arguments": "{\"a\": \"x\"}"}</tool_call>', called()),
        ("qwen2.5", '<tool_call>{"name": "g"}</tool_call>', called(("g", "{}"))),
        ("qwen2.5", '<tool_call>{"name": "other", "arguments": null}', called(("other", "{}"))),
        ("qwen2.5", '<tool_call>{"name": "f", "arguments": { "a":1,}}</tool_call>', called(("f", '{ "a":1,}'))),
        ("qwen2.5", '<tool_call>{"name": "f", "arguments": {"a": 1</tool_call>', called(("f", '{"a": 1'))),
        ("qwen2.5", f"Before.\n{CALL}\nAfter.\n", called(text="Before.\nAfter.")),
        ("qwen2.5", "  Only text. <tool\n", Parsed("  Only text. <tool\n")),
        ("qwen2.5", '<tool_call>{"name": "g", "arguments": ""}</tool_call>', called(("g", "{}"))),
        ("qwen3", "<think>\nA <tool_call> tag?\n</think>\n\n  No.", Parsed("  No.", "A <tool_call> tag?")),
        ("qwen3", f"<think>\nHm.\n{CALL}\n</think>\n", called(reasoning="Hm.")),
        ("qwen3.5", "Try <function=f>.\n</think>\n\nNo.", Parsed("No.", "Try <function=f>.")),
        ("mistral-3.5", "[THINK]Hm.[TOOL_CALLS][/THINK]No.", Parsed("No.", "Hm.")),
        ("llama3.1", r'{"name": "f", "parameters": "{\"a\": \"x\"}"}', called()),
        ("llama3.1", '{"name": "f", "parameters": "many"}', Parsed('{"name": "f", "parameters": "many"}')),
        ("gpt-oss", '<|channel|>commentary to=f <|constrain|>json<|message|>{"a": "x"}', called()),
        ("gpt-oss", "<|channel|>commentary to=other<|message|>{}", Parsed("{}")),
        ("gpt-oss", "<|channel|>analysis to=f<|message|>{}", Parsed(reasoning="{}")),
        ("gpt-oss", '<|channel|>commentary to=functions.f {"a": "x"}', Parsed('f {"a": "x"}')),
        ("qwen3", "Use <think> and </think>.", Parsed("Use <think> and </think>.")),
        ("qwen3-coder", "<function=f>\n<parameter=a>x</parameter>\n</function>\n</tool_call>", called()),
        ("qwen3-coder", "Write <function=main> there.", Parsed("Write <function=main> there.")),
        ("llama3.1", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": "x"}}', called()),
        (
            "llama3.1",
            '{"name":"f","parameters":{"a": "x"}}; {"name": "g", "parameters": {}}',
            called(*CALLED, ("g", "{}")),
        ),
        ("llama3.1", '{"name": "Ada", "parameters": {}}', Parsed('{"name": "Ada", "parameters": {}}')),
        ("llama3.1", '{"name": "f", "age": 3}', Parsed('{"name": "f", "age": 3}')),
        ("llama3.1", "<|python_tag|>print(1)", Parsed("print(1)")),
        ("mistral-3.5", '[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"a": "x"}', called()),
        ("mistral-3.5", "a[ARGS]b[TOOL_CALLS]f[ARGS]none", Parsed("abfnone")),
        ("gpt-oss", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": "x"}', called()),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>Wait.<|end|>"
            '<|start|>assistant<|channel|>commentary to=functions.f<|message|>{"a": "x"}',
            called(text="Wait."),
        ),
        (
            "gpt-oss",
            f"<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>analysis<|message|>B{FINAL}C",
            Parsed("C", "A\n\nB"),
        ),
        ("gpt-oss", "No header.", Parsed("No header.")),
        ("gpt-oss", "<|channel|>final Half a header.", Parsed("Half a header.")),
    ],
)
def test_what_models_write_besides_their_templates_form_is_understood(models, family, answer, expected):
    assert models[family].ask(tools=TOOLS).parse_any_cut(answer) == expected


@pytest.mark.parametrize(
    "answer",
    [
        "<tool_call>f(a='x')</tool_call>",
        "<tool_call>\n{'name': 'f'}\n</tool_call>",
        '<tool_call>{"name": "no name", "arguments": {"a": "x"}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "f", "argu',
    ],
)
def test_a_malformed_call_comes_back_as_text_and_a_later_call_is_still_found(models, answer):
    asked = models["qwen2.5"].ask(tools=TOOLS)

    assert asked.parse_any_cut(answer) == Parsed(answer)
    assert asked.parse_any_cut(answer + CALL) == called(text=answer)


@pytest.mark.parametrize(
    ("family", "answer"),
    [
        ("qwen3", '<tool_call>{"name": "f", "arguments": %s}</tool_call>'),
        ("mistral-3.5", "[TOOL_CALLS]f[ARGS]%s"),
        ("gpt-oss", " to=functions.f<|channel|>commentary<|message|>%s"),
    ],
)
def test_a_marker_inside_a_string_argument_is_text(models, family, answer):
    arguments = json.dumps({"a": '"}</tool_call><tool_call></think>[TOOL_CALLS][ARGS]<|end|>\\'})

    assert models[family].ask(tools=TOOLS).parse_any_cut(answer % arguments) == called(("f", arguments))


@pytest.mark.parametrize(("family", "answer"), [("qwen2.5", CALL), ("qwen3-coder", xml_call(a="x"))])
def test_arguments_are_streamed_and_a_call_that_is_cut_short_is_not_finished(models, family, answer):
    asked, start = models[family].ask(tools=TOOLS), answer[: answer.index("x") + 1]
    so_far = (("f", '{"a": "x'),)

    assert [(call.name, call.arguments) for call in asked.stream([start, ""])[0].tool_calls] == list(so_far)
    for finish_reason in ("length", "stop"):
        assert asked.parse_any_cut(start, finish_reason) == Parsed(calls=so_far, finish_reason=finish_reason)


@pytest.mark.parametrize(
    ("family", "call", "pattern"),
    [("qwen2.5", CALL, "call_[0-9a-f]{24}"), ("mistral-3.5", "[TOOL_CALLS]g[ARGS]{}", "[A-Za-z0-9]{9}")],
)
def test_call_ids_are_unique_and_of_a_form_that_the_template_takes(models, family, call, pattern):
    asked = models[family].ask(tools=TOOLS)
    ids = {part.id for _ in range(2) for part in asked.stream([call * 2])[0].tool_calls}

    assert len(ids) == 4 and all(re.fullmatch(pattern, one) for one in ids)


@pytest.mark.parametrize(
    ("family", "start", "end"),
    [
        ("gpt-oss", "<|channel|>commentary to=functions.g<|message|>", "<|end|>"),
        ("mistral-3.5", "[TOOL_CALLS]g[ARGS]", "\n"),
        ("deepseek-v3.1", f"{DeepSeek.OPEN}{DeepSeek.OPEN_CALL}g{DeepSeek.SEPARATOR}", DeepSeek.CLOSE_CALL),
    ],
)
def test_omitted_arguments_are_an_empty_object_unless_the_answer_was_cut_short(models, family, start, end):
    asked = models[family].ask(tools=TOOLS)

    assert asked.parse_any_cut(start) == asked.parse_any_cut(start + end) == called(("g", "{}"))
    assert not asked.parse_any_cut(start, "length").calls


@pytest.mark.parametrize(
    ("family", "answer"),
    [
        ("qwen3", f"<think>\nHm.\n{CALL}"),
        (replace(real_templates.FAMILIES["qwen3"], added=()), f"<think>\nHm.\n{CALL}"),
        ("qwen3.5", "Hm.\n\n" + xml_call(a="x")),
        ("mistral-3.5", '[THINK]Hm.[TOOL_CALLS]f[ARGS]{"a": "x"}'),
    ],
)
def test_a_call_ends_the_reasoning_where_calls_are_allowed(models, family, answer):
    ask = partial(models[family].ask, tools=TOOLS)

    assert ask().parse_any_cut(answer) == called(reasoning="Hm.")
    for asked in (ask(tool_choice=REQUIRED), ask(parallel_tool_calls=False), ask(structured_outputs=YES_OR_NO)):
        assert asked.accepts(answer) and asked.parse_any_cut(answer) == called(reasoning="Hm.")
    assert not ask(tool_choice={"names": ["g"]}).accepts(answer)
    assert not ask(tool_choice={"mode": "none"}).parse_any_cut(answer).calls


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


def test_an_answer_with_nothing_to_parse_has_no_parser(models):
    assert models["qwen2.5"].ask().plan == AnswerPlan()
    assert models["qwen3"].ask(chat_template_kwargs={"enable_thinking": False}).plan == AnswerPlan()
    assert models["deepseek-v3.1"].ask().plan == AnswerPlan()
    assert models["qwen3"].planner.plan(check_options({}), [1], is_chat=False) == AnswerPlan()


def test_a_text_prompts_grammar_has_no_room_for_reasoning(models):
    plan = models["qwen3"].planner.plan(check_options({"structured_outputs": YES_OR_NO}), [1], is_chat=False)

    assert plan == AnswerPlan('start: "yes" | "no"')


@pytest.mark.parametrize(
    ("family", "reasoning", "is_optional"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\n", True),
        ("qwen3.5", "Hm.\n</think>\n\n", False),
        ("deepseek-r1", "Hm.\n</think>\n\n", False),
        ("mistral-3.5", "[THINK]Hm.[/THINK]", True),
        ("gpt-oss", f"<|channel|>analysis<|message|>Hm.{FINAL}", False),
        (replace(real_templates.FAMILIES["qwen3"], added=()), "<think>\nHm.\n</think>\n\n", True),
    ],
)
def test_a_grammar_starts_after_the_reasoning_and_its_text_is_untouched(models, family, reasoning, is_optional):
    text = "\n [ARGS] <|x \n"
    asked = models[family].ask(structured_outputs={"regex": r"\n \[A\w+\] <\|x \n|yes"})

    assert asked.accepts(reasoning + "yes") and not asked.accepts(reasoning + "no")
    assert asked.accepts("yes") == is_optional
    assert asked.parse_any_cut(reasoning + text) == Parsed(text, "Hm.")


def test_reasoning_that_max_tokens_cuts_short_is_still_reasoning(models):
    parsed = models["qwen3.5"].ask().parse_any_cut("Hm.\n</thi", "length")

    assert parsed == Parsed(reasoning="Hm.\n</thi", finish_reason="length")


@pytest.mark.parametrize(
    ("family", "begun", "rest", "expected"),
    [
        ("qwen3", "Well", "\n</think> then", Parsed("\n</think> then")),
        ("qwen3", "<think>\nHm.\n</think>\n\nWell", " then", Parsed(" then")),
        ("deepseek-v3", "<think>\nHm", "\nyes.\n</think>\n\nWell", Parsed("Well", "\nyes.")),
        ("gpt-oss", "Well", " then", Parsed(" then")),
    ],
)
def test_a_continued_message_is_parsed_from_where_the_prompt_leaves_off(models, family, begun, rest, expected):
    messages = [{"role": "user", "content": "Explain <think>"}, {"role": "assistant", "content": begun}]

    assert models[family].ask(messages, continue_final_message=True).parse_any_cut(rest) == expected


def test_a_tag_at_the_end_of_a_question_opens_no_reasoning(models):
    assert models["qwen3"].ask([QUESTION | {"content": "<think>"}]).parse_any_cut("Yes.") == Parsed("Yes.")


def test_the_parser_is_shown_the_special_markers_and_the_formats_stop_tokens_end_the_answer(models):
    def spelt(family, field):
        return {
            models[family].tokenizer.decode([token]) for token in getattr(models[family].ask(tools=TOOLS).plan, field)
        }

    assert spelt("llama3.1", "shown_tokens") == {"<|python_tag|>"}
    assert spelt("llama3.1", "stop_tokens") == {"<|eom_id|>"}
    assert spelt("gpt-oss", "stop_tokens") == {"<|call|>"}
    assert spelt("qwen3", "shown_tokens") == set()


@pytest.mark.parametrize("family", ["qwen2.5", "smollm2"])
def test_the_grammar_holds_the_model_to_the_tool_choice(models, family):
    def accepted(**options):
        asked = models[family].ask(**{"tools": TOOLS} | options)
        return {name for name, answer in answers.items() if asked.accepts(answer)}

    answers = {
        "text": "yes",
        "call": CALL,
        "two": f"{CALL}\n{CALL}",
        "both": f"Well.\n{CALL}",
        "invalid": CALL.replace('"x"', "1"),
        "other": CALL.replace('"f"', '"g"').replace('"a": "x"', ""),
        "unknown": CALL.replace('"f"', '"h"'),
    }
    strict = [tool | {"strict": True} for tool in TOOLS]

    assert accepted(tool_choice={"mode": "none"}) == {"text"}
    assert accepted(tool_choice=REQUIRED) == {"call", "two", "other"}
    assert accepted(tool_choice=REQUIRED | {"names": ["g"]}) == {"other"}
    assert accepted(tool_choice={"names": ["g"]}) == {"text", "other"}
    assert accepted(parallel_tool_calls=False) == {"text", "call", "both", "invalid", "other"}
    assert accepted(tools=strict) == {"text", "call", "two", "both", "other"}
    assert accepted(tools=strict, structured_outputs=YES_OR_NO) == {"text", "call", "two", "other"}


def test_llama_may_answer_in_json_beside_strict_tools(models):
    strict = [tool | {"strict": True} for tool in TOOLS]
    free = models["llama3.1"].ask(tools=strict)
    structured = models["llama3.1"].ask(tools=strict, structured_outputs={"json_object": True})
    invalid_call = '{"name": "f", "parameters": {"a": 1}}'

    assert free.accepts('{"name": "Ada"}') and free.accepts('{"name": "fred"}') and not free.accepts(invalid_call)
    assert structured.parse_any_cut(invalid_call) == Parsed(invalid_call)
    assert structured.accepts("<|python_tag|>" + invalid_call.replace("1", '"x"'))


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


@pytest.mark.parametrize(
    ("family", "parameters", "problem"),
    [
        ("qwen3", {"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ("qwen3", {"type": "array"}, '"type" "object"'),
        ("qwen3-coder", {"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ("qwen3-coder", {"anyOf": [SCHEMA]}, "anyOf"),
        ("qwen3-coder", {"properties": {"a>": {}}}, "a>"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_only_where_it_has_to_be(models, family, parameters, problem):
    tools = [TOOLS[1], {"name": "f", "parameters": parameters}]

    assert models[family].ask(tools=tools, parallel_tool_calls=False).plan.grammar
    with pytest.raises(InvalidRequestError, match=rf"^tools\[1\].parameters: .*{problem}"):
        models[family].ask(tools=tools, tool_choice=REQUIRED)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("family", "answer"),
    [
        ("llama3.1", '{"name": "tool_7", "parameters": {}}'),
        ("qwen3", '<tool_call>\n{"name": "tool_7", "arguments": {}}\n</tool_call>'),
        ("mistral-nemo", '[TOOL_CALLS][{"name": "tool_7", "arguments": {}}]'),
    ],
)
def test_the_most_tools_that_a_request_may_have_do_not_exhaust_the_lexer(models, family, answer):
    tools = [{"name": f"tool_{number}", "strict": True} for number in range(MAX_TOOLS)]

    assert models[family].ask(tools=tools).accepts(answer)


def test_tools_that_give_too_large_a_grammar_are_refused(models, monkeypatch):
    monkeypatch.setattr("kvrelay.api.formats.lark.MAX_GRAMMAR_BYTES", 400)

    with pytest.raises(InvalidRequestError, match=r"^tools: .* limit of 400 bytes"):
        models["qwen3"].ask(tools=TOOLS, tool_choice=REQUIRED)


@pytest.mark.parametrize("family", ["glm4", real_templates.Family("lfm2", "<|startoftext|>", "<|im_end|>")])
def test_tools_are_refused_for_a_format_that_is_not_known(models, family):
    with pytest.raises(InvalidRequestError, match=r"^tools: .* cannot parse"):
        models[family].ask(tools=TOOLS)


def test_a_template_that_only_asks_for_hermes_calls_is_recognised(models):
    smollm3 = models[real_templates.Family("smollm3", "<|im_start|>", "<|im_end|>")]

    assert smollm3.ask(tools=TOOLS).parse_any_cut(f"<think>\nHm.\n</think>\n{CALL}") == called(reasoning="Hm.")
