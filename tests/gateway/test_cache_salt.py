"""Requests with different salts share only a named context, and deleting that context purges them all."""

import asyncio

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from tests.support import tiny
from tests.support.clusters import GREEDY, Brake, count_prompt_tokens, empty_pools, eventually, local_cluster

PROMPT = tiny.prompt(5 * B + 3, "salted")
SALTS = [{"cache_salt": "a"}, {"cache_salt": "b"}, {}]


@pytest.fixture
async def cluster(tiny_folder):
    async with local_cluster(tiny_folder, host_cache="8MiB", disk_cache="8MiB") as cluster:
        yield cluster


async def cached_tokens(cluster, **options):
    options = GREEDY | {"max_tokens": 2, "route": "remote", "restore": "kv"} | options
    return (await cluster.client.generate(PROMPT, **options)).usage.cached_tokens


async def stored_blocks(cluster):
    """Return the prefill worker's blocks in its pool, its host tier and its disk's files, and the decode worker's."""
    source, receiver = cluster.workers["prefill-0"], cluster.workers["decode-0"]
    await eventually(lambda: not (source.engine.cache.pool.held or receiver.engine.cache.pool.held), "all was freed")
    await source.connector.offloader.flush()
    files = list(cluster.state.glob("cache/prefill-0/??/*"))
    cache = source.engine.cache
    return cache.pool.idle, len(cache.tiers["host"].entries), len(files), receiver.engine.cache.pool.idle


async def test_only_the_same_salt_finds_a_prompt_in_the_pools_or_the_tiers(cluster):
    for salt in SALTS:
        assert [await cached_tokens(cluster, **salt) for _ in range(2)] == [0, 5 * B]
        await empty_pools(cluster)
    assert [await cached_tokens(cluster, **salt) for salt in SALTS] == [5 * B] * 3


async def test_a_request_waits_for_no_prefix_of_another_salt(cluster):
    worker, computed = cluster.workers["prefill-0"], count_prompt_tokens(cluster)
    brake = Brake(worker)
    requests = asyncio.gather(*(cached_tokens(cluster, **salt) for salt in SALTS))
    await eventually(lambda: len(worker.engine.scheduler.sequences) == 3, "every request reached the worker")
    brake.release()
    assert (await requests, sum(computed)) == ([0, 0, 0], 3 * len(PROMPT))


@pytest.mark.parametrize("partial", [0, 9])
async def test_a_context_is_shared_by_every_salt_and_its_deletion_purges_what_follows_it(cluster, partial):
    book = tiny.prompt(4 * B + partial, "book")
    neighbour = await cluster.client.create_context(book[: 3 * B] + tiny.prompt(B, "another ending"))
    context = await cluster.client.create_context(book)
    await cached_tokens(cluster, context=context.id, cache_salt="first")
    assert [await cached_tokens(cluster, context=context.id, **salt) for salt in SALTS] == [4 * B] * 3
    assert min(await stored_blocks(cluster)) >= 4 + 4 * 5
    await cluster.client.delete_context(context.id)
    assert set(await stored_blocks(cluster)) <= {3, 4}
    await cluster.client.delete_context(neighbour.id)
    assert await stored_blocks(cluster) == (0, 0, 0, 0)
