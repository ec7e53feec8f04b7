"""Named contexts, over gRPC and HTTP."""

import asyncio
import json
import time

import pytest

from kvrelay import AsyncClient, InvalidRequestError, NotFoundError, QuotaExceededError
from tests.support import tiny
from tests.support.clusters import (
    GREEDY,
    Brake,
    assert_clean,
    count_prompt_tokens,
    empty_pools,
    eventually,
    local_cluster,
    tokens,
)
from tests.support.engines import reference
from tests.support.http import exchange

BOOK = tiny.prompt(608, "book")
TEXT = "It was a dark and stormy night. " * 4
SYSTEM = [{"role": "system", "content": TEXT}]
ASK = [{"role": "user", "content": "When?"}]
TIERS = {"host_cache": "8MiB", "disk_cache": "8MiB"}


@pytest.fixture
async def cluster(tiny_folder):
    async with local_cluster(tiny_folder, context_quota=2000, **TIERS) as cluster:
        yield cluster


async def held(client):
    """Return the most tokens that any pool holds, and the most that any lower tier holds."""
    workers = (await client.status()).workers
    return max(16 * w.blocks_cached for w in workers), max((t.tokens for w in workers for t in w.tiers), default=0)


@pytest.mark.parametrize(
    ("content", "prompt", "whole"),
    [
        (BOOK, [5, 6], [*BOOK, 5, 6]),
        (TEXT, "Then", TEXT + "Then"),
        (SYSTEM, ASK, SYSTEM + ASK),
        (BOOK, ASK, [*BOOK, *b"[user]When?[assistant]"]),
        (SYSTEM, "Then", f"[system]{TEXT}[assistant]Then"),
    ],
    ids=["tokens", "text", "chat", "tokens then chat", "chat then text"],
)
async def test_a_context_comes_before_the_prompt_and_is_already_cached(cluster, content, prompt, whole):
    context = await cluster.client.create_context(content)
    answer = await cluster.client.generate(prompt, context=context.id, max_tokens=8, **GREEDY)
    plain = await cluster.client.generate(whole, max_tokens=8, **GREEDY)
    assert (answer.choices, answer.usage.prompt_tokens) == (plain.choices, plain.usage.prompt_tokens)
    assert answer.usage.cached_tokens > context.tokens - 32


async def test_it_reports_progress_and_is_listed_extended_and_deleted(cluster):
    client, seen = cluster.client, []
    context = await client.create_context(BOOK, name="book", ttl_seconds=50, on_progress=lambda *now: seen.append(now))
    assert seen == [(0, 608), (256, 608), (512, 608), (608, 608)]
    assert (context.name, context.tokens) == ("book", 608) and 50 <= context.expires_at - context.created_at <= 51
    assert await client.list_contexts() == [context] == [await client.get_context(context.id)]
    assert (await client.extend_context(context.id, 5000)).expires_at >= context.expires_at + 4950
    await client.delete_context(context.id)
    for call in (client.get_context, client.delete_context, lambda name: client.generate("x", context=name)):
        with pytest.raises(NotFoundError, match=context.id):
            await call(context.id)


async def test_over_http(cluster):
    async def call(path, body=None, method=None):
        status, _, text = await exchange(cluster.url + path, body and json.dumps(body).encode(), method=method)
        return status, text if body and body.get("stream") else json.loads(text)

    status, made = await call("/v1/contexts", {"messages": SYSTEM, "ttl_seconds": 60})
    path, asked = f"/v1/contexts/{made['id']}", {"messages": ASK, "max_tokens": 2, "kvrelay": {"context": made["id"]}}
    assert status == 200 and (await call(path))[1] == made and (await call("/v1/contexts"))[1]["data"] == [made]
    assert (await call("/v1/chat/completions", asked))[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 128
    assert (await call(path, {"ttl_seconds": 600}, "PATCH"))[1]["expires_at"] > made["expires_at"]
    assert (await call(path, method="DELETE"))[1]["deleted"]
    status, refusal = await call("/v1/chat/completions", asked)
    assert (status, refusal["error"]["param"], (await call(path))[0]) == (404, "kvrelay.context", 404)
    *events, _ = (await call("/v1/contexts", {"tokens": BOOK, "stream": True}))[1].strip().split("\n\n")
    assert [json.loads(event[6:]).get("tokens_done") for event in events] == [0, 256, 512, None]
    for body, field in [
        ({"name": "x"}, "text"),
        ({"text": ""}, "text"),
        ({"text": 5}, "text"),
        ({"text": "a", "tokens": [1]}, "tokens"),
        ({"tokens": [tiny.VOCAB_SIZE]}, "tokens"),
        ({"tokens": [1] * tiny.CONTEXT}, "tokens"),
        ({"text": "a", "ttl_seconds": 0}, "ttl_seconds"),
        ({"text": "a", "ttl_seconds": 10**30}, "ttl_seconds"),
        ({"text": "a", "ttl": 5}, "ttl"),
    ]:
        status, refusal = await call("/v1/contexts", body)
        assert (status, refusal["error"]["param"]) == (400, field), body


async def test_a_prompt_that_does_not_fit_after_it_is_refused_with_the_numbers(cluster):
    context = await cluster.client.create_context(BOOK)
    with pytest.raises(InvalidRequestError, match=r"with the context, it has 1108 tokens.* 1024"):
        await cluster.client.generate([1] * 500, context=context.id)


async def test_each_tenant_has_its_own_contexts_and_quota_even_when_creating_at_once(tiny_folder):
    async with (
        local_cluster(tiny_folder, api_key=["a:one", "b:two"], context_quota=1300) as cluster,
        AsyncClient(cluster.address, api_key="one") as owner,
        AsyncClient(cluster.address, api_key="two") as other,
    ):
        made = await asyncio.gather(*(owner.create_context(BOOK) for _ in range(4)), return_exceptions=True)
        [refusal, _] = [result for result in made if isinstance(result, QuotaExceededError)]
        assert "608 tokens of a quota of 1,300" in str(refusal) and await other.list_contexts() == []
        name = (await owner.list_contexts())[0].id
        for call in (
            other.get_context(name),
            other.extend_context(name, 1),
            other.delete_context(name),
            other.generate("x", context=name),
        ):
            with pytest.raises(NotFoundError):
                await call
        await other.create_context(BOOK)
        await owner.delete_context(name)
        await owner.create_context(BOOK)


async def test_it_outlives_the_server_and_every_cached_tensor(tiny_folder, tmp_path):
    async with local_cluster(tiny_folder, state_dir=tmp_path) as cluster:
        assert await cluster.client.list_contexts() == [] and not list(tmp_path.iterdir())
        context = await cluster.client.create_context(BOOK)
    async with local_cluster(tiny_folder, state_dir=tmp_path) as cluster:
        answer = await tokens(cluster.client, [7], context=context.id, max_tokens=8)
    assert answer == reference(tiny_folder, [*BOOK, 7], max_tokens=8)


async def test_deleting_removes_its_tokens_and_the_kv_cache_that_no_other_context_shares(tiny_folder):
    async with local_cluster(tiny_folder, prefill=0, **TIERS) as cluster:
        client, database = cluster.client, cluster.state / "contexts.sqlite"
        first, second = [await client.create_context(BOOK[:320] + tiny.prompt(160, n)) for n in range(2)]
        await client.generate(tiny.prompt(50, "question"), context=first.id, max_tokens=20)
        private = b"".join(token.to_bytes(4, "little") for token in tiny.prompt(160, 0)[:16])
        assert private in database.read_bytes()
        await client.delete_context(first.id)
        assert private not in database.read_bytes()
        assert await held(client) == (480, 480) and len(list(cluster.state.glob("cache/*/??/*"))) == 30
        await client.delete_context(second.id)
        assert await held(client) == (0, 0) and not list(cluster.state.glob("cache/*/??/*"))


async def test_a_worker_that_was_away_purges_it_when_it_is_back(tiny_folder):
    async with local_cluster(tiny_folder, prefill=0, **TIERS) as cluster:
        context = await cluster.client.create_context(BOOK)
        await empty_pools(cluster)
        cluster.workers["decode-0"].close()
        await cluster.client.delete_context(context.id)
        assert list(cluster.state.glob("cache/*/??/*"))
        await cluster.start("decode-0")
        await eventually(lambda: not list(cluster.state.glob("cache/*/??/*")), "its files went")


@pytest.mark.parametrize("steps", [0, 5])
async def test_a_request_that_is_running_at_another_gateway_finishes_and_leaves_nothing_behind(tiny_folder, steps):
    async with local_cluster(tiny_folder, prefill=0, **TIERS) as cluster:
        context = await cluster.client.create_context(BOOK)
        await empty_pools(cluster)
        brake, other = Brake(cluster.workers["decode-0"], steps), await cluster.add_gateway(prefill=0)
        running = asyncio.create_task(
            tokens(cluster.client, [7], context=context.id, max_tokens=40, restore="recompute")
        )
        await brake.held()
        await other.client.delete_context(context.id)
        brake.release()
        assert await running == reference(tiny_folder, [*BOOK, 7], max_tokens=40)

        async def nothing_is_left():
            return await held(cluster.client) == (0, 0)

        await eventually(nothing_is_left, "its state went")


async def test_one_that_expires_is_as_good_as_deleted(cluster):
    context = await cluster.client.create_context(BOOK, ttl_seconds=1)
    await eventually(lambda: time.time() > context.expires_at, "it expired")
    with pytest.raises(NotFoundError, match="expired"):
        await cluster.client.extend_context(context.id, 100)
    await eventually(lambda: not list(cluster.state.glob("cache/*/??/*")), "its files went")


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("route", ["local", "stay"])
async def test_a_hundred_questions_at_once_compute_it_once(tiny_folder, cached, route):
    async with local_cluster(tiny_folder, prefill=2, decode=1) as cluster:
        computed = count_prompt_tokens(cluster)
        context = await cluster.client.create_context(BOOK)
        if not cached:
            await empty_pools(cluster)
            computed.clear()
        # A tiny model is quicker to recompute than to copy, and `auto` would know it.
        asked = (
            cluster.client.generate([n, 1, 2], context=context.id, max_tokens=2, route=route, restore="kv")
            for n in range(100)
        )
        answers = await asyncio.gather(*asked)
        assert sum(computed) == len(BOOK) + 100 * 3
        assert cached or 0 in {answer.usage.cached_tokens for answer in answers}
        await assert_clean(cluster.client)
