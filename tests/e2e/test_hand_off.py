import asyncio
import random
from contextlib import suppress

import grpc
import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.routing.costs import CHUNK_TOKENS
from kvrelay.v1 import kvrelay_pb2, kvrelay_pb2_grpc
from tests.e2e.conftest import POOL_TOKENS
from tests.support import tiny
from tests.support.clusters import GREEDY, SPLIT, assert_clean, tokens
from tests.support.engines import reference

pytestmark = pytest.mark.xdist_group("shared_server")

ROUTES = ["remote", "local", "stay"]
TOKEN_BYTES = 3 * 2 * 2 * 16 * 4
SAMPLING = {
    "temperature": 0.9,
    "top_k": 50,
    "top_p": 0.95,
    "min_p": 0.001,
    "repetition_penalty": 1.3,
    "presence_penalty": 0.7,
    "frequency_penalty": 0.4,
    "logit_bias": {7: 3.0},
}


@pytest.fixture(autouse=True)
async def _clean_afterwards(client):
    yield
    await assert_clean(client)


@pytest.mark.parametrize("cached_on", [None, "local", "stay"], ids=["cold", "on decode", "on prefill"])
@pytest.mark.parametrize("length", [1, B - 1, B, B + 1, 2 * B, CHUNK_TOKENS + 1])
async def test_prompts_around_block_and_chunk_edges(client, tiny_folder, length, cached_on):
    prompt = tiny.prompt(length, (length, cached_on))
    shared = min(length, length // 2 + B // 2 + 1)
    if cached_on:
        await tokens(client, prompt[:shared], max_tokens=1, route=cached_on)
    cached = min(shared, length - 1) // B * B if cached_on else 0
    resident = cached if cached_on == "local" else 0

    answer = await client.generate(prompt, max_tokens=B + 2, **SPLIT)
    assert answer.choices[0].token_ids == reference(tiny_folder, prompt, max_tokens=B + 2)
    report = answer.report
    assert (report.tokens.resident, report.tokens.kv, report.tokens.computed) == (resident, length - resident, 0)
    assert answer.usage.cached_tokens == cached
    # Measurements decide whether the prefill worker first copies the decode worker's prefix, and whether to compress.
    if "cached tokens from" not in report.reason and "lossless" not in report.reason:
        assert report.wire_bytes == (length - resident) * TOKEN_BYTES
    assert report.transport == "shm"


@pytest.mark.parametrize("route", ROUTES)
async def test_the_same_prompt_three_times_in_turn_and_at_once(client, tiny_folder, route):
    in_turn, at_once = (tiny.prompt(2 * B, (route, variant)) for variant in range(2))
    for cached in (0, B, B):
        answer = await client.generate(in_turn, max_tokens=5, route=route, **GREEDY)
        assert answer.choices[0].token_ids == reference(tiny_folder, in_turn, max_tokens=5)
        assert (answer.usage.cached_tokens, answer.report.route) == (cached, route)
    answers = await asyncio.gather(*(tokens(client, at_once, max_tokens=5, route=route) for _ in range(3)))
    assert answers == [reference(tiny_folder, at_once, max_tokens=5)] * 3


async def test_the_next_turn_is_sent_only_what_was_not_generated_there(client):
    first = tiny.prompt(B + 1, "turns")
    second = [*first, *await tokens(client, first, max_tokens=3 * B, **SPLIT), 9]
    answer = await client.generate(second, max_tokens=2, **SPLIT)
    assert (answer.usage.cached_tokens, answer.report.tokens.kv) == (4 * B, 2)


@pytest.mark.parametrize("route", ROUTES)
async def test_the_shortest_answers(client, tiny_folder, route):
    prompt = tiny.prompt(B + 4, "short")
    for count in (1, 2):
        answer = await client.generate(prompt, max_tokens=count, route=route, **GREEDY)
        assert answer.choices[0].token_ids == reference(tiny_folder, prompt, max_tokens=count)
        assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("length", count)
    ended = await client.generate(prompt, max_tokens=9, route=route, logit_bias={tiny.EOS: 100})
    assert (ended.text, ended.choices[0].token_ids, ended.choices[0].finish_reason) == ("", (tiny.EOS,), "stop")
    assert await tokens(client, prompt, max_tokens=3, route=route, logit_bias={tiny.EOS: 100}) == (tiny.EOS,) * 3
    stop_token = reference(tiny_folder, prompt, max_tokens=1)
    assert await tokens(client, prompt, max_tokens=9, route=route, stop_token_ids=stop_token) == stop_token


async def test_seeded_sampling_is_the_same_on_every_route_alone_and_in_a_batch(client, tiny_folder):
    async def check(route, seed):
        prompt, options = tiny.prompt(20 + seed, seed), SAMPLING | {"seed": seed, "max_tokens": 40}
        [choice] = (await client.generate(prompt, route=route, logprobs=2, ignore_eos=True, **options)).choices
        assert choice.token_ids == reference(tiny_folder, prompt, **options)
        assert tuple(logprob.token_id for logprob in choice.logprobs) == choice.token_ids
        return [logprob.logprob for logprob in choice.logprobs]

    cases = [(route, seed) for seed in range(4) for route in ROUTES]
    alone = [await check(*case) for case in cases]
    for index, together in enumerate(await asyncio.gather(*(check(*case) for case in cases))):
        assert together == pytest.approx(alone[index], abs=1e-4) == alone[index - index % 3]


@pytest.mark.parametrize("max_tokens", [1, 20])
async def test_several_choices_differ_and_move_their_prompt_once(client, tiny_folder, max_tokens):
    prompt, options = tiny.prompt(3 * B, ("n", max_tokens)), {"temperature": 2.0, "seed": 5, "max_tokens": max_tokens}
    before = sum(link.wire_bytes for link in (await client.status()).links)
    answer = await client.generate(prompt, n=4, ignore_eos=True, route="remote", restore="kv", **options)
    expected = [reference(tiny_folder, prompt, choice=choice, **options) for choice in range(4)]
    assert [choice.token_ids for choice in answer.choices] == expected and len(set(expected)) > 1
    moved = sum(link.wire_bytes for link in (await client.status()).links) - before
    assert moved == answer.report.wire_bytes and answer.report.tokens.kv == (3 * B if max_tokens > 1 else 0)


@pytest.mark.slow
async def test_two_hundred_clients_disconnect_at_random_moments(client, server):
    async def disconnect(number):
        rng = random.Random(number)
        await asyncio.sleep(rng.random() * 2)
        prompt = tiny.prompt(rng.randrange(1, 300), number)
        # Left to finish, these would keep the cluster busy far longer than assert_clean waits.
        request = client.generate(prompt, n=rng.choice([1, 64]), route=rng.choice(ROUTES), **GREEDY)
        with suppress(TimeoutError):
            await asyncio.wait_for(request, rng.random() ** 3 * 0.5)

    await asyncio.gather(*map(disconnect, range(200)))
    async with grpc.aio.insecure_channel(server.address) as channel:
        request = kvrelay_pb2.GenerateRequest(prompt="twice", ignore_eos=True, n=128)
        call = kvrelay_pb2_grpc.InferenceServiceStub(channel).GenerateStream(request)
        await call.read()
        assert (call.cancel(), call.cancel()) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["remote", "local"])
async def test_sixteen_long_seeded_requests_in_a_pool_that_holds_one_and_a_half(client, tiny_folder, route):
    length = POOL_TOKENS * 2 // 3
    prompts = [tiny.prompt(length // 2, (route, number)) for number in range(16)]
    options = [{"seed": seed, "temperature": 1.0, "max_tokens": length // 2} for seed in range(16)]
    answers = await asyncio.gather(
        *(tokens(client, p, route=route, **o) for p, o in zip(prompts, options, strict=True))
    )
    assert answers == [reference(tiny_folder, p, **o) for p, o in zip(prompts, options, strict=True)]
