"""Parses answers that no template renders: imperfect ones, those cut short, and those that the prompt begins."""

import json
import re
from dataclasses import replace
from functools import partial

import pytest

from kvrelay.api.formats.json_calls import DeepSeek
from tests.support import real_templates
from tests.support.answers import QUESTION, Parsed
from tests.support.sample_calls import CALL, CALLED, FINAL, REQUIRED, TOOLS, YES_OR_NO, called, xml_call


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
