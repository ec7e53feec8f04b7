"""OpenAI's Responses API, through OpenAI's own client."""

import json
from typing import Literal

import openai
import pydantic
import pytest
import pytest_asyncio
from openai.types.responses import Response as SdkResponse
from openai.types.responses import ResponseStreamEvent

from kvrelay.api.request import Message, PastToolCall
from kvrelay.api.responses import routes, store
from kvrelay.api.responses.requests import parse_response_request
from kvrelay.api.translation.blocks import BlockSplitter
from kvrelay.errors import InvalidRequestError
from kvrelay.results import Chunk, ToolCall
from tests.support import agents
from tests.support.clusters import Brake, eventually, fail_steps, local_cluster
from tests.support.http import exchange

shared_loop = pytest.mark.asyncio(loop_scope="module")

HELLO = {"model": "tiny", "input": "hello"}
SHORT = {"max_output_tokens": 4, "temperature": 0, "extra_body": {"ignore_eos": True}}
WEATHER = {"type": "function", "name": "weather", "parameters": agents.WEATHER_SCHEMA}
UNENFORCEABLE = {"type": "object", "properties": {"a": {"not": {"type": "null"}}}}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def client_for(cluster, key="red-key"):
    return openai.AsyncOpenAI(base_url=f"{cluster.url}/v1", api_key=key, max_retries=0)


async def checked_events(stream):
    """Return a stream's events, each of which must be numbered in order and be valid by the SDK's own types."""
    events = [EVENT.validate_python(event.to_dict()) async for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def steps(events):
    """Return the events' types, without repeats."""
    kinds = [event.type.removeprefix("response.") for event in events]
    return [kind for kind, before in zip(kinds, [None, *kinds], strict=False) if kind != before]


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
async def test_a_response_is_the_chat_completion_of_the_same_conversation(api):
    extra = {"extra_body": {"ignore_eos": True, "kvrelay": {"route": "remote"}}}
    response = await api.responses.create(**HELLO | SHORT | extra, instructions="Be brief.", metadata={"a": "b"})
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hello"}]
    chat = await api.chat.completions.create(model="tiny", messages=messages, max_tokens=4, temperature=0, **extra)
    SdkResponse.model_validate(response.to_dict())
    assert response.output_text == chat.choices[0].message.content
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 4)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.metadata, response.kvrelay["route"]) == ({"a": "b"}, "remote")
    assert steps(await checked_events(await api.responses.create(**HELLO | SHORT, stream=True)))[-1] == "incomplete"


@shared_loop
async def test_reasoning_and_text_stream_as_items_with_every_event(reasoner):
    events = await checked_events(await reasoner.responses.create(**HELLO, stream=True))
    assert steps(events) == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done", "completed"),
    ]
    for response in (events[-1].response, await reasoner.responses.create(**HELLO)):
        assert [item.content[0].text for item in response.output] == ["hm", "OK!"]
    async with reasoner.responses.stream(**HELLO, reasoning={"effort": "none"}) as stream:
        assert [item.type for item in (await stream.get_final_response()).output] == ["message"]


@shared_loop
async def test_logprobs_come_with_the_text(reasoner):
    asked = HELLO | {"reasoning": {"effort": "none"}, "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    whole = (await reasoner.responses.create(**asked)).output[0].content[0].logprobs
    events = await checked_events(await reasoner.responses.create(**asked, stream=True))
    streamed = [one for event in events if event.type == "response.output_text.delta" for one in event.logprobs]
    for logprobs in (whole, streamed):
        assert [(one.token, len(one.top_logprobs)) for one in logprobs[:3]] == [("O", 2), ("K", 2), ("!", 2)]
    assert len(whole) == len(streamed) == events[-1].response.usage.output_tokens


@shared_loop
async def test_parse_gets_an_answer_that_fits_its_type_and_can_be_sent_back(api):
    class Verdict(pydantic.BaseModel):
        guilty: bool
        of: Literal["this", "that"]

    parsed = await api.responses.parse(**HELLO, text_format=Verdict)
    assert isinstance(parsed.output_parsed, Verdict) and parsed.status == "completed"
    history = [{"role": "user", "content": "hello"}, *parsed.output, {"role": "user", "content": "sure?"}]
    assert (await api.responses.create(model="tiny", input=history, **SHORT)).usage.output_tokens == 4


@shared_loop
async def test_a_function_round_trip_is_the_same_by_id_as_by_sending_the_output_back(api):
    tools = {"model": "tiny", "tools": [WEATHER], "parallel_tool_calls": False}
    forced = {"input": "hello", "tool_choice": {"type": "function", "name": "weather"}}
    events = await checked_events(await api.responses.create(**tools, **forced, stream=True))
    assert steps(events)[2:] == [
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]
    first = events[-1].response
    [call] = first.output
    assert call.arguments == "".join(event.delta for event in events if event.type.endswith(".delta"))
    assert call.name == "weather" and agents.is_weather_call(json.loads(call.arguments))

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    tools |= SHORT | {"tool_choice": "none"}
    by_id = await api.responses.create(**tools, previous_response_id=first.id, input=[result])
    sent_back = await api.responses.create(**tools, input=[{"role": "user", "content": "hello"}, call, result])
    assert (by_id.output_text, by_id.usage.input_tokens) == (sent_back.output_text, sent_back.usage.input_tokens)
    assert by_id.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 16


@shared_loop
async def test_only_a_tool_that_asks_to_be_strict_is_refused_for_its_schema(api):
    loose = [{"type": "function", "name": f"loose{index}", "parameters": UNENFORCEABLE} for index in range(5)]
    assert (await api.responses.create(**HELLO | SHORT, tools=[WEATHER, *loose])).usage.output_tokens == 4
    with pytest.raises(openai.BadRequestError, match="not") as caught:
        await api.responses.create(**HELLO | SHORT, tools=[loose[0], loose[1] | {"strict": True}])
    assert caught.value.param.startswith("tools[1].parameters")
    with pytest.raises(openai.BadRequestError) as caught:
        await api.responses.create(**HELLO, text={"format": {"type": "json_schema", "schema": UNENFORCEABLE}})
    assert caught.value.param.startswith("text.format")


@shared_loop
async def test_a_stored_response_is_its_tenants_own(cluster, api):
    first = await api.responses.create(**HELLO | SHORT, instructions="These are not carried over. " * 9)
    assert (await api.responses.retrieve(first.id)).to_dict() == first.to_dict()
    async with client_for(cluster, "blue-key") as other:
        continued = other.responses.create(**HELLO, previous_response_id=first.id)
        for call in (other.responses.retrieve(first.id), other.responses.delete(first.id), continued):
            with pytest.raises(openai.NotFoundError) as caught:
                await call
            assert caught.value.code == "response_not_found"
    second = await api.responses.create(**HELLO | SHORT, previous_response_id=first.id)
    assert second.usage.input_tokens < first.usage.input_tokens
    await api.responses.delete(first.id)
    third = await api.responses.create(**HELLO | SHORT, previous_response_id=second.id, store=False)
    assert third.usage.input_tokens > second.usage.input_tokens
    for gone in (first, third):
        with pytest.raises(openai.NotFoundError):
            await api.responses.retrieve(gone.id)


@shared_loop
async def test_a_stored_response_expires_and_a_conversation_is_bounded(cluster, api, monkeypatch):
    kept = await api.responses.create(**HELLO | SHORT)
    monkeypatch.setattr(store, "KEPT_S", 0.01)
    brief = await api.responses.create(**HELLO | SHORT)

    async def is_gone():
        return (await exchange(f"{cluster.url}/v1/responses/{brief.id}", key="red-key"))[0] == 404

    await eventually(is_gone, "the response expired")
    monkeypatch.setattr(routes, "MAX_REQUEST_BYTES", 100)
    with pytest.raises(openai.BadRequestError, match="previous_response_id: its conversation is over the limit"):
        await api.responses.create(**HELLO, previous_response_id=kept.id)


@shared_loop
@pytest.mark.parametrize(
    ("changes", "param"),
    [({"input": "x" * 3000}, "input"), ({"input": []}, "input"), ({"max_output_tokens": 3000}, "max_output_tokens")],
)
async def test_the_services_refusals_name_this_apis_fields(api, changes, param):
    with pytest.raises(openai.BadRequestError) as caught:
        await api.responses.create(**HELLO | changes)
    assert caught.value.param == param


async def test_a_hang_up_cancels_and_a_failure_in_mid_stream_ends_with_its_events(tiny_folder):
    async with local_cluster(tiny_folder, prefill=0) as cluster, client_for(cluster) as api:
        brake = Brake(cluster.workers["decode-0"])
        stream = await api.responses.create(**HELLO, stream=True)
        await brake.held()
        await stream.close()
        await eventually(lambda: not cluster.service.choice_limit.total, "the answer was cancelled")
        brake.release()

        fail_steps(cluster.workers["decode-0"], "out of luck")
        with pytest.raises(openai.APIError, match="out of luck"):
            await checked_events(await api.responses.create(**HELLO, stream=True))
        _, _, text = await exchange(f"{cluster.url}/v1/responses", json.dumps(HELLO | {"stream": True}).encode())
        events = [EVENT.validate_json(line[6:]) for line in text.splitlines() if line.startswith("data: ")]
        assert steps(events)[-2:] == ["error", "failed"] and events[-1].response.error.code == "server_error"


def test_items_become_chat_messages():
    items = [
        {"role": "developer", "content": "rules"},
        {"role": "system", "content": "more"},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": word} for word in "ab"]},
        {"type": "reasoning", "id": "rs", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "so", "annotations": []}]},
        *({"type": "function_call", "call_id": name, "name": "f", "arguments": "{}"} for name in "ab"),
        {"type": "function_call_output", "call_id": "a", "output": "1"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "2"}]},
    ]
    [prompt] = parse_response_request({"input": items, "instructions": "first"}).after([]).prompts
    past = [PastToolCall(id=name, name="f") for name in "ab"]
    assert prompt.content == [
        Message(role="system", content="first\n\nrules\nmore"),
        Message(role="user", content="a\nb"),
        Message(role="assistant", content="so", reasoning="hm", tool_calls=past),
        Message(role="tool", content="1", tool_call_id="a"),
        Message(role="tool", content="2", tool_call_id="b"),
    ]


def test_a_joined_chunk_finishes_the_open_call_before_its_text():
    splitter = BlockSplitter()
    list(splitter.deltas(Chunk(tool_calls=(ToolCall(id="a", name="f", arguments="{"),))))
    joined = Chunk(text="and", tool_calls=(ToolCall(arguments="}"), ToolCall(index=1, id="b", name="f")))
    assert [delta[:3] for delta in splitter.deltas(joined)] == [
        ("call", "}", False),
        ("text", "and", True),
        ("call", "", True),
    ]


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"input": 3}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type"),
        ({"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "input[0].encrypted_content"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": ""}]}, "input[0].call_id"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [WEATHER, WEATHER]}, "tools[1].name"),
        ({"tool_choice": "always"}, "tool_choice"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type"),
        ({"tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "f"}]}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"truncation": "auto"}, "truncation"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"kvrelay": {"n": 2}}, "kvrelay.n"),
    ],
)
def test_what_cannot_be_served_is_refused_by_its_own_name(changes, field):
    with pytest.raises(InvalidRequestError) as caught:
        parse_response_request(HELLO | changes)
    assert caught.value.field == field and str(caught.value).startswith(f"{field}: ")


def test_a_later_developer_message_stays_in_place_as_the_users_text():
    history = [
        Message(role="system", content="S"),
        Message(role="user", content="U"),
        Message(role="assistant", content="A"),
    ]
    parsed = parse_response_request(
        {"input": [{"role": "developer", "content": "D"}, {"role": "user", "content": "V"}]}
    )
    assert parsed.after(history).prompts[0].content == [*history, Message(role="user", content="D\nV")]
