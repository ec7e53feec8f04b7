"""Typed messages over TCP, each a 4-byte length and then MessagePack. Every address but loopback uses TLS."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

import msgspec

from kvrelay.errors import LinkError
from kvrelay.transport.handshake import HANDSHAKE_S, authenticate
from kvrelay.transport.stream import READ_AHEAD_BYTES, TcpStream
from kvrelay.transport.tls import context_for

Incoming = TypeVar("Incoming")

MAX_MESSAGE_BYTES = 64 << 20


class Channel(Generic[Incoming]):
    def __init__(self, stream: TcpStream, incoming: Any) -> None:
        self.stream = stream
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)

    def send(self, message: object) -> None:
        """Queue a message. If the connection is lost, the message is dropped and `receive` raises LinkError."""
        body = msgspec.msgpack.encode(message)
        self.stream.write(len(body).to_bytes(4, "little") + body)

    async def receive(self) -> Incoming:
        size = int.from_bytes(await self.stream.read(4), "little")
        if size > MAX_MESSAGE_BYTES:
            raise LinkError(f"the peer announced a message of {size} bytes; the limit is {MAX_MESSAGE_BYTES}")
        # Read in parts, so that a peer cannot make us allocate memory just by announcing a large size.
        parts = [
            await self.stream.read(min(size - start, READ_AHEAD_BYTES)) for start in range(0, size, READ_AHEAD_BYTES)
        ]
        try:
            return self._decoder.decode(b"".join(parts))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise LinkError(f"the peer sent a malformed message: {error}") from error

    def close(self) -> None:
        self.stream.close()


async def connect(host: str, port: int, incoming: Any, secret: bytes) -> Channel[Any]:
    tls = context_for(host, secret, server=False)
    with ExitStack() as on_failure:
        try:
            async with asyncio.timeout(HANDSHAKE_S):
                _, stream = await asyncio.get_running_loop().create_connection(TcpStream, host, port, ssl=tls)
                on_failure.callback(stream.close)
                await authenticate(stream, secret, is_client=True)
        except TimeoutError:
            raise LinkError(f"no answer from {host}:{port} in {HANDSHAKE_S:g} s") from None
        except ssl.SSLCertVerificationError as error:
            raise LinkError(f"the peer at {host}:{port} does not know the cluster's secret") from error
        except OSError as error:
            raise LinkError(f"cannot connect to {host}:{port}: {error}") from error
        on_failure.pop_all()
    return Channel(stream, incoming)


class Listener:
    """Listens on a free port. For each peer that knows the secret, it runs `serve` and then closes the connection."""

    def __init__(self, serve: Callable[[Channel[Any]], Awaitable[None]], incoming: Any, secret: bytes) -> None:
        self._serve = serve
        self._secret = secret
        self._incoming = incoming
        self._server: asyncio.Server | None = None
        self._connections: set[asyncio.Task[None]] = set()

    async def start(self, host: str) -> int:
        tls = context_for(host, self._secret, server=True)
        self._server = await asyncio.get_running_loop().create_server(
            lambda: TcpStream(self._accept), host, 0, ssl=tls, ssl_handshake_timeout=HANDSHAKE_S if tls else None
        )
        port: int = self._server.sockets[0].getsockname()[1]
        return port

    def close(self) -> None:
        if self._server:
            self._server.close()
        for connection in self._connections:
            connection.cancel()

    def _accept(self, stream: TcpStream) -> None:
        connection = asyncio.create_task(self._run(Channel(stream, self._incoming)))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)

    async def _run(self, channel: Channel[Any]) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_S):
                await authenticate(channel.stream, self._secret, is_client=False)
            await self._serve(channel)
        except (LinkError, TimeoutError):
            pass  # Every connection ends this way. The side that connected reports the error.
        finally:
            channel.close()
