"""Pages from one device's pool to another's, over a real UCX. That is set up once in a process, hence the children."""

import asyncio
import math
import os
import subprocess
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch

from kvrelay.cache.pages import LayerState, PageStore
from kvrelay.errors import LinkError
from tests.gpu.conftest import DEVICE, triton_kernels
from tests.support.daemons import run_on_daemon_thread


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("ucxx"), reason="needs ucxx")
@pytest.mark.parametrize(("allowed", "buffer"), [("posix,tcp", "DeviceBuffer"), ("tcp", "HostBuffer")])
def test_ucx_is_handed_the_devices_memory_where_that_works(allowed, buffer):
    environment = os.environ | {"UCX_TLS": allowed + ",cuda" * (DEVICE.type == "cuda")}
    command = [sys.executable, "-m", "tests.gpu.test_links"]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert (child.returncode, child.stdout.split()) == (0, [buffer, *["HostBuffer"] * 4]), child.stdout + child.stderr


def full_device():
    return patch("kvrelay.transport.buffers.DeviceBuffer.__init__", side_effect=torch.OutOfMemoryError)


def staging_wins(wins):
    return patch("kvrelay.transport.agent.STAGING_WINS_BELOW", math.inf if wins else 0)


def no_direct_path():
    """Small messages get through, as UCX copies those."""
    from kvrelay.transport.buffers import DeviceBuffer
    from kvrelay.transport.pipe import StampedPipe

    async def receive(pipe, buffer, size, working=StampedPipe.receive):
        await working(pipe, buffer, size)
        if isinstance(buffer, DeviceBuffer) and size > 1 << 16:
            raise LinkError("UCX failed: cannot register the memory")

    return patch.object(StampedPipe, "receive", receive)


async def move_pages():
    from kvrelay.transport.agent import TransferAgent
    from kvrelay.transport.fetcher import Transfer
    from kvrelay.transport.outbound import OfferedBlocks, RateLimiter
    from kvrelay.transport.ucx import Ucx
    from kvrelay.transport.wire import Identity

    class Source:
        def __init__(self):
            self.watchers = set()

        def offered_blocks(self, form):
            return OfferedBlocks(source, [3, 1], [20, 20], 20)

    kernels, ucx, states = triton_kernels(torch.float32), Ucx("127.0.0.1"), [LayerState(2, 2, 8, torch.float32)] * 2
    if DEVICE.type == "cpu":
        ucx.transports.append("cuda_copy")  # the host stands in for the device
    source, target = (PageStore(states, 4, DEVICE, copier=kernels.copier) for _ in range(2))
    for layer in source.layers:
        layer.uniform_(-1, 1)
    ports = [
        TransferAgent(Identity("", "", "", ""), b"secret", lambda _: Source(), RateLimiter(), device=device)
        for device in (kernels, kernels, None, kernels, kernels, kernels)
    ]
    peer, *_ = [await port.start("worker", "127.0.0.1", ucx) for port in ports]
    faults = (staging_wins(False), nullcontext(), full_device(), no_direct_path(), staging_wins(True))
    for receiver, fault in zip(ports[1:], faults, strict=True):
        with fault:
            link, ended = await receiver.link_to(peer), asyncio.Queue()
        assert link.transport.startswith("ucx")
        for encoding, error in (("plain", 0), ("lossless", 0), ("int8", 0.01)):
            for layer in target.layers:
                layer.zero_()
            torch.get_device_module(DEVICE).synchronize()
            link.fetch(Transfer("", "kv", 0, 20, target, [0, 2], lambda _, why, to=ended: to.put_nowait(why), encoding))
            assert await ended.get() is None
            for sent, came in zip(source.layers, target.layers, strict=True):
                torch.testing.assert_close(came[0], sent[3], atol=error, rtol=0)
                torch.testing.assert_close(came[2, :, :, :4], sent[1, :, :, :4], atol=error, rtol=0)
        print(type(link.buffer).__name__)
    for port in ports:
        port.close()


if __name__ == "__main__":
    run_on_daemon_thread(move_pages())
