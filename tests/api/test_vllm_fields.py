"""vLLM's request fields for evaluation and RL, over HTTP and gRPC."""

import json

import pytest
import torch

from kvrelay import InvalidRequestError
from kvrelay.api import jobs
from kvrelay.api.output_buffer import join_chunks
from tests.support import tiny
from tests.support.clusters import GREEDY, assert_clean, local_cluster
from tests.support.http import exchange, fetch

SCRIPT = [*b"]ab", tiny.BOS, *b"cd", tiny.EOS, *b"xyz"]
MESSAGES = [{"role": "user", "content": "hi"}]


@pytest.fixture
async def cluster(tiny_folder):
    async with local_cluster(tiny_folder) as cluster:
        yield cluster


async def post(cluster, route="completions", **body):
    status, answer = await fetch(f"{cluster.url}/v1/{route}", json.dumps(body).encode())
    assert status == 200, answer
    return answer


def transformers_logprobs(tokens):
    with torch.no_grad():
        return tiny.random_model()(torch.tensor([tokens])).logits[0].log_softmax(-1)


async def test_prompt_logprobs_are_transformers_for_every_choice_and_on_a_cached_prompt(cluster):
    prompt = tiny.prompt(300, "scored")
    reference = transformers_logprobs(prompt)[:-1]
    expected = reference[range(299), prompt[1:]].tolist()
    for route in ("remote", "remote", "local"):
        options = {"prompt_logprobs": 2, "max_tokens": 3, "route": route, **GREEDY}
        answer = await cluster.client.generate(prompt, n=2, **options)
        streamed = join_chunks([chunk async for chunk in cluster.client.stream(prompt, **options)])
        for choice in (*answer.choices, streamed):
            assert [one.token_id for one in choice.prompt_logprobs] == prompt[1:]
            assert [one.logprob for one in choice.prompt_logprobs] == pytest.approx(expected, abs=1e-3)
            assert [one.top[0].token_id for one in choice.prompt_logprobs] == reference.argmax(-1).tolist()
            assert len(choice.token_ids) == 3 and not choice.logprobs
    await assert_clean(cluster.client)


async def test_echo_puts_the_prompt_and_its_logprobs_before_the_answer(cluster):
    body = {"prompt": "né<s>x", "echo": True, "logprobs": 1, "logit_bias": {ord("!"): 100}}
    [choice] = (await post(cluster, max_tokens=2, **body | {"prompt": "néx"}))["choices"]
    logprobs = choice["logprobs"]
    assert choice["text"] == "néx!!"
    assert logprobs["tokens"] == ["<s>", "n", r"bytes:\xc3", r"bytes:\xa9", "x", "!", "!"]
    assert logprobs["text_offset"] == [0, 0, 1, 1, 2, 3, 4]
    tokens = [tiny.BOS, *"néx!!".encode()]
    expected = transformers_logprobs(tokens)[range(6), tokens[1:]].tolist()
    assert logprobs["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None

    streamed = json.dumps(body | {"prompt": "néx", "max_tokens": 2, "stream": True}).encode()
    lines = (await exchange(f"{cluster.url}/v1/completions", streamed))[2].split("\n\n")[:-2]
    parts = [json.loads(line.removeprefix("data: "))["choices"][0] for line in lines]
    assert "".join(part["text"] for part in parts) == "néx!!"
    assert [token for part in parts for token in part["logprobs"]["tokens"]] == logprobs["tokens"]

    scored = await post(cluster, max_tokens=0, **body)
    assert (scored["choices"][0]["text"], scored["usage"]["completion_tokens"]) == ("né<s>x", 0)
    assert len(scored["choices"][0]["logprobs"]["tokens"]) == scored["usage"]["prompt_tokens"]


async def test_http_has_token_ids_and_prompt_logprobs_where_vllm_has_them(cluster):
    options = {"return_token_ids": True, "prompt_logprobs": 1, "max_tokens": 2, "logprobs": True, **GREEDY}
    chat = await post(cluster, "chat/completions", messages=MESSAGES, return_tokens_as_token_ids=True, **options)
    prompt, answer = chat["prompt_token_ids"], chat["choices"][0]["token_ids"]
    assert prompt == await cluster.client.tokenize(MESSAGES)
    assert [one["token"] for one in chat["choices"][0]["logprobs"]["content"]] == [f"token_id:{t}" for t in answer]

    [text] = (await post(cluster, prompt=prompt, **options | {"logprobs": None}))["choices"]
    assert (text["prompt_token_ids"], text["token_ids"], text["logprobs"]) == (prompt, answer, None)
    assert text["prompt_logprobs"][0] is None and len(text["prompt_logprobs"]) == len(chat["prompt_logprobs"])
    for token, position in zip(prompt[1:], text["prompt_logprobs"][1:], strict=True):
        best = max(position.values(), key=lambda entry: entry["logprob"])
        assert str(token) in position and best["rank"] == 1


async def test_too_many_prompt_logprobs_are_refused_before_any_is_computed(cluster, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_ANSWER_BYTES", 1000 * jobs.LOGPROB_BYTES)
    with pytest.raises(InvalidRequestError, match=r"prompt_logprobs: would give 1200 logprobs.* limit is 1000"):
        await cluster.client.generate(tiny.prompt(100, 0), prompt_logprobs=5, n=2)


async def test_a_batch_waits_for_room_for_its_prompt_logprobs(cluster):
    cluster.service.answer_bytes.limit = 4 << 20
    prompts = [tiny.prompt(200, number) for number in range(12)]
    results = [one async for one in cluster.client.generate_batch(prompts, prompt_logprobs=20, max_tokens=0)]
    assert [result.error for result in results] == [None] * 12


async def test_what_ends_an_answer_and_what_its_text_keeps(tmp_path):
    cases = [
        ({}, "abcd", None),
        ({"skip_special_tokens": False}, "ab<s>cd", None),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, "ab<s>cd</s>", None),
        ({"skip_special_tokens": False, "stop": "b<s>c"}, "a", "b<s>c"),
        ({"stop": "b<s>c", "include_stop_str_in_output": True}, "abc", "b<s>c"),
        ({"stop": "<s>"}, "ab", "<s>"),
        ({"stop": ["d", "bc"]}, "a", "bc"),
        ({"stop": "bc", "include_stop_str_in_output": True}, "abc", "bc"),
        ({"stop_token_ids": [ord("c")], "include_stop_str_in_output": True}, "abc", None),
        ({"stop": ["b", "d"], "min_tokens": 2}, "abc", "d"),
    ]
    async with local_cluster(tiny.save(tiny.scripted_model(SCRIPT), tmp_path), prefill=0) as cluster:
        for options, text, stop in cases:
            [choice] = (await cluster.client.generate("]", temperature=0, **options)).choices
            [over_http] = (await post(cluster, prompt="]", temperature=0, **options))["choices"]
            assert (choice.text, choice.stop_string, choice.finish_reason) == (text, stop, "stop"), options
            assert (over_http["text"], over_http.get("stop_reason")) == (text, stop)
        eager = {"logit_bias": {tiny.EOS: 100}, "temperature": 0, "min_tokens": 20}
        assert (await post(cluster, prompt="]", **eager))["usage"]["completion_tokens"] == 20
        assert (await cluster.client.generate("]", **eager)).usage.completion_tokens == 21


async def test_each_prompt_of_a_batch_has_its_own_seed(cluster):
    options = {"max_tokens": 8, "ignore_eos": True}
    alone = [(await cluster.client.generate("a", seed=seed, **options)).choices[0].token_ids for seed in (7, 8)]
    listed = await post(cluster, prompt=["a", "a"], seed=[7, 8], return_token_ids=True, **options)
    results = cluster.client.generate_batch(["a", "a"], seed=[7, 8], **options)
    batch = {result.index: result.completion async for result in results}
    assert alone[0] != alone[1]
    assert [tuple(choice["token_ids"]) for choice in listed["choices"]] == alone
    assert [batch[index].choices[0].token_ids for index in (0, 1)] == alone


async def test_a_salt_keeps_a_prompts_cache_apart_but_not_its_contexts(cluster):
    async def cached(prompt, **options):
        return (await cluster.client.generate(prompt, max_tokens=1, route="stay", **options)).usage.cached_tokens

    prompt = tiny.prompt(65, "salted")
    assert [await cached(prompt, cache_salt=salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 64]
    context = (await cluster.client.create_context(tiny.prompt(40, "context"))).id
    await cached([1], context=context)
    assert [await cached(prompt, context=context, cache_salt=salt) for salt in "aba"] == [32, 32, 96]


async def test_processed_logprobs_describe_the_distribution_that_was_sampled(tiny_folder):
    async with local_cluster(tiny_folder, logprobs_mode="processed_logprobs") as cluster:
        answer = await post(cluster, prompt="a", temperature=0.5, top_k=3, logprobs=5, max_tokens=1)
    top = (transformers_logprobs([tiny.BOS, *b"a"])[-1] / 0.5).topk(3).values.log_softmax(-1).tolist()
    assert list(answer["choices"][0]["logprobs"]["top_logprobs"][0].values()) == pytest.approx(top, abs=1e-3)
