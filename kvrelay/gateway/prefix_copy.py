"""Restores a prefix that one worker has cached into another's cache, ahead of the job that needs it."""

import asyncio
import contextlib
import time
from typing import TypeVar

from msgspec.structs import replace

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.gateway.attempt_stats import AttemptStats
from kvrelay.gateway.worker_client import Inbox, Lost, WorkerClient
from kvrelay.protocol import messages
from kvrelay.protocol.job import Failed, Fetched, Job, JobEvent, Offered, Reserved, Sampling, Settled
from kvrelay.routing.load_tracker import LinkLoad
from kvrelay.routing.prediction import PrefixCopy

Event = TypeVar("Event", bound=JobEvent)


class _CalledOff(Exception):
    pass


async def copy_prefix(
    job: Job, keys: list[bytes], copy: PrefixCopy, source: WorkerClient, receiver: WorkerClient, stats: AttemptStats
) -> None:
    """It never fails: whatever does not arrive, the job computes."""
    started = time.monotonic()
    inbox = Inbox()
    # One token more, because a prompt's last is never looked up. Exact, because the state is for the cache.
    prefix = replace(
        job,
        id=f"{job.id}-prefix",
        prompt=job.prompt[: copy.tokens + 1],
        sampling=Sampling(1),
        codec="exact",
        answered=0,
        reports_progress=False,
    )

    async def expect(kind: type[Event]) -> Event:
        while True:
            worker, event = await inbox.get()
            if isinstance(event, kind):
                return event
            if worker is source and isinstance(event, Lost) and event.loss == "drained":
                continue
            if isinstance(event, Failed | Lost) and (worker is receiver or kind is Offered):
                raise _CalledOff

    for worker in (source, receiver):
        worker.assign(prefix, keys[: copy.tokens // BLOCK_TOKENS], inbox)
    LinkLoad(source.load_tracker, receiver.load_tracker).add(prefix.id, copy.plan.link_s)
    try:
        with contextlib.suppress(_CalledOff, TimeoutError):
            async with asyncio.timeout(copy.reserve_timeout_s):
                source.send(messages.Lend(prefix))
                offer = await expect(Offered)
                receiver.send(messages.Reserve(prefix))
                resident = (await expect(Reserved)).resident
            receiver.send(messages.Restore(source.info.peer, offer))
            receiver.send(messages.Settle(prefix.id))
            stats.timeline.await_transfer(receiver.id, source.id)
            fetched = await expect(Fetched)
            stats.timeline.note_fetched(receiver.id, fetched)
            source.free(prefix)
            stats.timeline.note_restored(receiver.id, (await expect(Settled)).spans)
            stats.copied, stats.copied_tokens = fetched, max(0, offer.tokens - resident)
    finally:
        source.free(prefix)
        receiver.free(prefix)
        stats.timeline.give_up()
        stats.copy_s = time.monotonic() - started
