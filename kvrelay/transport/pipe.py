"""Pipes carry a link's payloads, over TCP or UCX. The link's messages always go over its TCP channel."""

import time
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from kvrelay.errors import LinkError
from kvrelay.transport.buffers import STAMP_BYTES, Buffer, Bytes
from kvrelay.transport.channel import Channel


class Pipe(Protocol):
    """Carries contiguous buffers in order, and raises LinkError on any failure."""

    name: str
    takes_device_memory: bool

    async def send(self, buffer: Tensor) -> None: ...

    async def receive(self, buffer: Tensor) -> None: ...

    async def send_all(self, messages: Sequence[Tensor]) -> None: ...

    async def receive_all(self, messages: Sequence[Tensor]) -> None:
        """Fill each buffer exactly. Unless it is cancelled, this ends only once none can be written any more."""

    def close(self) -> None: ...

    def processor_s(self) -> float:
        """Return the CPU time so far of the threads that move the pipe's bytes, including the calling thread."""


class TcpPipe:
    """Sends each payload on the channel's own connection, right after the `Piece` that announces it."""

    name = "tcp"
    takes_device_memory = False
    processor_s = staticmethod(time.thread_time)

    def __init__(self, channel: Channel[Any]) -> None:
        self._channel = channel

    async def send(self, buffer: Tensor) -> None:
        await self._channel.stream.send(buffer.numpy().data)

    async def receive(self, buffer: Tensor) -> None:
        await self._channel.stream.read_into(buffer.numpy().data)

    async def send_all(self, messages: Sequence[Tensor]) -> None:
        for message in messages:
            await self.send(message)

    async def receive_all(self, messages: Sequence[Tensor]) -> None:
        for message in messages:
            await self.receive(message)

    def close(self) -> None:
        self._channel.close()


class StampedPipe:
    """Ends each packed payload with its serial number, because UCX lets a short message complete a longer receive."""

    def __init__(self, pipe: Pipe) -> None:
        self.name = pipe.name
        self.close = pipe.close
        self.processor_s = pipe.processor_s
        self.unstamped = pipe
        self._payloads = 0

    async def send(self, buffer: Buffer, size: int) -> None:
        overwritten = buffer.get(size, STAMP_BYTES).copy()
        buffer.put(size, self._next_stamp())
        await self.unstamped.send(buffer.bytes[: size + STAMP_BYTES])
        buffer.put(size, overwritten)

    async def receive(self, buffer: Buffer, size: int) -> None:
        if size > buffer.size:
            raise LinkError(f"the peer announced a payload of {size} bytes; the limit is {buffer.size}")
        buffer.put(size, np.zeros(STAMP_BYTES, np.uint8))
        await self.unstamped.receive(buffer.bytes[: size + STAMP_BYTES])
        if buffer.get(size, STAMP_BYTES).tobytes() != self._next_stamp().tobytes():
            raise LinkError(f"a payload of {size} bytes arrived short or out of order")

    def _next_stamp(self) -> Bytes:
        self._payloads += 1
        return np.array([self._payloads], ">u8").view(np.uint8)
