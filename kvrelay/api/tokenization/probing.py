"""Learns what a chat template does by rendering conversations of numbered probes."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count, product
from typing import Any

from kvrelay.api.tokenization.chat import Chat, Conversation
from kvrelay.api.tokenization.fitting import Traits
from kvrelay.api.tokenization.general_form import EXAMPLE_ARGUMENTS, EXAMPLE_NAME

Sampler = Callable[[Chat, Traits], str]
"""Renders a chat. The result is empty if the template refuses it."""

PROBE = "7309458{:05}8549037"
"""This stands for a message's content while a template is examined. No filter changes digits."""
PROBES = re.compile(r"7309458(\d{5})8549037")
TOOL, ARGUMENT, CALL, SECOND_CALL, RESULT, OPTIONAL = (PROBE.format(99_999 - at) for at in range(6))
"""No message's number is as high as these."""
BARE_TOOL = {"name": TOOL}
WHOLE_TOOL = BARE_TOOL | {
    "description": "A tool.",
    "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
}


def numbered(roles: Iterable[str]) -> list[dict[str, Any]]:
    return [{"role": role, "content": PROBE.format(at)} for at, role in enumerate(roles)]


def tool_round(calls: Iterable[str] = (CALL,), **fields: str) -> Chat:
    """Return a question, an answer that has these calls and fields, and the calls' results."""
    made = [{"id": f"id_{at}", "name": name, "arguments": _arguments(ARGUMENT)} for at, name in enumerate(calls)]
    answer = {"role": "assistant", "content": "", "tool_calls": made} | fields
    results = ({"role": "tool", "content": RESULT, "tool_call_id": call["id"]} for call in made)
    return Chat([*numbered(["user"]), answer, *results], [WHOLE_TOOL])


def as_probes(messages: Conversation) -> tuple[Conversation, dict[int, str]]:
    """Return messages of the same shape, and a description of what each numbered probe in them stands for.

    Reasoning, and text beside calls, have no number. Many templates leave them out on purpose.
    """
    numbers = count()
    described: dict[int, str] = {}

    def probe(description: str) -> str:
        described[number := next(numbers)] = description
        return PROBE.format(number)

    probes = []
    for message in messages:
        content, changed = message["content"], dict(message)
        if message.get("reasoning"):
            changed["reasoning"] = OPTIONAL
        if calls := message.get("tool_calls"):
            changed["content"] = content and OPTIONAL
            # The number is in the arguments, because a template may show the name with the result instead.
            keys = (probe(f"the call of {call['name'][:40]!r}") for call in calls)
            changed["tool_calls"] = [
                call | {"name": OPTIONAL, "arguments": _arguments(key)} for call, key in zip(calls, keys, strict=True)
            ]
        elif content.strip():
            changed["content"] = probe(f"the {message['role']} message that starts {content[:40]!r}")
        else:
            changed["content"] = OPTIONAL
        probes.append(changed)
    return probes, described


def learn_traits(sample: Sampler) -> Traits:
    traits = _learn_content_forms(sample, Traits())
    traits = _learn_system(sample, traits)
    traits = _learn_tools(sample, traits)
    return _learn_calls(sample, traits)


def _arguments(value: str) -> str:
    return f'{{"key": "{value}"}}'


def _learn_content_forms(sample: Sampler, traits: Traits) -> Traits:
    for role, roles in (
        ("user", ["user"]),
        ("system", ["system", "user"]),
        ("assistant", ["user", "assistant", "user"]),
    ):
        traits = _with_parts_if_needed(sample, traits, Chat(numbered(roles)), role, PROBE.format(roles.index(role)))
    return traits


def _with_parts_if_needed(sample: Sampler, traits: Traits, chat: Chat, role: str, probe: str) -> Traits:
    """Give a role's content as a list of parts if the template shows it only in that form."""
    if probe in sample(chat, traits):
        return traits
    with_parts = replace(traits, roles_with_parts=traits.roles_with_parts | {role})
    rendered = sample(chat, with_parts)
    return with_parts if probe in rendered and repr(probe) not in rendered else traits


def _learn_system(sample: Sampler, traits: Traits) -> Traits:
    def shown(*roles: str) -> list[int]:
        return list(map(int, PROBES.findall(sample(Chat(numbered(roles)), traits))))

    system, question = numbered(["system", "user"])
    before, has_system, after = sample(Chat([system, question]), traits).partition(system["content"])
    alone = sample(Chat([question]), traits)
    has_default = has_system and alone.startswith(before) and alone[len(before) :].endswith(after)
    return replace(
        traits,
        keeps_system=shown("system", "user", "assistant", "user") == [0, 1, 2, 3],
        keeps_two_systems=shown("system", "system", "user") == [0, 1, 2],
        system_needs_question=bool(has_system) and shown("system", "user", "assistant") == [1, 2],
        default_system=alone[len(before) :].removesuffix(after) if has_default else "",
    )


def _learn_tools(sample: Sampler, traits: Traits) -> Traits:
    listing, question = replace(traits, shows_tools=True), numbered(["user"])
    if TOOL not in sample(Chat(question, [WHOLE_TOOL]), listing):
        return traits

    def listed(parameter: dict[str, Any]) -> str:
        schema = {"type": "object", "properties": {"key": parameter}, "$defs": {"Inner": inner}}
        return sample(Chat(question, [WHOLE_TOOL | {"parameters": schema}]), listing)

    inner = {"type": "object", "properties": {ARGUMENT: {"type": "string"}}}
    choice = {"type": "integer", "enum": [1]}
    return replace(
        listing,
        needs_whole_tools=TOOL not in sample(Chat(question, [BARE_TOOL]), listing),
        drops_definitions=ARGUMENT not in listed({"$ref": "#/$defs/Inner"}),
        needs_text_defaults=not listed(choice | {"default": 1}) and bool(listed(choice | {"default": "1"})),
    )


def _learn_calls(sample: Sampler, traits: Traits) -> Traits:
    calling = _find_call_form(sample, traits)
    if calling and not calling.shows_tools:
        example = _example_call(sample, calling)
        calling = replace(calling, example_call=example) if example else None
    if not calling:
        # A template that knows nothing of tools may still print any role's name, which its model has never seen.
        return _learn_results(sample, traits) if traits.shows_tools else traits
    traits = _learn_results(sample, calling)
    parallel = sample(tool_round([CALL, SECOND_CALL]), traits)
    return replace(
        traits,
        one_call_a_turn=parallel.count(ARGUMENT) < 2,
        refuses_content_with_reasoning=not sample(tool_round(content="Text.", reasoning="Reasoning."), traits),
    )


def _find_call_form(sample: Sampler, traits: Traits) -> Traits | None:
    """Return the traits under which the template shows a call's name and arguments, if there are any."""
    for as_text, short_ids, results in product((False, True), (False, True), (True, False)):
        tried = replace(traits, shows_calls=True, arguments_as_text=as_text, needs_short_ids=short_ids)
        rendered = sample(tool_round(), replace(tried, shows_results=results))
        # A template that wants text prints an object as Python does.
        if CALL in rendered and ARGUMENT in rendered and repr({"key": ARGUMENT}) not in rendered:
            return tried
    return None


def _learn_results(sample: Sampler, traits: Traits) -> Traits:
    showing = _with_parts_if_needed(sample, replace(traits, shows_results=True), tool_round(), "tool", RESULT)
    chat = tool_round()
    if RESULT not in sample(chat, showing):
        return traits
    interrupted = replace(chat, messages=[*chat.messages, {"role": "user", "content": OPTIONAL}])
    return replace(
        showing,
        shows_result_ids=_shows_result_ids(sample, showing),
        refuses_user_after_result=not sample(interrupted, showing),
    )


def _shows_result_ids(sample: Sampler, traits: Traits) -> bool:
    """Whether swapping two results that differ only in their ids changes what the template writes."""
    chat, unsorted = tool_round([CALL, CALL]), replace(traits, shows_result_ids=True)
    question, answer, first, second = chat.messages
    return sample(chat, unsorted) != sample(replace(chat, messages=[question, answer, second, first]), unsorted)


def _example_call(sample: Sampler, traits: Traits) -> str:
    """Return what the template writes for a call, in the place of an answer's text."""
    question, answer = numbered(["user", "assistant"])
    call = {"id": "", "name": EXAMPLE_NAME, "arguments": EXAMPLE_ARGUMENTS}
    plain, called = (
        sample(Chat([question, message], generation_prompt=False), traits)
        for message in (answer, answer | {"content": "", "tool_calls": [call]})
    )
    before, shown, after = plain.partition(answer["content"])
    if not shown or not called.startswith(before):
        return ""
    return called.removeprefix(before).removesuffix(after).strip()
