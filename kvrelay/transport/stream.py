"""A TCP connection that reads straight into the caller's buffer.

asyncio's own streams allocate and copy the data three times, which limits a fast link to a fraction of its rate.
"""

import asyncio
import socket
from collections.abc import Callable
from typing import cast

from kvrelay.errors import LinkError

KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 25_000}
"""These socket options end a connection whose peer has vanished."""
READ_AHEAD_BYTES = 64 << 10
WRITE_BYTES = 1 << 20
"""asyncio copies whatever the kernel does not accept at once, so `send` writes only this much at a time."""


class TcpStream(asyncio.BufferedProtocol):
    """At most one task may be reading at a time, and at most one may be in `send`."""

    def __init__(self, on_connected: Callable[["TcpStream"], None] = lambda _: None) -> None:
        self._on_connected = on_connected
        self._ahead = memoryview(bytearray(READ_AHEAD_BYTES))
        self._start = self._end = 0
        self._unfilled: memoryview | None = None
        self._filled = asyncio.Event()
        self._flushed = asyncio.Event()
        self._problem: str | None = None

    def write(self, content: bytes) -> None:
        """Queue bytes without waiting. They are dropped if the connection is lost."""
        if not self._transport.is_closing():
            self._transport.write(content)

    async def send(self, content: memoryview) -> None:
        """Return once the kernel has accepted every byte. The caller may then reuse the memory."""
        for start in range(0, len(content), WRITE_BYTES):
            if not self._transport.is_closing():
                self._transport.write(content[start : start + WRITE_BYTES])
                await self._flushed.wait()
            if self._transport.is_closing():
                raise LinkError(self._problem or "the connection was closed")

    async def read(self, size: int) -> bytearray:
        content = bytearray(size)
        await self.read_into(memoryview(content))
        return content

    async def read_into(self, buffer: memoryview) -> None:
        count = min(len(buffer), self._end - self._start)
        buffer[:count] = self._ahead[self._start : self._start + count]
        self._start += count
        if self._start == self._end:
            self._start = self._end = 0
            self._transport.resume_reading()
        if count == len(buffer):
            return
        self._unfilled = buffer[count:]
        try:
            while self._unfilled:
                if self._problem:
                    raise LinkError(self._problem)
                self._filled.clear()
                await self._filled.wait()
        finally:
            self._unfilled = None

    def close(self) -> None:
        """Close at once and drop any unsent bytes, so that a stalled peer cannot hold on to memory."""
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # Writing pauses while any byte is buffered. A plain transport pauses above the limit, and a TLS one at it.
        self._transport.set_write_buffer_limits(1 if transport.get_extra_info("ssl_object") else 0)
        connection = transport.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in KEEP_ALIVE.items():
            if hasattr(socket, option):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        self._flushed.set()
        self._on_connected(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._unfilled if self._reads_directly() and self._unfilled else self._ahead[self._end :]

    def buffer_updated(self, nbytes: int) -> None:
        if self._unfilled:
            if not self._reads_directly():
                self._end = nbytes
                nbytes = min(nbytes, len(self._unfilled))
                self._unfilled[:nbytes] = self._ahead[:nbytes]
                self._start = nbytes
                if self._start == self._end:
                    self._start = self._end = 0
            self._unfilled = self._unfilled[nbytes:]
            if not self._unfilled:
                self._filled.set()
        else:
            self._end += nbytes
        if self._end == len(self._ahead):
            self._transport.pause_reading()

    def pause_writing(self) -> None:
        self._flushed.clear()

    def resume_writing(self) -> None:
        self._flushed.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._problem = f"the connection was lost: {exc}" if exc else "the connection was closed"
        self._filled.set()
        self._flushed.set()

    def _reads_directly(self) -> bool:
        """A short read goes through the read-ahead buffer, so that one system call also gets the bytes after it."""
        return self._unfilled is not None and len(self._unfilled) >= 1024
