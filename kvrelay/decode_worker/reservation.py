"""A reservation is a job whose KV cache comes from a peer.

1. Making a `Reservation` submits the job. Once it has blocks, the gateway asks the peer for an offer.
2. `restore` links to the peer. engine/restore.py then decides what to fetch and what to recompute.
3. `resume` brings the first token, and the job joins the decode batch once it is restored.
   For a prefix copy, `settle` ends the job then instead, and leaves its blocks in the prefix cache.
"""

import asyncio
from collections.abc import Callable

from kvrelay.distributed.links import Links
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Purpose
from kvrelay.errors import LinkError
from kvrelay.kv_transfer.connector import KVConnector
from kvrelay.kv_transfer.receiver import KVReceiver
from kvrelay.protocol.job import Job, JobEvent, Offered
from kvrelay.transport.wire import Peer


class Reservation:
    def __init__(self, engine: Engine, connector: KVConnector, job: Job, emit: Callable[[JobEvent], None]) -> None:
        self._engine = engine
        self._connector = connector
        self._job = job
        self._dialling: asyncio.Task[None] | None = None
        engine.submit(job, Purpose.RECEIVE, emit)

    def restore(self, links: Links, source: Peer, offer: Offered) -> None:
        """If there is no link to the source yet, the restore starts by recomputing while one is dialled."""
        receiver = self._connector.open_receiver(self._job.id)
        link = links.by_source.get(source)
        if link and link.alive:
            receiver.link = link
        else:
            self._dialling = asyncio.create_task(_dial(links, source, receiver))
        with self._engine.commands() as scheduler:
            scheduler.restore(offer)

    def resume(self, first_token: int | None) -> None:
        with self._engine.commands() as scheduler:
            scheduler.resume(self._job.id, first_token)

    def settle(self) -> None:
        with self._engine.commands() as scheduler:
            scheduler.settle(self._job.id)

    def cancel(self) -> None:
        if self._dialling:
            self._dialling.cancel()
        self._engine.cancel(self._job.id)


async def _dial(links: Links, source: Peer, receiver: KVReceiver) -> None:
    try:
        receiver.link = await links.link_to(source)
    except LinkError as error:
        receiver.report(problem=str(error))
    else:
        receiver.report()
