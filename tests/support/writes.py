"""Writes from a link straight into the pool, at a tiny model's sizes, and from senders that freeze during them."""

import asyncio

from kvrelay.transport import runs
from kvrelay.transport.pipe import TcpPipe


def never_pack(monkeypatch):
    monkeypatch.setitem(runs.SHORTEST_MESSAGE_BYTES, "cpu", 0)


class FrozenWrites:
    """Acts as UCX can: a write that is frozen outlives its link, and scribbles on its blocks when it thaws."""

    def __init__(self, monkeypatch):
        self.frozen = 0
        self._to_freeze, self._thawed = 0, asyncio.Event()
        never_pack(monkeypatch)
        receive_all = TcpPipe.receive_all

        async def receive_or_freeze(pipe, messages):
            if self._to_freeze and self._is_target(messages[0]):
                self._to_freeze -= 1
                self.frozen += 1
                await self._thawed.wait()
                for message in messages:
                    message.fill_(0xFF)  # This is a NaN in every floating-point type.
            await receive_all(pipe, messages)

        monkeypatch.setattr(TcpPipe, "receive_all", receive_or_freeze)

    def freeze_next(self, pool=None):
        """Freeze the next write into this PageStore, or into any."""
        self._to_freeze, self._pool = 1, pool
        self._thawed.clear()

    async def thaw(self):
        self._to_freeze = 0
        self._thawed.set()
        await asyncio.sleep(0)

    def _is_target(self, message):
        return not self._pool or message.untyped_storage() is self._pool.layers[0].untyped_storage()
