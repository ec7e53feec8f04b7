"""How a link's payloads travel. Its messages always go over its TCP channel."""

from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay.transport.channel import Channel, LinkError
from kvrelay.transport.wire import MAX_PAYLOAD_BYTES, STAMP_BYTES

Bytes = NDArray[np.uint8]


class Pipe(Protocol):
    """Carries contiguous buffers in order. Failures are LinkErrors."""

    @property
    def name(self) -> str: ...

    async def send(self, buffer: Bytes) -> None: ...

    async def receive(self, buffer: Bytes) -> None: ...

    def close(self) -> None: ...


class TcpPipe:
    """Each payload follows its announcement on the channel itself."""

    name = "tcp"

    def __init__(self, channel: Channel[Any]) -> None:
        self._channel = channel

    async def send(self, buffer: Bytes) -> None:
        await self._channel.send_bytes(buffer.tobytes())

    async def receive(self, buffer: Bytes) -> None:
        buffer.data[:] = await self._channel.receive_bytes(len(buffer))

    def close(self) -> None:
        self._channel.close()


class Staging:
    """One end's buffer for payloads, which it moves one at a time.

    A pipe never touches the pool. So a receive that cannot be cancelled, as UCX's cannot, does no harm
    when it lands after its request has gone.
    """

    def __init__(self, pipe: Pipe) -> None:
        self.pipe = pipe
        self._bytes = np.zeros(MAX_PAYLOAD_BYTES + STAMP_BYTES, dtype=np.uint8)
        self.buffer = torch.from_numpy(self._bytes)[:MAX_PAYLOAD_BYTES]
        self._payloads = 0

    async def send(self, size: int) -> None:
        self._bytes.data[size : size + STAMP_BYTES] = self._next_stamp()
        await self.pipe.send(self._bytes[: size + STAMP_BYTES])

    async def receive(self, size: int) -> None:
        stamp = self._bytes[size : size + STAMP_BYTES]
        stamp.fill(0)
        await self.pipe.receive(self._bytes[: size + STAMP_BYTES])
        if stamp.tobytes() != self._next_stamp():
            raise LinkError(f"a payload of {size} bytes arrived short or out of order")

    def _next_stamp(self) -> bytes:
        self._payloads += 1
        return self._payloads.to_bytes(STAMP_BYTES, "big")
