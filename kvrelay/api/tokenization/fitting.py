"""Fits a conversation to one chat template, given what that template can and cannot show."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import count, groupby
from typing import Any

from pydantic import TypeAdapter, ValidationError

from kvrelay.api.request import JsonObject
from kvrelay.api.tokenization import general_form
from kvrelay.api.tokenization.chat import Chat, Conversation, count_leading_system, is_tool_message
from kvrelay.api.tokenization.escaping import Escaper
from kvrelay.api.tokenization.tool_schemas import ReferenceInliner, with_text_defaults

ARGUMENTS = TypeAdapter(JsonObject)
SHORT_ID_LENGTH = 9
SHORT_ID = re.compile(f"[A-Za-z0-9]{{{SHORT_ID_LENGTH}}}")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
TOOL_DEFAULTS: JsonObject = {"description": "", "parameters": {"type": "object", "properties": {}}}


@dataclass(frozen=True)
class Traits:
    """What a chat template shows and what it needs."""

    roles_with_parts: frozenset[str] = frozenset()
    """The template shows these roles' content only if it is a list of parts."""
    keeps_system: bool = True
    keeps_two_systems: bool = True
    keeps_later_system: bool = True
    """The template shows system messages after the leading ones. This is probed for each conversation that has any."""
    system_needs_question: bool = False
    """The template shows the system message only if a user's message comes last, as Mistral's does."""
    default_system: str = ""
    """The template shows this when there is no system message."""
    shows_tools: bool = False
    needs_whole_tools: bool = False
    """The template fails on a tool with no description or no parameters."""
    drops_definitions: bool = False
    """The template leaves out a schema's `$defs`, so a `$ref` tells the model nothing."""
    needs_text_defaults: bool = False
    """The template fails on a parameter that has an `enum` and a default that is not a string."""
    shows_calls: bool = False
    arguments_as_text: bool = False
    needs_short_ids: bool = False
    one_call_a_turn: bool = False
    refuses_content_with_reasoning: bool = False
    """A message with calls may have content or reasoning but not both, as in gpt-oss."""
    example_call: str = ""
    """A call in the syntax of a template that shows calls and lists no tools."""
    shows_results: bool = False
    shows_result_ids: bool = False
    """The template says which call a result answers. Otherwise the model can pair them only by their order."""
    refuses_user_after_result: bool = False
    """The template wants an answer between two users' messages, and does not count calls as one."""
    result_tags_are_text: bool = False
    """The template's <tool_response> tags are ordinary text, so a result that spells one could close its own block."""


def fit(chat: Chat, traits: Traits, escaper: Escaper) -> Chat:
    """Return the chat with its messages, tools and variables as the template gets them.

    Every string of the caller's passes through `escaper`. The markup that is added here does not.
    """
    messages = _with_systems_shown(chat.messages, traits)
    if any(map(is_tool_message, messages)):
        messages = _with_ids(messages)
        messages = messages if traits.shows_result_ids else _results_in_call_order(messages)
        messages = _user_text_in_results(messages) if traits.refuses_user_after_result else messages
        messages = list(_one_call_a_turn(messages)) if traits.one_call_a_turn else messages
    messages = [_message(message, traits, escaper) for message in messages]
    if not traits.shows_results:
        messages = _results_in_user_turns(messages)
    inliner = ReferenceInliner()
    tools = [_tool(tool, traits, inliner) for tool in chat.tools]
    if tools and not traits.shows_tools:
        lines = (escaper.text(general_form.as_json(tool["function"])) for tool in tools)
        messages = _with_instruction(messages, general_form.instruction(lines, traits.example_call), traits)
        tools = []
    if traits.system_needs_question and (chat.continues or messages[-1]["role"] == "tool"):
        messages = _system_in_last_question(messages)
    if traits.roles_with_parts:
        messages = [_with_parts(one) if one["role"] in traits.roles_with_parts else one for one in messages]
    variables = {name: escaper.data(value) for name, value in chat.variables.items()}
    return replace(chat, messages=messages, tools=escaper.data(tools), variables=variables)


def with_system_first(messages: Conversation, traits: Traits) -> Conversation:
    """Rearrange leading system messages, where the template would refuse, drop or move them."""
    systems = count_leading_system(messages)
    if systems and not traits.keeps_system and systems < len(messages) and messages[systems]["role"] == "user":
        return [_merged(messages[: systems + 1]), *messages[systems + 1 :]]
    if systems > 1 and not traits.keeps_two_systems:
        return [_merged(messages[:systems]), *messages[systems:]]
    return messages


def _with_systems_shown(messages: Conversation, traits: Traits) -> Conversation:
    """Merge leading system messages, and make later ones the user's text, where the template would not show them."""
    systems = count_leading_system(messages)
    leading, rest = messages[:systems], messages[systems:]
    if systems > 1 and not traits.keeps_two_systems:
        leading = [_merged([one for one in leading if one["content"]] or leading[:1])]
    return [*leading, *(rest if traits.keeps_later_system else _systems_as_user_text(rest))]


def _systems_as_user_text(messages: Conversation) -> Iterator[dict[str, Any]]:
    """Make one user's turn of each system message and the user's messages next to it."""
    kept = (message for message in messages if message["role"] != "system" or message["content"])
    for _, group in groupby(kept, lambda message: message["role"] in ("system", "user")):
        run = list(group)
        if any(message["role"] == "system" for message in run):
            yield _merged(run) | {"role": "user"}
        else:
            yield from run


def _with_ids(messages: Conversation) -> Conversation:
    """Give every call an id, and every result its call's id and name. A result with no id answers the next call.

    Nothing here depends on later messages, so a conversation's prefix stays the same as it grows.
    """
    numbers = count()
    names: dict[str, str] = {}
    unanswered: dict[str, None] = {}
    completed = []
    for message in messages:
        added: dict[str, Any] = {}
        if message.get("tool_calls"):
            calls = [call | {"id": call["id"] or f"call_{next(numbers)}"} for call in message["tool_calls"]]
            names |= {call["id"]: call["name"] for call in calls}
            unanswered = dict.fromkeys(call["id"] for call in calls)
            added["tool_calls"] = calls
        elif message["role"] == "tool":
            added["tool_call_id"] = identifier = message.get("tool_call_id") or next(iter(unanswered), "")
            unanswered.pop(identifier, None)
            if name := message.get("name") or names.get(identifier):
                added["name"] = name
        completed.append(message | added)
    return completed


def _results_in_call_order(messages: Conversation) -> Conversation:
    """Sort each run of results by the calls before it. A run keeps its order if one of them answers no such call."""
    ordered: list[dict[str, Any]] = []
    places: dict[str, list[int]] = {}
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if is_result:
            # Calls may share an id. Their results then answer them in order.
            by_place = {own.pop(0): result for result in run if (own := places.get(result["tool_call_id"]))}
            run = [by_place[place] for place in sorted(by_place)] if len(by_place) == len(run) else run
            places = {}
        else:
            for place, call in enumerate(call for message in run for call in message.get("tool_calls", ())):
                places.setdefault(call["id"], []).append(place)
        ordered += run
    return ordered


def _user_text_in_results(messages: Conversation) -> Conversation:
    """Append a user's message to the result before it, if the previous question has had no answer but calls."""
    turns: list[list[dict[str, Any]]] = []
    awaits_answer = False
    for message in messages:
        if message["role"] == "user" and awaits_answer and turns[-1][0]["role"] == "tool":
            turns[-1].append(message)
        else:
            turns.append([message])
        if not is_tool_message(message):
            awaits_answer = message["role"] == "user"
    return [turn[0] | {"content": _merged(turn)["content"]} for turn in turns]


def _one_call_a_turn(messages: Conversation) -> Iterator[dict[str, Any]]:
    """Turn parallel calls into a sequence of turns, each followed by its own result."""
    at = 0
    while at < len(messages):
        message = messages[at]
        at += 1
        if len(message.get("tool_calls", ())) < 2:
            yield message
            continue
        results: dict[str, list[dict[str, Any]]] = {}
        while at < len(messages) and messages[at]["role"] == "tool":
            results.setdefault(messages[at]["tool_call_id"], []).append(messages[at])
            at += 1
        for call in message["tool_calls"]:
            yield message | {"tool_calls": [call]}
            message = {"role": "assistant", "content": ""}
            if own := results.get(call["id"]):
                yield own.pop(0)
        for unmatched in results.values():
            yield from unmatched


def _message(message: dict[str, Any], traits: Traits, escaper: Escaper) -> dict[str, Any]:
    role, content = message["role"], message["content"]
    calls, reasoning = message.get("tool_calls"), message.get("reasoning")
    if role == "tool" and (traits.result_tags_are_text or not traits.shows_results):
        content = general_form.defused(content)
    if calls and reasoning and content and traits.refuses_content_with_reasoning:
        content, reasoning = "", f"{reasoning}\n\n{content}"
    shown = {"role": role, "content": escaper.answer(content) if role == "assistant" else escaper.text(content)}
    if "name" in message:
        shown["name"] = escaper.text(message["name"])
    if reasoning:
        shown |= dict.fromkeys(REASONING_FIELDS, escaper.text(reasoning))
    if role == "tool":
        shown["tool_call_id"] = escaper.text(_id(message["tool_call_id"], traits))
    if calls and traits.shows_calls:
        shown["tool_calls"] = [escaper.data(_call(call, traits)) for call in calls]
    elif calls:
        described = ({"name": call["name"], "arguments": _parsed(call["arguments"])} for call in calls)
        blocks = [general_form.call_block(escaper.text(general_form.as_json(call))) for call in described]
        # The content is not stripped, since the model wrote it and its KV cache may still be there.
        separator = "\n" if content and not content.endswith("\n") else ""
        shown["content"] += separator + "\n".join(blocks)
    return shown


def _call(call: dict[str, str], traits: Traits) -> dict[str, Any]:
    arguments = (call["arguments"] or "{}") if traits.arguments_as_text else _parsed(call["arguments"])
    function = {"name": call["name"], "arguments": arguments}
    return {"id": _id(call["id"], traits), "type": "function", "function": function}


def _parsed(arguments: str) -> JsonObject:
    """Return the arguments as an object. Those of a call that was cut off are kept as the text of one field."""
    try:
        return ARGUMENTS.validate_json(arguments.strip() or "{}")
    except ValidationError:
        return {"invalid_json": arguments}


def _id(identifier: str, traits: Traits) -> str:
    if traits.needs_short_ids and not SHORT_ID.fullmatch(identifier):
        return sha256(identifier.encode()).hexdigest()[:SHORT_ID_LENGTH]
    return identifier


def _tool(tool: dict[str, Any], traits: Traits, inliner: ReferenceInliner) -> dict[str, Any]:
    function = {"name": tool["name"]} | TOOL_DEFAULTS | tool if traits.needs_whole_tools else tool
    if schema := function.get("parameters"):
        schema = inliner.inline(schema, root=schema) if traits.drops_definitions else schema
        function = function | {"parameters": with_text_defaults(schema) if traits.needs_text_defaults else schema}
    return {"type": "function", "function": function}


def _results_in_user_turns(messages: Conversation) -> Conversation:
    """Make one user's turn of a run of results and the question after it. Many templates need roles to alternate."""
    turns: list[list[dict[str, Any]]] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        shown = {"role": "user", "content": general_form.result_block(message["content"])} if is_result else message
        if follows_result and shown["role"] == "user":
            turns[-1].append(shown)
        else:
            turns.append([shown])
        follows_result = is_result
    return [turn[0] if len(turn) == 1 else _merged(turn, "\n") for turn in turns]


def _with_instruction(messages: Conversation, instruction: str, traits: Traits) -> Conversation:
    systems = count_leading_system(messages)
    last = messages[systems - 1] if systems else {"role": "system", "content": traits.default_system}
    system = last | {"content": f"{last['content']}\n\n{instruction}" if last["content"] else instruction}
    return with_system_first([*messages[: max(systems - 1, 0)], system, *messages[systems:]], traits)


def _system_in_last_question(messages: Conversation) -> Conversation:
    """Put the system message where the template showed it while that question was the last message."""
    systems = count_leading_system(messages)
    questions = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if not systems or not questions:
        return messages
    at = questions[-1]
    return [*messages[systems:at], _merged([*messages[:systems], messages[at]]), *messages[at + 1 :]]


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _merged(messages: Conversation, separator: str = "\n\n") -> dict[str, Any]:
    return messages[-1] | {"content": separator.join(message["content"] for message in messages)}
