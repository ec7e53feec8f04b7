"""A job that this worker decodes, from a prompt that it computes itself or state that it restores."""

import asyncio
import time
from collections.abc import Callable

from msgspec.structs import replace

from kvrelay.distributed.links import Links
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Purpose, State
from kvrelay.errors import LinkError
from kvrelay.kv_transfer.restoration import Restoration
from kvrelay.kv_transfer.whole import WholeRestoration
from kvrelay.protocol.job import Fetched, Job, JobEvent, Offered, Reserved, Settled
from kvrelay.routing.costs import StateSizes
from kvrelay.transport.wire import Peer


class DecodeJob:
    """Call `generate`; or `reserve`, `restore` if there is a source, and `resume` or `settle`. Cancel at any time."""

    def __init__(self, engine: Engine, job: Job, emit: Callable[[JobEvent], None]) -> None:
        self._engine = engine
        self._sequence = engine.sequence(job, Purpose.GENERATE, emit)
        self._restoration: Restoration | None = None
        self._dialling: asyncio.Task[None] | None = None
        self._when_restored: Callable[[int], None] | None = None

    def generate(self) -> None:
        self._engine.submit(self._sequence)

    def reserve(self) -> None:
        self._sequence.purpose, self._sequence.archives = Purpose.RECEIVE, False
        self._sequence.on_ready = self._on_reserved
        self._engine.submit(self._sequence)

    def restore(self, links: Links, source: Peer, offer: Offered, sizes: StateSizes) -> None:
        kind = WholeRestoration if sizes.snapshot else Restoration
        restoration = kind(self._engine, self._sequence, offer, sizes, self._on_fetched, self._go_on)
        self._restoration = restoration

        async def dial() -> None:
            try:
                restoration.use(await links.link_to(source))
            except LinkError as error:
                restoration.give_up_source(str(error))

        link = links.by_source.get(source)
        if link and link.alive:
            restoration.use(link)
        else:
            restoration.use(None)
            self._dialling = asyncio.create_task(dial())

    def resume(self, first_token: int | None) -> None:
        """Decode once the state is here. Without a first token the source has failed, and is not waited for."""
        asked_at = time.monotonic()

        def join_batch(restored: int) -> None:
            self._sequence.restore_s = time.monotonic() - asked_at
            self._engine.resume(self._sequence, restored, [] if first_token is None else [first_token])

        if self._restoration and first_token is None:
            self._restoration.give_up_source("the source failed")
        elif self._restoration:
            self._restoration.source_finished()
        self._when_restored = join_batch
        self._go_on()

    def settle(self) -> None:
        """Once the state is here, leave it in the cache for another job to find."""

        def leave(restored: int) -> None:
            self._engine.batcher.settle(self._sequence, restored)
            self._engine.release(self._sequence)
            self._sequence.emit(Settled(self._sequence.job.id, self._sequence.spans.take()))

        self._when_restored = leave
        self._go_on()

    def cancel(self) -> None:
        if self._dialling:
            self._dialling.cancel()
        self._engine.release(self._sequence)

    def _on_reserved(self) -> None:
        self._sequence.on_ready = None
        self._sequence.emit(Reserved(self._sequence.job.id, self._sequence.computed))

    def _on_fetched(self, fetched: Fetched) -> None:
        self._sequence.emit(replace(fetched, spans=self._sequence.spans.take()))

    def _go_on(self) -> None:
        restoration, sequence = self._restoration, self._sequence
        if self._when_restored and sequence.state is State.HOLDING and (restoration is None or restoration.complete):
            self._when_restored(max(sequence.computed, restoration.end if restoration else 0))
