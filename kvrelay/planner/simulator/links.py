"""Simulated transfers. They carry out a restore's fetches over links that it shares with other restores."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kvrelay.cache.keys import blocks_for
from kvrelay.engine.events import Fetch, FetchProgress, LinkState, RestoreProgress
from kvrelay.planner.simulator.clock import Action, Clock
from kvrelay.routing.costs import PIECE_S, LinkCosts, StateSizes

FETCHES = 8
"""A restore is cut into this many fetches, unless they would be shorter than `PIECE_S`. The server's are finer."""


@dataclass(slots=True)
class Port:
    """A port is one direction of a link, or a cache tier. It carries one payload at a time."""

    free_at: float = 0.0
    payloads: int = 0
    carried_bytes: float = 0.0


@dataclass(slots=True)
class Source:
    """The tokens of an offer or a tier. The step that ends at `writing_until` takes `written` up to `writing`."""

    tokens: int
    written: int
    writing: int
    writing_until: float = 0.0
    on_step: Action | None = None


class SimulatedReceiver:
    """Sends one payload at a time. A payload is as much of the oldest fetch as the source has begun to write."""

    def __init__(
        self,
        clock: Clock,
        source: Source,
        ports: tuple[Port, ...],
        costs: LinkCosts,
        sizes: StateSizes,
        on_progress: Callable[[RestoreProgress], None],
        on_cpu_time: Callable[[float], None],
    ) -> None:
        self._clock = clock
        self._source = source
        self._ports = ports
        self._costs = costs
        self._sizes = sizes
        self._on_progress = on_progress
        self._on_cpu_time = on_cpu_time
        self._positions: dict[Fetch, int] = {}
        """Each open fetch has been sent up to this position."""
        self._sending: Fetch | None = None
        self._arrives_at = 0.0
        source.on_step = self._send

    def start(self, fetch: Fetch) -> None:
        self._positions[fetch] = fetch.start
        self._send()

    def withdraw(self, fetch: Fetch) -> None:
        del self._positions[fetch]

    def report(self, arrived: Fetch | None = None) -> None:
        now, costs = self._clock.now, self._costs
        # A real link's meter sees only the share of the link that this restore gets.
        sharers = max([port.payloads for port in self._ports]) + (0 if self._sending else 1)
        if sharers > 1:
            costs = costs._replace(byte_s=costs.byte_s * sharers)
        fetches, pending_bytes = {}, 0.0
        for fetch, position in self._positions.items():
            size = self._bytes(fetch, position, fetch.end)
            size += (self._arrives_at - now) / costs.byte_s if fetch is self._sending else 0.0
            fetches[fetch] = FetchProgress(size, position - fetch.start)
            pending_bytes += size
        tokens = max(self._source.tokens / FETCHES, PIECE_S / (max(self._sizes.kv, 1) * self._costs.byte_s))
        blocks = blocks_for(int(tokens) + 1)
        link = LinkState("simulated", costs, now, pending_bytes, 1, {"kv": blocks, "hidden": blocks})
        self._on_progress(RestoreProgress(link, fetches, arrived))

    def _bytes(self, fetch: Fetch, start: int, end: int) -> float:
        sizes = self._sizes
        if fetch.form == "snapshot":
            return sizes.snapshot if start < end else 0
        if fetch.form == "hidden":
            return (end - start) * sizes.hidden
        # The fetch's own window starts at a simulated block, which may be far larger than the server's.
        window_start = self._source.tokens - sizes.windowed_tokens(0, self._source.tokens)
        return (end - start) * (sizes.kv - sizes.windowed) + max(0, end - max(start, window_start)) * sizes.windowed

    def _send(self) -> None:
        source = self._source
        if self._sending:
            return
        fetch = next((fetch for fetch, position in self._positions.items() if position < source.writing), None)
        if fetch is None:
            return
        end = fetch.end if fetch.form == "snapshot" else min(fetch.end, source.writing)
        size = self._bytes(fetch, self._positions[fetch], end)
        self._positions[fetch], self._sending = end, fetch
        self._on_cpu_time(size * self._costs.receiving_byte_s)
        # Layers leave as they are written, so KV cache that is being computed arrives no sooner than its step ends.
        self._arrives_at = source.writing_until if min(end, source.tokens) > source.written else 0.0
        for port in self._ports:
            port.free_at = max(port.free_at, self._clock.now) + size * self._costs.byte_s
            port.payloads += 1
            port.carried_bytes += size
            self._arrives_at = max(self._arrives_at, port.free_at)
        self._clock.at(self._arrives_at, partial(self._arrive, fetch))

    def _arrive(self, fetch: Fetch) -> None:
        for port in self._ports:
            port.payloads -= 1
        self._sending = None
        if self._positions.get(fetch) == fetch.end:
            del self._positions[fetch]
            self.report(fetch)
        self._send()
