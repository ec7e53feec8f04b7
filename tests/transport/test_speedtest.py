import asyncio
import time

import pytest
import torch

from kvrelay.cache.pages import LayerState
from kvrelay.errors import LinkError
from kvrelay.transport.buffers import STAMP_BYTES
from kvrelay.transport.outbound import RateLimiter
from kvrelay.transport.speedtest import SpeedTest

SIZE = 9000


class FaultyUcx:
    """A fake of both `Ucx` and its pipe. It flips one bit in the payloads of the layout named by `faulty_layout`."""

    address = b"fake"
    name = "ucx/fake"
    takes_device_memory = False
    processor_s = staticmethod(time.thread_time)

    def __init__(self):
        self.faulty_layout = None
        self._payloads = asyncio.Queue()

    async def pipe(self, address, tag):
        return self

    async def send(self, buffer):
        self._payloads.put_nowait(buffer.clone())

    async def receive(self, buffer):
        buffer.copy_(await self._payloads.get())
        layout = "contiguous" if len(buffer) == SIZE + STAMP_BYTES else "paged"
        if layout == self.faulty_layout:
            buffer[700] ^= 1

    def close(self):
        pass


@pytest.mark.parametrize("layout", ["contiguous", "paged"])
async def test_one_wrong_bit_fails_the_test(layout):
    source, receiver = (
        SpeedTest([LayerState(1, 2, 8, torch.float32)] * 2, SIZE, RateLimiter(), b"secret") for _ in range(2)
    )
    ucx = FaultyUcx()
    await receiver.connect("receiver", "127.0.0.1", ucx, await source.offer("source", "127.0.0.1", ucx))
    assert [result.layout for result in await receiver.measure(SIZE)] == ["contiguous", "paged", "runs"]
    ucx.faulty_layout = layout
    with pytest.raises(LinkError, match="did not arrive as they were sent"):
        await receiver.measure(SIZE)
    source.cancel()
    receiver.cancel()
