"""Each format's parser and grammar, against what the real chat templates render."""

import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.api.formats.json_calls import DeepSeek
from kvrelay.api.request import check_options
from tests.support import real_templates
from tests.support.answers import QUESTION

FAMILIES = [name for name in real_templates.FAMILIES if name != "glm4"]
ONE_OF_EACH_FORMAT = [
    "qwen3", "qwen3.5", "llama3.1", "mistral-v0.3", "mistral-3.5", "deepseek-r1", "deepseek-v3.1", "gpt-oss", "smollm2",
]  # fmt: skip
ONE_CALL_A_TURN = {"llama3.1", "llama3.2", "gpt-oss"}
NO_TEXT_WITH_CALLS = {*ONE_CALL_A_TURN, "mistral-v0.3", "mistral-nemo"}
SHOW_REASONING = {"qwen3", "qwen3-thinking", "qwen3.5", "mistral-3.5", "gpt-oss"}

WALKS = 8

NOTE = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "What to note."},
        "count": {"type": "integer", "minimum": 0},
        "urgent": {"type": "boolean"},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/Tag"}, "maxItems": 2},
        "colour": {"anyOf": [{"$ref": "#/$defs/Colour"}, {"type": "null"}]},
    },
    "required": ["text"],
    "additionalProperties": False,
    "$defs": {
        "Tag": {"type": "object", "properties": {"name": {"type": "string"}}, "additionalProperties": False},
        "Colour": {"type": "string", "enum": ["red", "1", "dark red"]},
    },
}
SCHEMAS = {"note": NOTE, "note.clear": {"type": "object", "properties": {}, "additionalProperties": False}}
TOOLS = [{"name": "note", "description": "Notes.", "parameters": NOTE}, {"name": "note.clear"}]
STRICT_TOOLS = [tool | {"strict": True} for tool in TOOLS]
REQUIRED = {"tools": TOOLS, "tool_choice": {"mode": "required"}}
ANSWER = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
STRUCTURED = {"structured_outputs": {"json_schema": ANSWER | {"additionalProperties": False}}}

MARKERS = [
    "<tool_call>", "</tool_call>", "<think>", "</think>", "[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]",
    "<|python_tag|>", "<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", *DeepSeek.markers,
    "<function=", "</function>", "<parameter=", "```",
]  # fmt: skip
SOUP = [
    *MARKERS, "</parameter>", "```json", "assistant", "analysis", "final", " to=functions.", "function", "note",
    '{"name": "note", "arguments": ', '{"name": "note", "parameters": ', '"name"', '"arguments"', '"id"',
    "<function=note>", "text>", "count>", "null", *'{}[]<>",:;\\ \n1é',
]  # fmt: skip
WORDS = st.text("ab é\n", min_size=1).map(str.strip).filter(bool)
STRINGS = st.lists(st.sampled_from([*'{}"\\\n é1', "True", "</parameter", "<b>", "```"]), max_size=6).map("".join)
NOTES = st.fixed_dictionaries(
    {"text": STRINGS},
    optional={
        "count": st.integers(0, 99),
        "urgent": st.booleans(),
        "tags": st.lists(st.fixed_dictionaries({"name": STRINGS}), max_size=2),
        "colour": st.sampled_from(["red", "1", "dark red", None]),
    },
).map(lambda note: {key: note[key] for key in NOTE["properties"] if key in note})
CALLS = st.lists(st.tuples(st.just("note"), NOTES) | st.just(("note.clear", {})), max_size=3)


def rendered(models, family, calls=(), text="", reasoning=""):
    """Return what the family's template writes for this answer, after its generation prompt and before its end."""
    model = models[family]
    past = [{"id": f"abcdefgh{at}", "name": name, "arguments": dumps(given)} for at, (name, given) in enumerate(calls)]
    message = {"role": "assistant", "content": text, "reasoning": reasoning or None, "tool_calls": past or None}
    asked = model.ask(tools=TOOLS)
    prompt = model.tokenizer.decode(asked.prompt)
    whole = model.tokenizer.decode(model.encode([QUESTION, message], tools=TOOLS, add_generation_prompt=False))
    if whole.startswith(prompt):
        answer = whole.removeprefix(prompt)
    else:  # DeepSeek-R1's generation prompt opens reasoning, which its history leaves out.
        answer = "</think>\n\n" + whole.removeprefix(prompt.removesuffix("<think>\n"))
    ends = "|".join(re.escape(model.tokenizer.decode([token])) for token in asked.ends)
    return re.sub(rf"({ends})\n?\Z", "", answer)


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def assert_valid(calls):
    for name, arguments in calls:
        jsonschema.validate(arguments, SCHEMAS[name])


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=10, deadline=None)
@given(calls=CALLS, text=WORDS, reasoning=WORDS | st.just(""), with_text=st.booleans(), data=st.data())
def test_what_a_template_renders_is_accepted_and_parsed_back_wherever_it_is_cut(
    models, family, calls, text, reasoning, with_text, data
):
    calls = calls[:1] if family in ONE_CALL_A_TURN else calls
    text = "" if calls and (family in NO_TEXT_WITH_CALLS or not with_text) else text
    reasoning = reasoning if family in SHOW_REASONING else ""
    answer = rendered(models, family, calls, text, reasoning)
    cuts = data.draw(st.lists(st.integers(0, len(answer)), max_size=8))

    for options in [{"tools": TOOLS}, {"tools": STRICT_TOOLS}, *([] if text else [REQUIRED])]:
        asked = models[family].ask(**options)
        parsed = asked.parse_any_cut(answer)
        assert asked.parse(answer, cuts) == parsed
        assert (parsed.text.removeprefix(" "), parsed.reasoning, parsed.decoded_calls) == (text, reasoning, calls)
        assert parsed.finish_reason == ("tool_calls" if calls else "stop")
        assert asked.plan.grammar is None if options == {"tools": TOOLS} else asked.accepts(answer)


@pytest.mark.parametrize("family", ONE_OF_EACH_FORMAT)
@settings(max_examples=40, deadline=None)
@given(soup=st.lists(st.sampled_from(SOUP), max_size=14).map("".join), data=st.data())
def test_any_text_is_parsed_alike_wherever_it_is_cut_and_leaks_no_special_token(models, family, soup, data):
    # Soup alone seldom gets far into a call, so it replaces a part of a real answer.
    answer = rendered(models, family, [("note", {"text": "a", "count": 1})], reasoning="Hm." * (family == "gpt-oss"))
    start = data.draw(st.integers(0, len(answer)))
    text = answer[:start] + soup + answer[data.draw(st.integers(start, len(answer))) :]
    cuts = data.draw(st.lists(st.integers(0, len(text)), max_size=8))
    asked = models[family].ask(tools=TOOLS)

    assert asked.parse(text, cuts) == asked.parse_any_cut(text)
    parsed = asked.parse_any_cut(soup)
    for token in asked.plan.shown_tokens:
        assert models[family].tokenizer.special_tokens[token] not in f"{parsed.text} {parsed.reasoning}"


@pytest.mark.slow_after(len(ONE_OF_EACH_FORMAT))
@pytest.mark.parametrize("family", ONE_OF_EACH_FORMAT)
@pytest.mark.parametrize(
    "options",
    [
        REQUIRED,
        REQUIRED | {"tool_choice": {"mode": "required", "names": ["note"]}, "parallel_tool_calls": False},
        {"tools": STRICT_TOOLS},
        {"tools": STRICT_TOOLS} | STRUCTURED,
        {"tools": TOOLS, "tool_choice": {"mode": "none"}},
        STRUCTURED,
    ],
    ids=["required", "named", "strict", "structured-or-strict", "none", "structured"],
)
def test_every_answer_that_the_grammar_allows_is_valid(models, family, options):
    asked = models[family].ask(**options)
    choice = check_options(options).tool_choice
    answers = [answer for seed in range(WALKS) if (answer := asked.random_answer(seed)) is not None]

    assert len(answers) >= WALKS // 2
    for answer in answers:
        parsed = asked.parse(answer)
        assert_valid(parsed.decoded_calls)
        if choice.mode == "required":
            assert parsed.calls and not parsed.text and parsed.finish_reason == "tool_calls"
        if choice.names:
            assert [name for name, _ in parsed.calls] == choice.names
        if choice.mode == "none":
            assert not parsed.calls
        if "structured_outputs" in options and parsed.calls:
            assert not parsed.text
        elif "structured_outputs" in options:
            jsonschema.validate(json.loads(parsed.text), ANSWER)
