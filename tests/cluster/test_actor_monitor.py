"""Deadlines on the actors and ranks of a worker."""

import asyncio
import contextlib
from unittest.mock import Mock

import ray

from kvrelay.cluster import actor_monitor as watch
from kvrelay.distributed.address import RankAddress
from kvrelay.distributed.followers import Followers
from kvrelay.distributed.messages import Sync, ToFollower
from kvrelay.transport.channel import Listener


def test_an_actor_that_never_finishes_starting_is_restarted(monkeypatch):
    monkeypatch.setattr(ray, "get", Mock(side_effect=ray.exceptions.GetTimeoutError))
    monkeypatch.setattr(ray, "kill", kill := Mock())
    monkeypatch.setattr(watch, "time", Mock(monotonic=Mock(side_effect=[0, watch.FROZEN_S + 1, watch.STARTING_S + 1])))
    watched = watch.ActorMonitor("decode-0", Mock)
    watched.begin("start")
    watched.collect()
    kill.assert_not_called()
    watched.collect()
    kill.assert_called_once_with(watched.actor, no_restart=False)


async def test_a_rank_that_misses_a_deadline_is_lost():
    with contextlib.closing(Listener(lambda _: asyncio.Event().wait(), ToFollower, b"secret")) as silent:
        followers = await Followers.connect(
            [RankAddress("127.0.0.1", await silent.start("127.0.0.1"))], "127.0.0.1", b"secret"
        )
        [answer] = await asyncio.wrap_future(followers.call(Sync(followers.new_query()), deadline_s=0.05))
    assert "did not answer" in answer.problem and followers.lost
