"""Typed messages over a TCP connection: a 4-byte length, then MessagePack."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import msgspec

Incoming = TypeVar("Incoming")

MAX_MESSAGE_BYTES = 64 << 20
STREAM_BUFFER_BYTES = 1 << 20


class LinkError(Exception):
    """The other side is gone, refused us, or broke the protocol. The connection cannot be used again."""


class Channel(Generic[Incoming]):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, incoming: Any) -> None:
        self._reader = reader
        self._writer = writer
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)

    def send(self, message: object) -> None:
        """Queue a message. A lost connection drops it, and shows in `receive`."""
        body = msgspec.msgpack.encode(message)
        if not self._writer.is_closing():
            self._writer.write(len(body).to_bytes(4, "little") + body)

    async def receive(self) -> Incoming:
        size = int.from_bytes(await self.receive_bytes(4), "little")
        if size > MAX_MESSAGE_BYTES:
            raise LinkError(f"the peer announced a message of {size} bytes; the limit is {MAX_MESSAGE_BYTES}")
        try:
            return self._decoder.decode(await self.receive_bytes(size))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise LinkError(f"the peer sent a malformed message: {error}") from error

    async def send_bytes(self, content: bytes | memoryview) -> None:
        """Nothing else may be sent until this returns. The content is then the caller's again."""
        try:
            # In slices, because asyncio moves all that it has buffered after each part that it sends.
            for start in range(0, len(content), STREAM_BUFFER_BYTES):
                if self._writer.is_closing():
                    raise LinkError("the connection was closed")
                self._writer.write(bytes(content[start : start + STREAM_BUFFER_BYTES]))
                await self._writer.drain()
        except OSError as error:
            raise LinkError(f"the connection was lost: {error}") from error

    async def receive_into(self, buffer: memoryview) -> None:
        for start in range(0, len(buffer), STREAM_BUFFER_BYTES):
            part = buffer[start : start + STREAM_BUFFER_BYTES]
            part[:] = await self.receive_bytes(len(part))

    async def receive_bytes(self, size: int) -> bytes:
        try:
            return await self._reader.readexactly(size)
        except asyncio.IncompleteReadError as error:
            raise LinkError("the connection was closed") from error
        except OSError as error:
            raise LinkError(f"the connection was lost: {error}") from error

    def close(self) -> None:
        """Close now. What the operating system has not yet taken is dropped, so a stalled peer holds nothing."""
        self._writer.transport.abort()


async def connect(host: str, port: int, incoming: Any) -> Channel[Any]:
    try:
        return Channel(*await asyncio.open_connection(host, port, limit=STREAM_BUFFER_BYTES), incoming)
    except OSError as error:
        raise LinkError(f"cannot connect to {host}:{port}: {error}") from error


class Listener:
    """Runs `serve` for each connection to a port that the system picks, and closes the connection after it."""

    def __init__(self, serve: Callable[[Channel[Any]], Awaitable[None]], incoming: Any) -> None:
        self._serve = serve
        self._incoming = incoming
        self._server: asyncio.Server | None = None
        self._connections: set[asyncio.Task[None]] = set()

    async def start(self, host: str) -> int:
        self._server = await asyncio.start_server(self._accept, host, 0, limit=STREAM_BUFFER_BYTES)
        port: int = self._server.sockets[0].getsockname()[1]
        return port

    def close(self) -> None:
        if self._server:
            self._server.close()
        for connection in self._connections:
            connection.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = asyncio.create_task(self._run(Channel(reader, writer, self._incoming)))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)

    async def _run(self, channel: Channel[Any]) -> None:
        try:
            await self._serve(channel)
        except (LinkError, TimeoutError):
            pass  # how every connection ends; the side that dialled reports it
        finally:
            channel.close()
