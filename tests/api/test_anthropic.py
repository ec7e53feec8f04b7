"""Anthropic's Messages API, through Anthropic's own client."""

from typing import Literal

import aiohttp
import anthropic
import pydantic
import pytest
import pytest_asyncio
from anthropic.types import Message as SdkMessage

from kvrelay.api.anthropic.requests import parse_messages
from kvrelay.api.request import MAX_REQUEST_BYTES, Message, PastToolCall, WarmPrefix
from kvrelay.errors import InvalidRequestError
from tests.support import agents
from tests.support.clusters import Brake, eventually, fail_steps, local_cluster

shared_loop = pytest.mark.asyncio(loop_scope="module")

HELLO = {"model": "tiny", "max_tokens": 8, "messages": [{"role": "user", "content": "hello"}]}
WEATHER = {"name": "weather", "description": "Look it up.", "input_schema": agents.WEATHER_SCHEMA, "strict": True}
GREEDY = {"extra_body": {"temperature": 0, "ignore_eos": True}}
MARK = {"cache_control": {"type": "ephemeral"}}


def client_for(cluster, key="red-key"):
    return anthropic.AsyncAnthropic(base_url=cluster.url, api_key=key, max_retries=0)


def text(words, **more):
    return {"type": "text", "text": words, **more}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(tmp_path_factory):
    folder = agents.random_caller(tmp_path_factory.mktemp("caller"))
    async with local_cluster(folder, **agents.KEYS) as cluster:
        yield cluster


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def api(cluster):
    async with client_for(cluster) as client:
        yield client


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def reasoner(tmp_path_factory):
    folder = agents.scripted_reasoner(tmp_path_factory.mktemp("reasoner"))
    async with local_cluster(folder, prefill=0) as cluster, client_for(cluster) as client:
        yield client


@shared_loop
async def test_a_streamed_tool_round_trip_reads_the_first_turn_from_the_cache(api):
    asked = HELLO | {"max_tokens": 200, "tools": [WEATHER], "system": [text("Be brief.", **MARK)]}
    forced = {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}, "extra_body": {"seed": 1}}
    async with api.messages.stream(**asked, **forced) as stream:
        kinds = [event.type async for event in stream]
        first = await stream.get_final_message()
    assert kinds[:2] == ["message_start", "content_block_start"] and "input_json" in kinds
    assert kinds[-3:] == ["content_block_stop", "message_delta", "message_stop"]
    [call] = first.content
    assert (first.stop_reason, call.name) == ("tool_use", "weather") and agents.is_weather_call(call.input)
    whole = await api.messages.create(**asked, **forced)
    assert SdkMessage.model_validate(whole.to_dict()).content[0].input == call.input

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "rain"}
    asked["messages"] = [*HELLO["messages"], {"role": "assistant", "content": first.content}, user(result)]
    async with api.messages.stream(**asked | {"max_tokens": 4}, tool_choice={"type": "none"}, **GREEDY) as stream:
        second = await stream.get_final_message()
    del asked["max_tokens"]
    counted = await api.messages.count_tokens(**asked)
    assert (second.stop_reason, second.usage.output_tokens) == ("max_tokens", 4)
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == counted.input_tokens
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens + first.usage.cache_read_input_tokens - 16


@shared_loop
async def test_a_call_that_is_cut_short_still_has_an_object_as_its_input(api):
    forced = {"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "weather"}}
    [call] = (await api.messages.create(**HELLO | {"max_tokens": 200}, **forced, stop_sequences=["metric"])).content
    assert call.input in ({"city": "Oslo"}, {"city": "Lima"})


@shared_loop
async def test_parse_gets_an_answer_that_fits_its_type(api):
    class Verdict(pydantic.BaseModel):
        guilty: bool
        of: Literal["this", "that"]

    parsed = await api.messages.parse(**HELLO | {"max_tokens": 200}, output_format=Verdict)
    assert isinstance(parsed.parsed_output, Verdict) and parsed.stop_reason == "end_turn"


@shared_loop
async def test_thinking_is_a_block_of_its_own_and_is_off_unless_asked_for(reasoner):
    asked = HELLO | {"max_tokens": 30, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    async with reasoner.messages.stream(**asked) as stream:
        streamed = await stream.get_final_message()
    for message in (streamed, await reasoner.messages.create(**asked)):
        thought, answer = message.content
        assert (thought.thinking, answer.text, message.stop_reason) == ("hm", "OK!", "end_turn") and thought.signature
    history = [*HELLO["messages"], {"role": "assistant", "content": streamed.content}, user(text("again"))]
    plain = await reasoner.messages.create(**HELLO | {"messages": history})
    assert [block.text for block in plain.content] == ["OK!"]


@shared_loop
async def test_a_prefill_is_continued_and_a_stop_sequence_is_named(reasoner):
    prefilled = [*HELLO["messages"], {"role": "assistant", "content": "O"}]
    assert (await reasoner.messages.create(**HELLO | {"messages": prefilled})).content[0].text == "K!"
    async with reasoner.messages.stream(**HELLO, stop_sequences=["?", "O"]) as stream:
        stopped = await stream.get_final_message()
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("", "stop_sequence", "O")


@shared_loop
async def test_what_claude_code_sends_is_served_and_its_billing_line_does_not_defeat_the_cache(api):
    for billed in ("cch=1a", "cch=2b"):
        system = [text(f"x-anthropic-billing-header: {billed};"), text("You are an agent. " * 110, **MARK)]
        message = await api.beta.messages.create(
            **HELLO | {"max_tokens": 32_000},
            system=system,
            betas=["context-management-2025-06-27"],
            metadata={"user_id": "someone"},
            thinking={"type": "adaptive"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            timeout=60,
            **GREEDY,
        )
    usage = message.usage
    assert message.stop_reason == "model_context_window_exceeded" and usage.input_tokens <= 16
    assert usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens == 2048


@shared_loop
async def test_refusals_have_anthropics_types_and_are_counted(cluster, api):
    unenforceable = WEATHER | {"input_schema": {"type": "object", "properties": {"a": {"not": {"type": "null"}}}}}
    refused = cluster.service.gateway.metrics.requests.labels("invalid")._value
    before = refused.get()
    cases = [
        ({"model": "claude"}, "not_found_error", "model: "),
        ({"messages": [user(text("x" * 3000))]}, "invalid_request_error", "prompt is too long: messages: "),
        ({"tools": [unenforceable]}, "invalid_request_error", "tools[0].input_schema"),
        ({"extra_body": {"max_tokens": None}}, "invalid_request_error", "max_tokens: is required"),
        ({"system": "x" * MAX_REQUEST_BYTES}, "request_too_large", "the body is larger"),
    ]
    for changes, kind, start in cases:
        with pytest.raises(anthropic.APIStatusError) as caught:
            await api.messages.create(**HELLO | changes)
        body = caught.value.body
        assert (body["type"], body["error"]["type"]) == ("error", kind) and body["error"]["message"].startswith(start)
        assert body["request_id"] == caught.value.request_id is not None
    assert refused.get() == before + len(cases)
    async with client_for(cluster, "wrong") as stranger:
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            await stranger.messages.count_tokens(model="tiny", messages=HELLO["messages"])


@shared_loop
async def test_either_header_may_carry_the_key_and_the_callers_request_id_comes_back(cluster):
    headers = {"authorization": "Bearer blue-key", "x-api-key": "placeholder", "x-request-id": "mine"}
    async with aiohttp.request("POST", f"{cluster.url}/v1/messages", json=HELLO, headers=headers) as response:
        assert (response.status, response.headers["request-id"]) == (200, "mine")
        assert (await response.json())["kvrelay"]["request_id"] == "mine"


async def test_overload_a_hang_up_and_a_failure_in_mid_stream(tiny_folder):
    async with local_cluster(tiny_folder, prefill=0, max_requests=1) as cluster, client_for(cluster) as api:
        brake = Brake(cluster.workers["decode-0"])
        stream = await api.messages.create(**HELLO, stream=True)
        await brake.held()
        with pytest.raises(anthropic.RateLimitError, match="rate_limit_error") as caught:
            await api.messages.create(**HELLO)
        assert "retry-after" in caught.value.response.headers
        await stream.close()
        await eventually(lambda: not cluster.service.choice_limit.total, "the answer was cancelled")
        brake.release()

        fail_steps(cluster.workers["decode-0"], "out of luck")
        with pytest.raises(anthropic.APIStatusError, match="out of luck") as caught:
            async for _ in await api.messages.create(**HELLO, stream=True):
                pass
        assert (caught.value.status_code, caught.value.body["error"]["type"]) == (200, "api_error")


def test_blocks_become_chat_messages():
    calls = [{"type": "tool_use", "id": name, "name": "f", "input": {"é": 1}} for name in "ab"]
    turns = [
        user(text("one"), text("two")),
        {"role": "user", "content": "three"},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "hm", "signature": ""}, text("so"), *calls]},
        user(
            {"type": "tool_result", "tool_use_id": "a", "content": [text("no"), text("file")], "is_error": True},
            {"type": "tool_result", "tool_use_id": "b"},
            text("go on"),
        ),
        {"role": "system", "content": "hurry"},
        {"role": "assistant", "content": ""},
    ]
    request = parse_messages(HELLO | {"system": "rules", "messages": turns}).request
    past = [PastToolCall(id=name, name="f", arguments='{"é": 1}') for name in "ab"]
    assert request.prompts[0].content == [
        Message(role="system", content="rules"),
        Message(role="user", content="one\ntwo\nthree"),
        Message(role="assistant", content="so", reasoning="hm", tool_calls=past),
        Message(role="tool", content="Error: no\nfile", tool_call_id="a"),
        Message(role="tool", content="", tool_call_id="b"),
        Message(role="user", content="go on\nhurry"),
    ]
    assert not request.options.continue_final_message and request.warm_prefix is None


HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
LATER = [{"role": "assistant", "content": "b"}, user(text("c"))]


@pytest.mark.parametrize(
    ("changes", "warm"),
    [
        ({"tools": [WEATHER | MARK], "system": "rules"}, WarmPrefix(0, 300)),
        ({"system": [text("rules", **HOUR)]}, WarmPrefix(1, 3600)),
        ({"system": [text("rules", **HOUR)], "messages": [user(text("a", **MARK)), *LATER]}, WarmPrefix(2, 3600)),
        ({"messages": [user(text("a")), *LATER], **MARK}, WarmPrefix(3, 300)),
    ],
)
def test_cache_control_marks_the_prefix_to_keep_warm(changes, warm):
    assert parse_messages(HELLO | changes).request.warm_prefix == warm


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"messages": []}, "messages"),
        ({"messages": ["hi"]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": 3}]}, "messages[0].content"),
        ({"messages": [user({"type": "image", "source": {}})]}, "messages[0].content[0].type"),
        ({"messages": [user({"type": ["text"]})]}, "messages[0].content[0].type"),
        (
            {"messages": [user({"type": "tool_use", "id": "a", "name": "f", "input": {}})]},
            "messages[0].content[0].type",
        ),
        ({"messages": [user(*[text("")] * 8000)] * 5}, "messages"),
        ({"system": [text("a", cache_control={"type": "ephemeral", "ttl": "2h"})]}, "system[0].cache_control.ttl"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tools": [WEATHER | {"defer_loading": True}]}, "tools[0].defer_loading"),
        ({"tools": [WEATHER | {"name": "a b"}]}, "tools[0].name"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits[0].type"),
        ({"context_management": {"edits": [{"type": "clear_thinking_20251015"}]}}, "context_management.edits[0].keep"),
        ({"container": "c"}, "container"),
        ({"stop_sequences": [""]}, "stop_sequences[0]"),
        ({"temperature": -1}, "temperature"),
        ({"kvrelay": {"route": "far"}}, "kvrelay.route"),
        ({"n": 2}, "n"),
    ],
)
def test_what_cannot_be_served_is_refused_by_its_own_name(changes, field):
    with pytest.raises(InvalidRequestError) as caught:
        parse_messages(HELLO | changes)
    assert caught.value.field == field and str(caught.value).startswith(f"{field}: ")
