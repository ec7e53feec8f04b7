"""The HTTP routes, through OpenAI's own client."""

import asyncio

import openai
import pytest

from kvrelay.api import service
from kvrelay.api.request import MAX_REQUEST_BYTES
from tests.support import tiny
from tests.support.clusters import Valve, assert_clean, eventually, local_cluster
from tests.support.http import fetch

SCRIPT = [*b"]Hi \xe2\x82\xac!", tiny.EOS]
SPLIT = {"kvrelay": {"route": "remote", "restore": "kv"}}
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "hello"}], "temperature": 0, "extra_body": SPLIT}
TEXT = {"model": "tiny", "prompt": "]", "temperature": 0, "extra_body": SPLIT}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return tiny.save(tiny.scripted_model(SCRIPT), tmp_path_factory.mktemp("scripted"))


@pytest.fixture
def valve():
    return Valve()


@pytest.fixture
async def cluster(scripted, valve):
    async with local_cluster(scripted, valve=valve) as cluster:
        yield cluster


@pytest.fixture
async def api(cluster):
    async with openai.AsyncOpenAI(base_url=f"{cluster.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


async def test_chat_with_logprobs_and_its_answer_sent_back_as_history(api):
    first = await api.chat.completions.create(**CHAT, logprobs=True, top_logprobs=2)
    [choice] = first.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "Hi €!", "stop")
    assert len(choice.logprobs.content) == first.usage.completion_tokens == 8
    assert (choice.logprobs.content[0].bytes, len(choice.logprobs.content[0].top_logprobs)) == ([72], 2)
    assert first.kvrelay["route"] == "remote" and first.kvrelay["tokens"]["kv"] == first.usage.prompt_tokens

    history = [*CHAT["messages"], choice.message, {"role": "developer", "content": [{"type": "text", "text": "more"}]}]
    second = await api.chat.completions.create(
        **CHAT | {"messages": history, "extra_body": {"kvrelay": {"route": "local"}}}
    )
    assert (second.kvrelay["route"], second.usage.prompt_tokens_details.cached_tokens) == ("local", 16)


@pytest.mark.parametrize("include_usage", [False, True])
async def test_a_streamed_chat_ends_with_the_report(api, valve, include_usage):
    valve.allow(0)  # or the whole answer might be joined to its first token
    stream = await api.chat.completions.create(
        **CHAT, n=2, stream=True, stream_options={"include_usage": include_usage}
    )
    chunks = [await anext(stream)]
    assert chunks[0].choices[0].finish_reason is None
    valve.open()
    chunks += [chunk async for chunk in stream]
    for index in range(2):
        own = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
        assert "".join(choice.delta.content for choice in own) == "Hi €!"
        assert [choice.delta.role for choice in own] == ["assistant"] + [None] * (len(own) - 1)
        assert own[-1].finish_reason == "stop"
    assert [hasattr(chunk, "kvrelay") for chunk in chunks[-2:]] == [False, True]
    assert (chunks[-1].usage and chunks[-1].usage.completion_tokens) == (16 if include_usage else None)


async def test_completions_of_several_prompts(api):
    answer = await api.completions.create(**TEXT | {"prompt": ["]", "]H"]}, n=2, max_tokens=2, logprobs=1)
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(["Hi", "Hi", "i ", "i "]))
    logprobs = answer.choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset, list(logprobs.top_logprobs[0])) == (["H", "i"], [0, 1], ["H"])
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (5, 8)
    assert (await api.completions.create(**TEXT | {"prompt": [72]}, stop=" ")).choices[0].text == "i"


async def test_the_fields_that_load_generators_send(api):
    extra = {"ignore_eos": True, "repetition_penalty": 1.0, "logprobs": None, "top_k": -1, "tools": [], "user": "me"}
    usage = {"include_usage": True, "continuous_usage_stats": True}
    stream = await api.chat.completions.create(
        **CHAT | {"extra_body": extra}, max_completion_tokens=10, stream=True, stream_options=usage
    )
    *counts, total = [chunk.usage.completion_tokens async for chunk in stream]
    assert counts == sorted(set(counts)) and counts[0] > 0 and counts[-1] == total == 10


@pytest.mark.parametrize("route", ["local", "remote"])
async def test_a_character_that_spans_the_hand_off_comes_whole(api, route):
    request = TEXT | {"prompt": "Hi ", "extra_body": {"kvrelay": {"route": route}}}
    pieces = [chunk.choices[0].text async for chunk in await api.completions.create(**request, stream=True)]
    assert "".join(pieces) == (await api.completions.create(**request)).choices[0].text == "€!"


async def test_each_bad_field_is_refused_under_the_name_it_was_sent_by(api):
    cases = [
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"temprature": 1}, "temprature"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"max_completion_tokens": 10**30}, "max_completion_tokens"),
        ({"logit_bias": dict.fromkeys(range(9000), "x")}, "logit_bias"),
        ({"messages": [{}] * 9000}, "messages"),
        ({"n": 129}, "n"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"seed": 2**64}, "seed"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": 3}, "logprobs"),
        ({"logit_bias": {"x": 1}}, "logit_bias.x"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"stop": ["ok", ""]}, "stop[1]"),
        ({"stream_options": {"other": 1}}, "stream_options.other"),
        ({"kvrelay": {"route": "far"}}, "kvrelay.route"),
        ({"kvrelay": {"rout": "local"}}, "kvrelay.rout"),
        ({"kvrelay": {"codec": "int4"}}, "kvrelay.codec"),
        ({"kvrelay": "local"}, "kvrelay"),
        ({"route": "local"}, "route"),
        ({"messages": []}, "messages"),
        ({"messages": "hi"}, "messages"),
        ({"messages": ["hi"]}, "messages[0]"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "function", "content": "4"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": "unspeakable"}]}, "messages"),
    ]
    text_cases = [
        ({"suffix": "end"}, "suffix"),
        ({"tools": [{"function": {"name": "f"}}]}, "tools"),
        ({"prompt": [[None]] * 129}, "prompt"),
        ({"prompt": [1, 2.5]}, "prompt[1]"),
        ({"prompt": ["a", ""]}, "prompt[1]"),
    ]
    for create, base, changes in (
        (api.chat.completions.create, CHAT, cases),
        (api.completions.create, TEXT, text_cases),
    ):
        for body, field in changes:
            with pytest.raises(openai.BadRequestError) as refusal:
                await create(**base | {"extra_body": body}, stream=True)
            assert (refusal.value.param, refusal.value.type) == (field, "invalid_request_error")
            assert refusal.value.body["message"].startswith(f"{field}: ")


async def test_a_prompt_beyond_the_models_context_is_refused_with_both_numbers(api):
    with pytest.raises(openai.BadRequestError, match=f"has 1500 tokens.* {tiny.CONTEXT}"):
        await api.completions.create(**TEXT | {"prompt": [1] * 1500})


async def test_the_default_length_shrinks_to_fit_and_a_special_token_can_be_a_stop_string(api):
    near_the_end = await api.completions.create(**TEXT | {"prompt": [1] * (tiny.CONTEXT - 3)}, logit_bias={"1": 100})
    stopped = await api.completions.create(**TEXT | {"extra_body": {"ignore_eos": True}}, stop="</s>")
    assert (near_the_end.usage.completion_tokens, stopped.choices[0].finish_reason) == (3, "stop")


async def test_bad_bodies_and_paths_get_openais_error_shape(cluster):
    url = f"{cluster.url}/v1/completions"
    for body in (b"", b"{", b"[]", b'{"prompt": "\\ud800"}', b"[" * 9999, '{"prompt": "a"}'.encode("utf-16")):
        status, answer = await fetch(url, body)
        assert (status, answer["error"]["param"]) == (400, "body")
    status, answer = await fetch(url, b'{"prompt": "a", "temperature": NaN}')
    assert (status, answer["error"]["param"]) == (400, "temperature")
    status, answer = await fetch(url, b" " * (MAX_REQUEST_BYTES + 1))
    assert status == 413 and str(MAX_REQUEST_BYTES) in answer["error"]["message"]
    assert (await fetch(url))[0] == 405 and (await fetch(url + "/x"))[1]["error"]["message"] == "Not Found"
    assert (await fetch(url, '{"prompt": "]"}'.encode("utf-8-sig")))[1]["choices"][0]["text"] == "Hi €!"


async def test_models(api):
    assert [model.id async for model in api.models.list()] == ["tiny"] == [(await api.models.retrieve("tiny")).id]
    with pytest.raises(openai.NotFoundError, match="this server has tiny"):
        await api.chat.completions.create(**CHAT | {"model": "other"})


@pytest.mark.parametrize("stream", [False, True])
async def test_hanging_up_stops_the_work(cluster, api, valve, stream):
    valve.allow(0)
    request = asyncio.create_task(api.completions.create(**TEXT, stream=stream))
    await valve.holding.wait()
    await (await request).close() if stream else request.cancel()
    await eventually(lambda: not any(w.engine.cache.pool.held for w in cluster.workers.values()), "the work stopped")
    assert cluster.workers["decode-0"].engine.cache.pool.idle == 0
    valve.open()
    await assert_clean(cluster.client)


async def test_losing_every_worker_for_good_shows_mid_stream_and_in_health(cluster, api, valve, monkeypatch):
    monkeypatch.setattr(service, "NO_WORKER_S", 0.2)
    assert (await fetch(f"{cluster.url}/health"))[0] == 200
    valve.allow(0)
    stream = await api.completions.create(**TEXT, stream=True)
    await anext(stream)
    for worker in cluster.workers.values():
        worker.close()
    with pytest.raises(openai.APIError, match=r"no worker came back .*decode-0"):
        await anext(stream)
    assert [worker["state"] for worker in (await fetch(f"{cluster.url}/v1/cluster"))[1]["workers"]] == ["dead"] * 2
    assert (await fetch(f"{cluster.url}/health"))[0] == 503
