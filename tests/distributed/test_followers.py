import asyncio
import contextlib

from kvrelay.distributed.address import RankAddress
from kvrelay.distributed.followers import Followers
from kvrelay.distributed.messages import Sync, ToFollower
from kvrelay.transport.channel import Listener


async def test_a_rank_that_misses_a_deadline_is_lost():
    with contextlib.closing(Listener(lambda _: asyncio.Event().wait(), ToFollower, b"secret")) as silent:
        followers = await Followers.connect(
            [RankAddress("127.0.0.1", await silent.start("127.0.0.1"))], "127.0.0.1", b"secret"
        )
        [reply] = await asyncio.wrap_future(followers.call(Sync(followers.new_query()), deadline_s=0.05))
    assert "did not answer" in reply.problem and followers.lost
