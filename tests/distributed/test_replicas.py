"""Ranks that hold the same heads share a fetch between them, and pass its blocks on inside the worker."""

import asyncio

import pytest
import torch

from kvrelay.cache.keys import BLOCK_TOKENS as B
from kvrelay.distributed.slices import Replicas
from tests.support import families, tiny
from tests.support.clusters import SPLIT, Valve, assert_clean, eventually, local_cluster
from tests.support.engines import reference
from tests.support.writes import FrozenWrites

LENGTH = 9 * B + 5
LATENT_BYTES = 3 * (24 + 8) * 4
GROUPED_BYTES = 3 * 2 * 2 * 16 * 4


@pytest.fixture(scope="module")
def latent_folder(tmp_path_factory):
    return families.saved("deepseek_v3", tmp_path_factory)


async def handed_off(cluster, folder, prompt, **options):
    answer = await cluster.client.generate(prompt, max_tokens=4, **SPLIT | options)
    assert answer.choices[0].token_ids == await asyncio.to_thread(reference, folder, prompt, max_tokens=4)
    return answer.report


def transports(cluster, name):
    return [cluster.workers[name]._transport, *(follower.transport for follower in cluster.followers[name])]


def kv_stores(cluster, name):
    return [
        cluster.workers[name].engine.storage.kv,
        *(follower.cache.pools["kv"] for follower in cluster.followers[name]),
    ]


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_replicas_fetch_each_block_once_and_evenly(size):
    replicas = Replicas.of(size + size // 2, 2 * size, heads=2)
    assert replicas.ranks == range(size, 2 * size)
    for blocks in range(1, 20):
        parts = [replicas.fetched_by(rank, blocks) for rank in replicas.ranks]
        assert [block for part in parts for block in part] == list(range(blocks))
        assert parts[0] and max(map(len, parts)) - min(map(len, parts)) <= 1


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("is_latent", "prefill_tp", "decode_tp", "shares_pools"),
    [(True, 2, 4, False), (False, 1, 4, True), (True, 1, 2, True), (True, 4, 2, False), (True, 2, 1, False)],
)
async def test_replicated_state_crosses_once(
    latent_folder, tiny_folder, uncompressed, is_latent, prefill_tp, decode_tp, shares_pools
):
    folder, token_bytes = (latent_folder, LATENT_BYTES) if is_latent else (tiny_folder, GROUPED_BYTES)
    async with local_cluster(folder, prefill_tp=prefill_tp, decode_tp=decode_tp, shares_pools=shares_pools) as cluster:
        for length in (5, LENGTH):
            report = await handed_off(cluster, folder, tiny.prompt(length, "once"))
            assert (report.tokens.kv, report.wire_bytes) == (length, length * token_bytes)
        if decode_tp > 1:
            ranks = transports(cluster, "decode-0")
            by_rank = [sum(link.wire_bytes for link in rank.agent.links.values()) for rank in ranks]
            assert sum(by_rank) == (5 + LENGTH) * token_bytes and all(by_rank)
            assert not any(rank.relay._names for rank in ranks)
        await assert_clean(cluster.client)


async def test_replicas_end_up_exact_after_a_progressive_transfer(latent_folder, monkeypatch):
    monkeypatch.setattr("kvrelay.routing.costs.Compression.pays", lambda *_: True)
    prompt = tiny.prompt(LENGTH, "progressive")
    async with local_cluster(latent_folder, decode_tp=2) as cluster:
        await cluster.client.generate(prompt, max_tokens=200, **SPLIT, codec="progressive")
        await assert_clean(cluster.client)
        leader, follower = kv_stores(cluster, "decode-0")
        assert all(torch.equal(own[:-1], other[:-1]) for own, other in zip(leader.layers, follower.layers, strict=True))
        assert (await handed_off(cluster, latent_folder, prompt, route="local")).tokens.resident


async def test_a_source_link_that_is_cut_frees_the_replicas_that_wait_for_it(latent_folder, uncompressed):
    valve = Valve()
    async with local_cluster(latent_folder, decode_tp=4, valve=valve) as cluster:
        valve.allow(20_000)
        answer = asyncio.create_task(handed_off(cluster, latent_folder, tiny.prompt(LENGTH, "cut")))
        await valve.holding.wait()
        valve.cut()
        assert (await answer).tokens.computed
        await assert_clean(cluster.client)
        assert (await handed_off(cluster, latent_folder, tiny.prompt(40, "again"))).tokens.kv == 40


async def test_a_link_between_replicas_that_breaks_is_recomputed_and_dialled_again(latent_folder, monkeypatch):
    async with local_cluster(latent_folder, decode_tp=2) as cluster:
        [link] = transports(cluster, "decode-0")[1].relay.agent.links.values()
        fetch = link.fetch
        link.fetch = lambda part: (fetch(part), asyncio.get_running_loop().call_soon(link.close))
        assert (await handed_off(cluster, latent_folder, tiny.prompt(LENGTH, "broken"))).tokens.computed
        await assert_clean(cluster.client)
        assert (await handed_off(cluster, latent_folder, tiny.prompt(40, "again"))).tokens.kv == 40


async def test_blocks_that_a_frozen_replica_writes_stay_pinned(latent_folder, monkeypatch, uncompressed):
    monkeypatch.setattr("kvrelay.engine.restore.STALL_S", 0.5)
    writes = FrozenWrites(monkeypatch)
    async with local_cluster(latent_folder, decode_tp=2) as cluster:
        # The leader fetches a single block, so all that the follower receives comes from the leader.
        writes.freeze_next(kv_stores(cluster, "decode-0")[1])
        assert (await handed_off(cluster, latent_folder, tiny.prompt(B, "frozen"))).tokens.computed
        engine = cluster.workers["decode-0"].engine
        await eventually(lambda: not engine.scheduler.sequences, "the request ended")
        assert writes.frozen and engine.cache.pool.held
        await writes.thaw()
        await assert_clean(cluster.client)
