"""Limits the number of HTTP connections, and how long each may wait on its client. uvicorn has neither limit."""

import asyncio
import logging
import time
from typing import Any

import h11
import msgspec
from uvicorn.protocols.http.h11_impl import H11Protocol

from kvrelay.api.output_buffer import UNREAD_S

log = logging.getLogger(__name__)

SPARE_CONNECTIONS = 4096
"""Each protocol takes this many connections more than --max-requests."""
MAX_HEADER_BYTES = 64 << 10
HEADERS_S = 30.0
IDLE_S = 120
"""This exceeds load balancers' idle timeouts. Otherwise one could reuse a connection as it closes, and answer 502."""
CHECK_EVERY_S = 1.0


class Connections:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._open: set[_Connection] = set()

    def protocol(self) -> type[H11Protocol]:
        """Return the class that uvicorn is to make for each connection."""
        return type("Connection", (_Connection,), {"registry": self})

    def add(self, connection: "_Connection") -> None:
        """Add a connection. At the limit, evict the one that is idle longest, so that silent ones lock nobody out."""
        if len(self._open) >= self._limit:
            idle = min((other for other in self._open if other.is_idle), key=lambda c: c.active_at, default=None)
            if idle is None:
                connection.refuse(503, f"the server has its limit of {self._limit:,} HTTP connections")
                return
            self.remove(idle)
            idle.transport.abort()
        self._open.add(connection)

    def remove(self, connection: "_Connection") -> None:
        self._open.discard(connection)

    async def enforce_deadlines(self) -> None:
        while True:
            await asyncio.sleep(CHECK_EVERY_S)
            now = time.monotonic()
            for connection in list(self._open):
                try:
                    connection.enforce_deadlines(now)
                except Exception:  # One connection's failure must not stop the checks on the others.
                    log.exception("Cannot check an HTTP connection's deadlines")
                    self.remove(connection)


class _Connection(H11Protocol):
    registry: Connections

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.active_at = time.monotonic()
        self._headers_due_at: float | None = self.active_at + HEADERS_S
        self._unsent_bytes = 0
        self._sent_at = self.active_at
        self.registry.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.registry.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._between_requests and self._headers_due_at is None:
            self._headers_due_at = time.monotonic() + HEADERS_S
        previous = self.cycle
        super().data_received(data)
        discarded_a_body = self.conn.their_state is h11.IDLE and not self.conn.trailing_data[0]
        if self.cycle is not previous:
            self._headers_due_at = None
        elif discarded_a_body and previous:  # The rest of a refused request has arrived.
            self._headers_due_at = time.monotonic() + IDLE_S

    def on_response_complete(self) -> None:
        self.active_at = time.monotonic()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._sent_at = time.monotonic()
        super().resume_writing()

    @property
    def is_idle(self) -> bool:
        return self._between_requests and not (self.transport.is_closing() or self.transport.get_write_buffer_size())

    def enforce_deadlines(self, now: float) -> None:
        if self.scheme == "https" and self.transport.is_closing():
            return  # asyncio gives TLS's shutdown a deadline, and the transport may no longer be usable.
        unsent_bytes = self.transport.get_write_buffer_size()
        if not unsent_bytes or unsent_bytes != self._unsent_bytes:
            self._unsent_bytes = unsent_bytes
            self._sent_at = now
        if now - self._sent_at > UNREAD_S:
            self.transport.abort()  # `close` would wait for the client to read.
        elif self._headers_due_at and now > self._headers_due_at and not self.transport.is_closing():
            if self.conn.their_state is h11.IDLE and self.conn.trailing_data[0]:
                self.refuse(408, f"the headers took longer than the limit of {HEADERS_S:g} s")
            else:
                self.transport.close()

    def refuse(self, status: int, message: str) -> None:
        body = msgspec.json.encode({"error": {"message": message}})
        headers = [("content-type", "application/json"), ("content-length", str(len(body))), ("connection", "close")]
        for event in (h11.Response(status_code=status, headers=headers), h11.Data(body), h11.EndOfMessage()):
            self.transport.write(self.conn.send(event))
        self.transport.close()

    @property
    def _between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete
