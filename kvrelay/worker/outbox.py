"""Batches what a worker sends to one gateway, and adds the updates that keep the gateway's router informed."""

import asyncio
import time
from collections.abc import Callable
from itertools import islice

from kvrelay.engine.load import worker_load
from kvrelay.protocol.job import JobEvent, Token
from kvrelay.protocol.messages import Reply, ToWorker, WorkerState, WorkerUpdate
from kvrelay.routing.views import WorkerLoad
from kvrelay.transport.channel import Channel
from kvrelay.worker.context import WorkerContext

UPDATE_EVERY_S = 0.1
KEYS_PER_UPDATE = 16_384


class Outbox:
    def __init__(self, context: WorkerContext, channel: Channel[ToWorker], is_own_job: Callable[[str], bool]) -> None:
        self._context = context
        self._channel = channel
        self._is_own_job = is_own_job
        self._events: list[JobEvent | Reply | WorkerUpdate] = []
        self._cache_changes = context.cached_keys()
        self._update_due_at = 0.0
        self._sent_state: WorkerState | None = None
        self._load = WorkerLoad()
        self._load_due_at = 0.0
        context.subscribers[self.send_update] = self._cache_changes

    def close(self) -> None:
        del self._context.subscribers[self.send_update]

    def send(self, event: JobEvent | Reply) -> None:
        """The events of one turn of the event loop, such as a whole step's tokens, go in one message."""
        if not self._events:
            asyncio.get_running_loop().call_soon(self._flush)
        self._events.append(event)
        if not isinstance(event, Token) or event.stats:  # Anything but a later token changes the worker's load.
            self._update_due_at = 0.0

    def send_update(self) -> None:
        self._update_due_at = 0.0
        self._flush()

    def _flush(self) -> None:
        events, self._events = self._events, []
        if any(self._cache_changes.values()) or time.monotonic() >= self._update_due_at:
            events.insert(0, self._update())
        if events:
            self._channel.send(events)

    def _update(self) -> WorkerUpdate:
        context, now = self._context, time.monotonic()
        engine, scheduler = context.engine, context.engine.scheduler
        changes = {
            level: list(islice(keys.items(), KEYS_PER_UPDATE)) for level, keys in self._cache_changes.items() if keys
        }
        for level, sent in changes.items():
            for key, _ in sent:
                del self._cache_changes[level][key]
        if any(self._cache_changes.values()):
            asyncio.get_running_loop().call_later(UPDATE_EVERY_S, self._flush)
        self._update_due_at = now + UPDATE_EVERY_S
        if now >= self._load_due_at:  # Measuring the load walks the whole queue, and updates may be frequent.
            sequences = [*scheduler.admitted, *scheduler.waiting]
            self._load = worker_load(sequences, scheduler.slots, scheduler.costs, engine.idle_s, self._is_own_job)
            self._load_due_at = time.monotonic() + UPDATE_EVERY_S
        new_state = None if context.state is self._sent_state else context.state
        self._sent_state = context.state
        return WorkerUpdate(
            new_state,
            self._load,
            scheduler.costs,
            {peer.worker: link.costs for peer, link in context.links.by_source.items() if link.alive},
            context.connector.tier_costs(),
            cached={level: [key for key, cached in sent if cached] for level, sent in changes.items()},
            evicted={level: [key for key, cached in sent if not cached] for level, sent in changes.items()},
        )
