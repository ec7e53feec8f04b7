"""Tool calls and typed output through unmodified clients. The model is random, so grammars make its calls valid."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pydantic_ai
import pytest
from pydantic_ai.capabilities import PrepareOutputTools, PrepareTools
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from kvrelay.api.output_buffer import join_chunks
from tests.support import real_templates, tiny
from tests.support.clusters import Brake, assert_clean, eventually, local_cluster


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "São Paulo"]
    days: int = pydantic.Field(ge=1, le=7)
    note: str = pydantic.Field(min_length=30, max_length=30)


WEATHER = openai.pydantic_function_tool(Weather, name="weather")
FORCED = {"type": "function", "function": {"name": "weather"}}
QUESTION = {"role": "user", "content": "Will it rain?"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny.random_model(max_position_embeddings=real_templates.CONTEXT)
    return real_templates.save("qwen2.5", tmp_path_factory.mktemp("qwen"), model)


@pytest.fixture
async def cluster(folder):
    async with local_cluster(folder, pool_tokens=real_templates.CONTEXT) as cluster:
        yield cluster


@pytest.fixture
async def api(cluster):
    async with openai.AsyncOpenAI(base_url=f"{cluster.url}/v1", api_key="unused", max_retries=0) as api:
        yield api


async def test_the_openai_sdk_parses_typed_output(api):
    answer = await api.chat.completions.parse(model="tiny", messages=[QUESTION], response_format=Weather, seed=1)
    assert isinstance(answer.choices[0].message.parsed, Weather)


async def test_the_openai_sdk_streams_a_call_and_sends_back_its_result(api):
    request = {"model": "tiny", "tools": [WEATHER], "seed": 1}
    forced = request | {"messages": [QUESTION], "tool_choice": FORCED}
    async with api.chat.completions.stream(**forced) as stream:
        parts = [e.arguments_delta async for e in stream if e.type == "tool_calls.function.arguments.delta"]
        [choice] = (await stream.get_final_completion()).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert isinstance(call.function.parsed_arguments, Weather) and "".join(parts) == call.function.arguments

    whole = await api.chat.completions.create(**forced)
    assert whole.choices[0].message.content is None
    assert whole.choices[0].message.tool_calls[0].function.arguments == call.function.arguments

    messages = [QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain all week."}]
    answer = await api.chat.completions.create(
        **request, messages=messages, max_tokens=4, extra_body={"return_token_ids": True}
    )
    shown = real_templates.tokenizer("qwen2.5").decode(answer.prompt_token_ids)
    assert "<tool_response>\nRain all week.\n</tool_response>" in shown and '<tool_call>\n{"name": "weather"' in shown
    assert answer.usage.prompt_tokens_details.cached_tokens >= whole.usage.prompt_tokens // 16 * 16


async def test_a_pydantic_ai_agent_calls_a_tool_and_returns_typed_output(api):
    class Verdict(pydantic.BaseModel):
        umbrella: bool

    looked_up = []

    async def until_looked_up(context, tools):
        return [] if looked_up else tools

    async def once_looked_up(context, tools):
        return tools if looked_up else []

    def forecast(city: Literal["Oslo", "Lima"]) -> str:
        """Return a city's forecast."""
        looked_up.append(city)
        return "rain"

    agent = pydantic_ai.Agent(
        OpenAIChatModel("tiny", provider=OpenAIProvider(openai_client=api)),
        output_type=Verdict,
        tools=[forecast],
        # A random model picks any tool, so the agent offers the forecast first, and its output tool afterwards.
        capabilities=[PrepareTools(until_looked_up), PrepareOutputTools(once_looked_up)],
        model_settings={"seed": 1, "parallel_tool_calls": False},
    )
    result = await agent.run("Do I need an umbrella?")
    assert isinstance(result.output, Verdict) and len(looked_up) == 1 and result.usage.requests == 2


async def test_the_python_client_sends_back_the_calls_that_it_was_given(cluster):
    options = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False, "seed": 1}
    [choice] = (await cluster.client.generate([QUESTION], **options)).choices
    [call] = choice.tool_calls
    Weather.model_validate_json(call.arguments)
    function = {"name": call.name, "arguments": call.arguments}
    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain."}
    own, openais = [
        await cluster.client.tokenize([QUESTION, {"role": "assistant", "tool_calls": [past]}, result], tools=[WEATHER])
        for past in (call, {"id": call.id, "type": "function", "function": function})
    ]
    parts = {"role": "user", "content": [{"type": "text", "text": QUESTION["content"]}], "refusal": None}
    assert await cluster.client.tokenize([parts]) == await cluster.client.tokenize([QUESTION])
    assert own == openais and json.loads(call.arguments)["city"] in await cluster.client.detokenize(own)


async def test_reasoning_comes_apart_and_the_grammar_starts_after_it(tmp_path):
    opening, closing = real_templates.tokenizer("qwen3").convert_tokens_to_ids(["<think>", "</think>"])
    model = tiny.scripted_model([*b"\n", opening, *b"Hm.", closing, *b"no", tiny.EOS])
    async with (
        local_cluster(real_templates.save("qwen3", tmp_path, model), prefill=0) as cluster,
        openai.AsyncOpenAI(base_url=f"{cluster.url}/v1", api_key="unused", max_retries=0) as api,
    ):
        request = {"model": "tiny", "messages": [QUESTION], "temperature": 0}
        whole = await api.chat.completions.create(**request, extra_body={"structured_outputs": {"choice": ["yes"]}})
        deltas = [chunk.choices[0].delta async for chunk in await api.chat.completions.create(**request, stream=True)]
        hidden = await api.chat.completions.create(**request, extra_body={"include_reasoning": False})
        over_grpc = join_chunks([chunk async for chunk in cluster.client.stream([QUESTION], temperature=0)])
    message = whole.choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content) == ("Hm.", "Hm.", "yes")
    assert whole.usage.completion_tokens_details.reasoning_tokens == 4
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == over_grpc.reasoning == "Hm."
    assert "".join(delta.content for delta in deltas) == over_grpc.text == hidden.choices[0].message.content == "no"
    assert not hasattr(hidden.choices[0].message, "reasoning")


async def test_killing_the_decode_worker_in_the_middle_of_a_call_changes_no_byte_of_it(cluster):
    options = {"tools": [WEATHER], "tool_choice": FORCED, "parallel_tool_calls": False, "seed": 5, "route": "remote"}
    [expected] = (await cluster.client.generate([QUESTION], **options)).choices

    brake = Brake(cluster.workers["decode-0"], steps=len(expected.token_ids) - 25)
    chunks = []

    async def read():
        async for chunk in cluster.client.stream([QUESTION], **options):
            chunks.append(chunk)

    reading = asyncio.create_task(read())
    await brake.held()
    await eventually(lambda: any(call.arguments for chunk in chunks for call in chunk.tool_calls), "arguments came")
    assert not chunks[-1].finish_reason
    cluster.workers["decode-0"].close()
    brake.release()
    await reading

    whole = join_chunks(chunks)
    assert (chunks[-1].report.recoveries, whole.token_ids, whole.text) == (1, expected.token_ids, "")
    assert [(call.name, call.arguments) for call in whole.tool_calls] == [("weather", expected.tool_calls[0].arguments)]
    await assert_clean(cluster.client)
