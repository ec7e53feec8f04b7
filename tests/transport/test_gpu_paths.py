"""How a link between GPUs picks its buffers and adapters. UCX is a fake, and the host stands in for the device."""

import asyncio
import time
from collections import defaultdict

import pytest
import torch

from kvrelay.errors import LinkError
from kvrelay.kernels.reference import ReferenceKernels
from kvrelay.transport import rdma
from kvrelay.transport.agent import TransferAgent
from kvrelay.transport.buffers import STAMP_BYTES, DeviceBuffer, HostBuffer
from kvrelay.transport.outbound import RateLimiter
from kvrelay.transport.pipe import StampedPipe
from kvrelay.transport.wire import Identity

SLOW_S = 0.03


class FakePipe:
    name = "ucx/fake"
    takes_device_memory = True
    processor_s = staticmethod(time.thread_time)

    def __init__(self):
        self._payloads = asyncio.Queue()

    async def send(self, buffer):
        self._payloads.put_nowait(buffer[-STAMP_BYTES:].clone())  # Only the stamp crosses, so a payload takes no time.

    async def receive(self, buffer):
        buffer[-STAMP_BYTES:] = await self._payloads.get()

    def close(self):
        pass


class FakeUcx:
    address = b"fake"
    devices = "fake"

    def __init__(self):
        self._pipes = defaultdict(FakePipe)

    async def pipe(self, address, tag):
        return self._pipes[tag]


@pytest.mark.parametrize(
    ("slow", "broken", "chosen"),
    [(DeviceBuffer, None, HostBuffer), (HostBuffer, None, DeviceBuffer), (DeviceBuffer, HostBuffer, DeviceBuffer)],
)
async def test_a_link_takes_the_faster_kind_of_buffer_that_works(monkeypatch, slow, broken, chosen):
    async def receive(pipe, buffer, size, working=StampedPipe.receive):
        await working(pipe, buffer, size)
        if type(buffer) is broken:
            raise LinkError("UCX failed")
        if type(buffer) is slow and size:
            await asyncio.sleep(SLOW_S)

    monkeypatch.setattr(StampedPipe, "receive", receive)
    kernels, ucx = ReferenceKernels(torch.device("cpu"), torch.float32), FakeUcx()
    source, receiver = (
        TransferAgent(Identity("", "", "", ""), b"secret", lambda _: None, RateLimiter(), device=kernels)
        for _ in range(2)
    )
    peer, _ = [await agent.start("worker", "127.0.0.1", ucx) for agent in (source, receiver)]
    try:
        link = await receiver.link_to(peer)
        assert type(link.buffer) is chosen and await link.probe(100)
    finally:
        receiver.close()
        source.close()


@pytest.mark.parametrize(
    ("ports", "gpus", "rails"), [(0, 0, 1), (2, 0, 2), (2, 1, 2), (8, 8, 1), (10, 8, 1), (32, 8, 4)]
)
def test_a_transfer_uses_as_many_adapters_as_each_gpu_has_to_itself(monkeypatch, tmp_path, ports, gpus, rails):
    for number in range(ports):
        (tmp_path / f"adapters/mlx5_{number}/ports/1").mkdir(parents=True)
    for number in range(gpus):
        (tmp_path / f"gpus/{number}").mkdir(parents=True)
    monkeypatch.setattr(rdma, "ADAPTERS", tmp_path / "adapters")
    monkeypatch.setattr(rdma, "GPUS", tmp_path / "gpus")
    assert rdma.rails_per_transfer() == rails
