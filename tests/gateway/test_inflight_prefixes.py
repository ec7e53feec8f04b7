"""Requests that wait for another to compute the prefix that they share."""

import asyncio

import pytest

from kvrelay.gateway.inflight_prefixes import InflightPrefixes
from kvrelay.routing.prefixes import PrefixIndex
from tests.support import tiny
from tests.support.clusters import Brake, assert_clean, eventually, local_cluster, tokens
from tests.support.engines import reference

PROMPT, WAITERS = tiny.prompt(40, "shared"), 5


class CountingPrefixes(InflightPrefixes):
    waits = 0

    def find(self, *arguments):
        if prefix := super().find(*arguments):
            self.waits += 1
        return prefix


class EmptyIndex(PrefixIndex):
    """The index of pools that keep nothing."""

    def update(self, *_):
        pass


@pytest.fixture
async def cluster(tiny_folder):
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        cluster.service.gateway.inflight_prefixes = CountingPrefixes()
        yield cluster


async def queue_behind_one_request(cluster):
    brake = Brake(cluster.workers["decode-0"])
    first = asyncio.create_task(tokens(cluster.client, PROMPT, max_tokens=3))
    await brake.held()
    waiters = asyncio.gather(*(tokens(cluster.client, PROMPT, max_tokens=3) for _ in range(WAITERS)))
    await eventually(lambda: cluster.service.gateway.inflight_prefixes.waits == WAITERS, "all waited for the first")
    return brake, first, waiters


async def test_nobody_waits_again_for_a_prefix_that_no_pool_kept(cluster, tiny_folder):
    cluster.service.gateway.registry.prefixes["pool"] = EmptyIndex()
    brake, first, waiters = await queue_behind_one_request(cluster)
    brake.release()
    assert [await first, *await waiters] == [reference(tiny_folder, PROMPT, max_tokens=3)] * (1 + WAITERS)
    assert cluster.service.gateway.inflight_prefixes.waits == WAITERS
    await assert_clean(cluster.client)


async def test_a_waiting_request_computes_the_prefix_when_the_first_is_cancelled(cluster, tiny_folder):
    brake, first, waiters = await queue_behind_one_request(cluster)
    first.cancel()
    prefixes = cluster.service.gateway.inflight_prefixes
    await eventually(lambda: prefixes.waits == 2 * WAITERS - 1, "the rest waited for another request")
    brake.release()
    assert await waiters == [reference(tiny_folder, PROMPT, max_tokens=3)] * WAITERS
    await assert_clean(cluster.client)
