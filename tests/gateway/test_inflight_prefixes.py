"""Requests that wait for another to compute the prefix that they share."""

import asyncio

import pytest

from kvrelay.gateway.inflight_prefixes import InflightPrefixes
from kvrelay.routing.prefixes import PrefixIndex
from tests.support import tiny
from tests.support.clusters import Brake, assert_clean, eventually, local_cluster, tokens
from tests.support.engines import reference

PROMPT, FOLLOWERS = tiny.prompt(40, "shared"), 5


@pytest.fixture
def waits(monkeypatch):
    """The leader of each wait."""
    found, ahead_of = [], InflightPrefixes.ahead_of

    def noting(*arguments):
        if leader := ahead_of(*arguments):
            found.append(leader)
        return leader

    monkeypatch.setattr(InflightPrefixes, "ahead_of", noting)
    return found


async def lined_up(cluster, waits):
    brake = Brake(cluster.workers["decode-0"])
    leader = asyncio.create_task(tokens(cluster.client, PROMPT, max_tokens=3))
    await brake.held()
    followers = asyncio.gather(*(tokens(cluster.client, PROMPT, max_tokens=3) for _ in range(FOLLOWERS)))
    await eventually(lambda: len(waits) == FOLLOWERS, "all followed the first")
    return brake, leader, followers


async def test_nobody_waits_again_for_a_prefix_that_no_pool_kept(tiny_folder, waits, monkeypatch):
    monkeypatch.setattr(PrefixIndex, "update", lambda *_: None)
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        brake, leader, followers = await lined_up(cluster, waits)
        brake.release()
        assert [await leader, *await followers] == [reference(tiny_folder, PROMPT, max_tokens=3)] * (1 + FOLLOWERS)
        assert len(waits) == FOLLOWERS
        await assert_clean(cluster.client)


async def test_a_follower_takes_over_from_a_cancelled_leader(tiny_folder, waits):
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        brake, leader, followers = await lined_up(cluster, waits)
        leader.cancel()
        await eventually(lambda: len(waits) == 2 * FOLLOWERS - 1, "the rest followed a new leader")
        brake.release()
        assert await followers == [reference(tiny_folder, PROMPT, max_tokens=3)] * FOLLOWERS
        await assert_clean(cluster.client)
