import pytest
import torch

from kvrelay.cache.pages import LayerState
from kvrelay.errors import LinkError
from kvrelay.transport.outbound import RateLimiter
from kvrelay.transport.speedtest import SpeedTest


@pytest.mark.parametrize("layout", ["contiguous", "paged"])
async def test_one_wrong_bit_fails_the_test(layout):
    source, receiver = (
        SpeedTest([LayerState(1, 2, 8, torch.float32)] * 2, 9000, RateLimiter(), b"secret") for _ in range(2)
    )
    await receiver.connect("receiver", "127.0.0.1", None, await source.offer("source", "127.0.0.1", None))
    assert [result.layout for result in await receiver.measure(9000)] == ["contiguous", "paged"]
    spoilt = source._buffer.bytes if layout == "contiguous" else source._store.layers[1].view(torch.uint8).flatten()
    spoilt[700] ^= 1
    with pytest.raises(LinkError, match="did not arrive as they were sent"):
        await receiver.measure(9000)
    source.cancel()
    receiver.cancel()
