"""The parser and grammar that a request gets, and the requests for which there can be none."""

from dataclasses import replace

import pytest

from kvrelay.api.formats.plan import AnswerPlan
from kvrelay.api.request import MAX_TOOLS, check_options
from kvrelay.errors import InvalidRequestError
from tests.support import real_templates
from tests.support.answers import Parsed
from tests.support.sample_calls import CALL, FINAL, REQUIRED, SCHEMA, TOOLS, YES_OR_NO, called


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
