"""Copies a prefix's KV cache from one worker to another, before the job that needs it starts there."""

import asyncio
import contextlib
import time
from typing import TypeVar

from msgspec.structs import replace

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.gateway.attempt_stats import AttemptStats
from kvrelay.gateway.inbox import Inbox
from kvrelay.gateway.worker_client import Lost, WorkerClient
from kvrelay.protocol import messages
from kvrelay.protocol.job import Failed, Fetched, Job, JobEvent, Offered, Reserved, Sampling, Settled
from kvrelay.routing.load_tracker import LinkLoad
from kvrelay.routing.prediction import PrefixCopy

Event = TypeVar("Event", bound=JobEvent)


class _CopyFailed(Exception):
    """A worker that the copy still needs has failed."""


def prefix_job(job: Job, tokens: int) -> Job:
    """Return the job that puts the first `tokens` tokens of a job's prompt in a worker's prefix cache."""
    # The prompt has one extra token, because a prompt's last token is never looked up in the cache.
    # The codec is exact, because other requests may reuse this KV cache.
    return replace(
        job,
        id=f"{job.id}-prefix",
        prompt=job.prompt[: tokens + 1],
        sampling=Sampling(1),
        codec="exact",
        answered=0,
        reports_progress=False,
    )


async def copy_prefix(
    job: Job, keys: list[bytes], copy: PrefixCopy, source: WorkerClient, receiver: WorkerClient, stats: AttemptStats
) -> None:
    """Copy as much as possible. A failure raises nothing, because the job computes whatever did not arrive."""
    started = time.monotonic()
    inbox = Inbox[WorkerClient]()
    prefix = prefix_job(job, copy.tokens)

    async def expect(kind: type[Event]) -> Event:
        while True:
            worker, event = await inbox.get()
            if isinstance(event, kind):
                return event
            if worker is source and isinstance(event, Lost) and event.cause == "drained":
                continue
            if isinstance(event, Failed | Lost) and (worker is receiver or kind is Offered):
                raise _CopyFailed

    for worker in (source, receiver):
        worker.assign(prefix, keys[: copy.tokens // BLOCK_TOKENS], inbox)
    LinkLoad(source.load_tracker, receiver.load_tracker).add(prefix.id, copy.plan.link_s)
    try:
        with contextlib.suppress(_CopyFailed, TimeoutError):
            async with asyncio.timeout(copy.reserve_timeout_s):
                source.send(messages.Lend(prefix))
                offer = await expect(Offered)
                receiver.send(messages.Reserve(prefix))
                resident = (await expect(Reserved)).resident
            receiver.send(messages.Restore(source.info.peer, offer))
            receiver.send(messages.Settle(prefix.id))
            stats.timeline.start_transfer(receiver.id, source.id)
            fetched = await expect(Fetched)
            stats.timeline.record_fetched(receiver.id, fetched)
            source.free(prefix)
            stats.timeline.record_spans(receiver.id, (await expect(Settled)).spans)
            stats.copied = fetched
            stats.copied_tokens = max(0, offer.tokens - resident)
    finally:
        source.free(prefix)
        receiver.free(prefix)
        stats.timeline.abandon_pending()
        stats.copy_s = time.monotonic() - started
