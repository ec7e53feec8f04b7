"""Hand-offs whose runs of blocks go straight from pool to pool, and senders that freeze while they write."""

import asyncio

import pytest

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.cache.pages import PageStore
from kvrelay.engine import restore, restorer
from tests.support import tiny
from tests.support.clusters import SPLIT, Brake, assert_clean, eventually, local_cluster, pages_of, tokens
from tests.support.engines import fix_costs, reference
from tests.support.writes import FrozenWrites, never_pack

pytestmark = pytest.mark.usefixtures("uncompressed")

PROMPT = tiny.prompt(300, "direct")


@pytest.fixture(scope="module")
def expected(tiny_folder):
    return reference(tiny_folder, PROMPT, max_tokens=12)


@pytest.fixture
def writes(monkeypatch):
    writes = FrozenWrites(monkeypatch)
    writes.freeze_next()
    return writes


def scatter(pool, step):
    """Leave every `step`th block held, so that the free ones lie in short runs."""
    tables = [pool.allocate([], 1) for _ in range(60)]
    for index, table in enumerate(tables):
        if index % step:
            pool.release(table)


async def test_pages_arrive_bit_identical_and_unpacked_when_the_two_pools_runs_differ(tiny_folder, monkeypatch):
    never_pack(monkeypatch)
    async with local_cluster(tiny_folder, dtype="bfloat16") as cluster:
        source, receiver = cluster.workers["prefill-0"], cluster.workers["decode-0"]
        scatter(source.engine.cache.pool, 4)
        scatter(receiver.engine.cache.pool, 7)
        with monkeypatch.context() as patch:
            patch.delattr(PageStore, "read")
            report = (await cluster.client.generate(PROMPT, max_tokens=2, **SPLIT)).report
        assert report.tokens.kv == len(PROMPT)
        assert pages_of(receiver, PROMPT) == pages_of(source, PROMPT)


@pytest.mark.parametrize("method", ["kv", "auto"])
async def test_a_restore_moves_to_other_blocks_than_a_frozen_sender_writes(
    tiny_folder, monkeypatch, writes, expected, method
):
    """With `kv` the restore waits until the link has stalled. With `auto` it takes the late fetch over."""
    monkeypatch.setattr(restore, "STALL_S", 0.3 if method == "kv" else 600)
    async with local_cluster(tiny_folder) as cluster:
        receiver = cluster.workers["decode-0"]
        fix_costs(receiver.engine, token_s=1e-3)
        request = asyncio.create_task(tokens(cluster.client, PROMPT, max_tokens=12, **SPLIT | {"restore": method}))
        await eventually(lambda: writes.frozen, "the sender froze")
        fix_costs(receiver.engine, step_s=1e-6, token_s=1e-6, pair_s=1e-9)
        assert await request == expected
        pool = receiver.engine.cache.pool
        await eventually(lambda: pool.idle == (len(PROMPT) + 11) // B, "no pinned block was in the prefix cache")
        assert pool.held
        await writes.thaw()
        await assert_clean(cluster.client)
        again = await cluster.client.generate(PROMPT, max_tokens=12, **SPLIT | {"route": "local"})
        assert again.choices[0].token_ids == expected and again.report.tokens.resident == len(PROMPT) // B * B


async def test_a_cancelled_requests_blocks_get_no_next_owner_while_they_may_be_written(tiny_folder, writes):
    other = tiny.prompt(300, "other")
    async with local_cluster(tiny_folder, pool_tokens=40 * B) as cluster:
        receiver = cluster.workers["decode-0"]
        doomed = asyncio.create_task(tokens(cluster.client, PROMPT, max_tokens=12, **SPLIT))
        await eventually(lambda: writes.frozen, "the sender froze")
        doomed.cancel()
        await eventually(lambda: not receiver.engine.scheduler.sequences, "the request ended")
        brake = Brake(receiver, steps=4)
        successor = asyncio.create_task(tokens(cluster.client, other, max_tokens=12, route="local"))
        await brake.held()
        await writes.thaw()
        brake.release()
        assert await successor == reference(tiny_folder, other, max_tokens=12)
        await assert_clean(cluster.client)


async def test_with_no_other_blocks_a_restore_recomputes_in_place_once_the_write_has_ended(
    tiny_folder, monkeypatch, writes, expected
):
    monkeypatch.setattr(restore, "STALL_S", 0.3)
    monkeypatch.setattr(restorer, "REPLACE_S", 600)
    async with local_cluster(tiny_folder, pool_tokens=21 * B) as cluster:
        request = asyncio.create_task(cluster.client.generate(PROMPT, max_tokens=12, **SPLIT))
        admitted = cluster.workers["decode-0"].engine.scheduler.admitted
        await eventually(lambda: any(s.restore and s.restore.to_replace for s in admitted), "the fetch was withdrawn")
        await asyncio.sleep(0.2)
        await writes.thaw()
        answer = await request
        assert (answer.choices[0].token_ids, answer.report.recoveries) == (expected, 0)


async def test_a_request_whose_pool_has_no_other_blocks_moves_to_another_worker(
    tiny_folder, monkeypatch, writes, expected
):
    monkeypatch.setattr(restore, "STALL_S", 0.3)
    monkeypatch.setattr(restorer, "REPLACE_S", 0.3)
    async with local_cluster(tiny_folder, pool_tokens=21 * B, decode=2) as cluster:
        answer = await cluster.client.generate(PROMPT, max_tokens=12, **SPLIT)
        assert (answer.choices[0].token_ids, answer.report.recoveries) == (expected, 1)
        await writes.thaw()
        await assert_clean(cluster.client)
