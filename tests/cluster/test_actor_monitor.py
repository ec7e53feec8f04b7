"""Deadlines on the actors and ranks of a worker."""

import asyncio
import contextlib
from unittest.mock import Mock

import ray

from kvrelay.cluster import actor_monitor
from kvrelay.distributed.address import RankAddress
from kvrelay.distributed.followers import Followers
from kvrelay.distributed.messages import Sync, ToFollower
from kvrelay.transport.channel import Listener


def test_an_actor_that_never_finishes_starting_is_restarted(monkeypatch):
    monkeypatch.setattr(ray, "get", Mock(side_effect=ray.exceptions.GetTimeoutError))
    monkeypatch.setattr(ray, "kill", kill := Mock())
    monkeypatch.setattr(
        actor_monitor,
        "time",
        Mock(monotonic=Mock(side_effect=[0, actor_monitor.REPORT_TIMEOUT_S + 1, actor_monitor.START_TIMEOUT_S + 1])),
    )
    monitor = actor_monitor.ActorMonitor("decode-0", Mock)
    monitor.submit("start")
    monitor.collect()
    kill.assert_not_called()
    monitor.collect()
    kill.assert_called_once_with(monitor.actor, no_restart=False)


async def test_a_rank_that_misses_a_deadline_is_lost():
    with contextlib.closing(Listener(lambda _: asyncio.Event().wait(), ToFollower, b"secret")) as silent:
        followers = await Followers.connect(
            [RankAddress("127.0.0.1", await silent.start("127.0.0.1"))], "127.0.0.1", b"secret"
        )
        [reply] = await asyncio.wrap_future(followers.call(Sync(followers.new_query()), deadline_s=0.05))
    assert "did not answer" in reply.problem and followers.lost
