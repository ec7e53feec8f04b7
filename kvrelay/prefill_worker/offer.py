"""An offer is KV cache that this worker holds for a peer: a prompt that it prefills, or a prefix that it has cached.

1. Making an `Offer` submits the job. Once the job has blocks, the gateway gets `Offered` and passes it to the peer.
2. The peer fetches what it wants. kv_transfer/sender.py serves each layer as soon as a step has written it.
3. A prefill ends in the first token, which goes to the gateway.
4. The blocks stay held until the gateway frees the job, or until no peer has read them for `UNCLAIMED_S`.
"""

import asyncio
from collections.abc import Callable

from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Purpose
from kvrelay.kv_transfer.connector import KVConnector
from kvrelay.protocol.job import Job, JobEvent, Offered, Token

UNCLAIMED_S = 60.0
"""A peer that comes for the KV cache later than this recomputes it."""


class Offer:
    def __init__(
        self, engine: Engine, connector: KVConnector, job: Job, purpose: Purpose, emit: Callable[[JobEvent], None]
    ) -> None:
        self._engine = engine
        self._connector = connector
        self._job = job
        self._emit = emit
        self._complete_at = Token if purpose is Purpose.OFFER else Offered
        self._expiry: asyncio.TimerHandle | None = None
        engine.submit(job, purpose, self._on_event)

    def hold_while_idle(self) -> None:
        with self._engine.commands() as scheduler:
            scheduler.hold_while_idle(self._job.id)

    def cancel(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        self._engine.cancel(self._job.id)

    def _on_event(self, event: JobEvent) -> None:
        self._emit(event)
        if isinstance(event, self._complete_at):
            self._restart_expiry()

    def _restart_expiry(self) -> None:
        self._connector.senders[self._job.id].was_read = False
        self._expiry = asyncio.get_running_loop().call_later(UNCLAIMED_S, self._expire_if_unclaimed)

    def _expire_if_unclaimed(self) -> None:
        if (sender := self._connector.senders.get(self._job.id)) and sender.was_read:
            self._restart_expiry()
        else:
            self.cancel()
