"""Runs a pipelined prefill, which leaves a prompt's whole blocks in the prefix cache of its last stage's worker.

1. Every stage is sent Reserve. The first starts to compute as soon as it has its blocks.
2. Every later stage is sent Restore, which names the stage before it. engine/stage_restore.py does the rest.
3. A stage is freed once the next has answered Fetched. The last answers Settled, and the job itself then starts there.

Nothing here has to recover from a failure. A stage whose source fails computes the earlier layers itself, and the job
computes whatever the pipeline did not.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from itertools import pairwise

from msgspec.structs import replace

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.gateway.attempt_stats import AttemptStats
from kvrelay.gateway.inbox import Inbox
from kvrelay.gateway.prefix_copy import prefix_job
from kvrelay.gateway.worker_client import Lost, WorkerClient
from kvrelay.protocol import messages
from kvrelay.protocol.job import Failed, Fetched, Job, JobEvent, LayerRange, Offered, Progress, Reserved, Settled
from kvrelay.routing.pipeline import Pipeline
from kvrelay.routing.prediction import COPY_RESERVE_TIMEOUT_S


class _Abandoned(Exception):
    """The pipeline cannot start, or its last stage has failed."""


class PipelinedPrefill:
    """The stages count as load on their workers from the pipeline's creation until `close`."""

    def __init__(
        self, job: Job, keys: list[bytes], plan: Pipeline, workers: Mapping[str, WorkerClient], stats: AttemptStats
    ) -> None:
        self._job = replace(prefix_job(job, plan.tokens), reports_progress=job.reports_progress)
        self._plan = plan
        self._stats = stats
        self._inbox = Inbox[WorkerClient]()
        self._workers = [workers[stage.worker] for stage in plan.stages]
        for worker, stage in zip(self._workers, plan.stages, strict=True):
            is_last = worker is self._workers[-1]  # The job itself is in that worker's backlog already.
            worker.assign(self._job, keys[: plan.tokens // BLOCK_TOKENS] if is_last else [], self._inbox)
            worker.add_backlog(self._job, 0.0 if is_last else stage.compute_s)

    async def run(self, on_progress: Callable[[int], None]) -> None:
        started = time.monotonic()
        try:
            with contextlib.suppress(_Abandoned):
                resident = await self._reserve()
                for source, receiver in pairwise(self._workers):
                    offer = Offered(self._job.id, self._plan.tokens, resident[source], 0, 0.0)
                    receiver.send(messages.Restore(source.info.peer, offer))
                self._workers[-1].send(messages.Settle(self._job.id))
                await self._follow(on_progress)
                self._stats.pipelined_tokens = self._plan.tokens - resident[self._workers[-1]]
        finally:
            self.close()
            self._stats.timeline.abandon_pending()
            self._stats.pipeline_s = time.monotonic() - started

    def close(self) -> None:
        for worker in self._workers:
            worker.free(self._job)

    async def _reserve(self) -> dict[WorkerClient, int]:
        """Return the tokens that each stage has cached. The wait is short, as each holds its blocks meanwhile."""
        for worker, stage in zip(self._workers, self._plan.stages, strict=True):
            worker.send(messages.Reserve(replace(self._job, stage=LayerRange(stage.layers.start, stage.layers.stop))))
        self._stats.timeline.start_prefill(self._workers[-1].id)
        resident: dict[WorkerClient, int] = {}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(COPY_RESERVE_TIMEOUT_S):
                while len(resident) < len(self._workers) and not self._stats.pipeline_problem:
                    worker, event = await self._next_event()
                    if isinstance(event, Reserved):
                        resident[worker] = event.resident
        if len(resident) < len(self._workers):
            self._stats.pipeline_problem = self._stats.pipeline_problem or "a stage got no blocks in time"
            raise _Abandoned
        return resident

    async def _follow(self, on_progress: Callable[[int], None]) -> None:
        while True:
            worker, event = await self._next_event()
            match event:
                case Progress(tokens=tokens):
                    on_progress(tokens)
                case Fetched():
                    self._stats.pipeline_problem = self._stats.pipeline_problem or event.problem
                    self._stats.stages[worker.id] = event
                    for earlier in self._workers[: self._workers.index(worker)]:
                        earlier.free(self._job)
                case Settled():
                    self._stats.timeline.record_spans(worker.id, event.spans)
                    return

    async def _next_event(self) -> tuple[WorkerClient, JobEvent]:
        worker, event = await self._inbox.get()
        index, stats = self._workers.index(worker), self._stats
        is_last = worker is self._workers[-1]
        match event:
            case Fetched():
                stats.timeline.record_stage(worker.id, self._workers[index - 1].id, event.spans, is_last)
            case Lost(cause="drained") if worker.id != stats.placement.decode.id:
                pass  # A draining worker finishes a prefill, unless the job must leave it anyway.
            case Failed() | Lost():
                problem = (
                    event.describe(worker.id) if isinstance(event, Lost) else f"{worker.id} failed: {event.reason}"
                )
                stats.pipeline_problem = stats.pipeline_problem or problem
                if is_last:
                    raise _Abandoned
                if isinstance(event, Lost):
                    stats.losses.append(event.cause)
                worker.free(self._job)
        return worker, event
