"""Sees a job through to its last token, over as many journeys as that takes.

When a worker goes, the tokens already sent become part of the prompt of a new job, which is placed like any
other: so it gets whatever state is left in the cluster by the cheapest way. Sampling depends only on the seed and
the position, so the answer is the same.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from msgspec.structs import replace as replace_fields

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.errors import KvrelayError, UnavailableError
from kvrelay.gateway.attempt import Attempt, Deliver, Interrupted, Throttle, deadline_s
from kvrelay.gateway.attempt_stats import AttemptStats
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.worker_client import Loss, WorkerClient
from kvrelay.protocol.job import Job, Sampled
from kvrelay.protocol.messages import short_version
from kvrelay.results import Report, Route
from kvrelay.routing.prefixes import BLOCK_LEVELS

log = logging.getLogger(__name__)

BLAME: dict[Loss, float] = {"lost": 1, "stuck": 1, "failed": 1, "silent": 0.5, "drained": 0}
"""A request can crash a worker, hang it or fail its step, but silence is more often the network's doing."""
SUSPECT, HOPELESS = 2, 8
FAILED_TRIALS = 2
"""One could be chance, where workers are failing for some other reason."""
PROBATION_TOKENS = 4


class RequestRunner:
    def __init__(
        self, gateway: Gateway, job: Job, keys: list[bytes], route: Route | None, patience_s: float, throttle: Throttle
    ) -> None:
        """`keys` are the prompt's. `patience_s` is how long to wait when there is no worker at all."""
        self.holder: asyncio.Future[WorkerClient | None] = asyncio.get_running_loop().create_future()
        """The worker that ends up with the prompt's state, as soon as it has it; None if it was left behind."""
        self.on_progress: Callable[[int], None] = lambda tokens: None
        self.attempts: list[AttemptStats] = []
        self._throttle = throttle
        self._gateway = gateway
        self._job = job
        self._keys = keys
        self._route = route
        self._patience_s = patience_s
        self._answer: list[int] = []
        self._history: list[str] = []
        self._failed_on = ""
        self._blame = 0.0
        self._failed_trials = 0
        self._probation_tokens = PROBATION_TOKENS
        self._probation_ends: int | None = None
        self._last_token_at = 0.0
        self._cached_on_arrival = len(job.prompt)
        """Known only if it had to wait for a leader."""

    @property
    def cached_tokens(self) -> int:
        return min(self._cached_on_arrival, next(stats.cached_tokens for stats in self.attempts if stats.prefills))

    def report(self) -> Report:
        """That of the last journey, after the story of any others."""
        report = replace(self.attempts[-1].report(), weights_version=short_version(self._job.version))
        return replace(report, reason="".join(self._history) + report.reason, recoveries=len(self._history))

    async def run(self, deliver: Deliver, beside: WorkerClient | None = None) -> None:
        def relay(samples: list[Sampled]) -> bool:
            now = time.monotonic()
            self._gateway.inflight_prefixes.remove(self._job, succeeded=True)
            for sampled in samples:
                if self._answer:
                    self._gateway.metrics.token_gap.observe(now - self._last_token_at)
                self._last_token_at = now
                self._answer.append(sampled.token)
            if self._probation_ends is not None and len(self._answer) >= self._probation_ends:
                # Cleared. Each trial is longer, so that one which kills only now and then is caught in the end.
                self._blame, self._failed_trials, self._probation_tokens = 0.0, 0, 2 * self._probation_tokens
                self._end_probation()
            return deliver(samples)

        with self._gateway.running(self._job):
            while True:
                try:
                    await self._travel(await self._begin(beside), relay)
                    self._gateway.router.record_output_length(self._job, len(self._answer))
                    return
                except Interrupted as interruption:
                    self._judge(interruption)
                finally:
                    self._gateway.inflight_prefixes.remove(self._job, succeeded=False)
                    self._end_probation()
                beside = None

    async def _begin(self, beside: WorkerClient | None) -> Attempt:
        router = self._gateway.router
        await self._until_a_worker_is_there()
        while self._blame >= SUSPECT and self._probation_ends is None:
            # A killer's neighbours share its blame. Tried one at a time, only the killer gets more.
            await self._gateway.suspect_lock.acquire()
            self._probation_ends = len(self._answer) + self._probation_tokens
            if not self._gateway.registry.serving(self._job.version):
                self._end_probation()
                await self._until_a_worker_is_there()
        if self._history:
            job = replace_fields(
                self._job,
                id=f"{self._job.id}-again-{len(self._history)}",
                prompt=self._job.prompt + self._answer,
                answered=len(self._answer),
                restore_method="auto",
            )
            return router.place(job, router.keys(job), None, avoid=self._failed_on)
        if beside and self._can_run_beside(beside):
            return router.place_on(self._job, self._keys, beside)
        waited_s = await self._follow_leaders()
        attempt = router.place(self._job, self._keys, self._route)
        attempt.stats.waited_s = waited_s
        prefill, pooled = attempt.stats.placement.prefill, router.cached_blocks(self._keys, ["pool"])
        self._gateway.inflight_prefixes.add(
            self._job, self._keys, pooled, deadline_s(prefill.queue_s + prefill.compute_s)
        )
        return attempt

    def _can_run_beside(self, holder: WorkerClient) -> bool:
        if holder.info.sizes.snapshot:
            return False  # a hand-off brings a snapshot of the prompt's very end, from which no other choice can start
        return holder.available and holder.has(self._job.version) and holder.load_tracker.free_slots > 0

    async def _until_a_worker_is_there(self) -> None:
        registry = self._gateway.registry
        try:
            async with asyncio.timeout(self._patience_s):
                await registry.wait_until(lambda: registry.serving(self._job.version))
        except TimeoutError:
            missing = "; ".join(registry.missing()) or "every worker that has its weights is drained or gone"
            raise UnavailableError(f"no worker came back in {self._patience_s:g} s: {missing}") from None

    async def _follow_leaders(self) -> float:
        """Wait for the jobs that are computing a prefix of this prompt, and return the seconds that it took."""
        router, inflight, waited_s, began_at = (
            self._gateway.router,
            self._gateway.inflight_prefixes,
            0.0,
            time.monotonic(),
        )
        while ahead := inflight.ahead_of(self._job, self._keys, pooled := router.cached_blocks(self._keys, ["pool"])):
            if not waited_s:
                self._cached_on_arrival = router.cached_blocks(self._keys, BLOCK_LEVELS) * BLOCK_TOKENS
            await ahead.done.wait()
            await self._until_a_worker_is_there()
            waited_s = time.monotonic() - began_at
            if ahead.succeeded and router.cached_blocks(self._keys, ["pool"]) <= pooled:
                break  # no pool kept the prefix, so following again would only run the requests one at a time
        return waited_s

    async def _travel(self, attempt: Attempt, deliver: Deliver) -> None:
        self.attempts.append(attempt.stats)
        attempt.on_progress = self.on_progress
        try:
            await attempt.run(deliver, self._throttle, self._note_holder)
        finally:
            attempt.close()
            self._gateway.metrics.count_attempt(attempt.stats)

    def _note_holder(self, holder: WorkerClient | None) -> None:
        if not self.holder.done():
            self.holder.set_result(holder)

    def _judge(self, interruption: Interrupted) -> None:
        losses = self.attempts[-1].losses
        self._failed_on = interruption.worker if interruption.loss == "failed" else ""
        self._blame += sum(BLAME[loss] for loss in losses)
        on_probation = self._probation_ends is not None and BLAME[interruption.loss] > 0
        self._failed_trials += on_probation and not interruption.beside_newcomer
        if self._failed_trials >= FAILED_TRIALS or self._blame >= HOPELESS:
            log.error("Request %s is given up: %s", self._job.id, interruption)
            raise KvrelayError(
                f"{interruption}, and too many workers have now failed while they ran this request; "
                "it may be the cause, so it was not tried again"
            )
        self.attempts[-1].interruption = story = f"{interruption} after {len(self._answer)} tokens"
        self._history.append(f"{story}; then ")
        self._gateway.metrics.recoveries.labels(interruption.loss).inc()
        log.warning("Request %s moves after %d tokens: %s", self._job.id, len(self._answer), interruption)

    def _end_probation(self) -> None:
        if self._probation_ends is not None:
            self._probation_ends = None
            self._gateway.suspect_lock.release()
