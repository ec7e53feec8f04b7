"""Runs a request to its last token, and retries it on other workers when its decode worker dies.

WorkerClient detects the failure, Attempt raises Interrupted, and `run` starts a new attempt. The tokens already
delivered join the new attempt's prompt, which is routed like any other and so reuses whatever KV cache is left.
Sampling does not depend on the worker, so the answer is the same.

A request may itself be what crashes the workers, so each failure raises the suspicion of every request that was
there. Suspects are retried one at a time, in trials of a few tokens. One that fails its trials ends with an error.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from msgspec.structs import replace as replace_fields

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.segments import tokens_in
from kvrelay.errors import KvrelayError, UnavailableError
from kvrelay.gateway.attempt import Attempt, Deliver, Interrupted, deadline_s
from kvrelay.gateway.attempt_stats import AttemptStats
from kvrelay.gateway.gateway import Gateway
from kvrelay.gateway.inbox import Throttle
from kvrelay.gateway.worker_client import LossCause, WorkerClient
from kvrelay.protocol.job import Job, Sampled
from kvrelay.protocol.messages import short_version
from kvrelay.results import Report, Route
from kvrelay.routing.prefixes import LEVELS

log = logging.getLogger(__name__)

SUSPICION: dict[LossCause, float] = {"lost": 1, "stuck": 1, "failed": 1, "silent": 0.5, "drained": 0}
"""A request can crash a worker, hang it or fail its step, but silence is more often the network's fault."""
TRIAL_SUSPICION = 2  # At this suspicion a request is a suspect, and must pass a trial.
MAX_SUSPICION = 8  # At this suspicion it fails, whatever its trials showed.
MAX_FAILED_TRIALS = 2  # One failed trial could be chance, if workers are failing for another reason.
FIRST_TRIAL_TOKENS = 4


class RequestRunner:
    """Runs one choice of a request. `keys` are the block keys of its prompt."""

    def __init__(
        self, gateway: Gateway, job: Job, keys: list[bytes], route: Route | None, max_wait_s: float, throttle: Throttle
    ) -> None:
        self.holder: asyncio.Future[WorkerClient | None] = asyncio.get_running_loop().create_future()
        """The worker that ends up with the prompt's KV cache, or None if the answer ended during a hand-off."""
        self.on_progress: Callable[[int], None] = lambda tokens: None
        self.attempts: list[AttemptStats] = []
        self.prompt_logprobs: list[Sampled] = []
        """If the job asks for them, each prompt token after the first has one before any token is delivered."""
        self._gateway = gateway
        self._job = job
        self._keys = keys
        self._route = route
        self._max_wait_s = max_wait_s  # for a worker, while none is in service
        self._throttle = throttle
        self._answer: list[int] = []
        self._failures: list[str] = []
        self._worker_to_avoid = ""
        self._suspicion = 0.0
        self._failed_trials = 0
        self._trial_tokens = FIRST_TRIAL_TOKENS
        self._trial_end: int | None = None  # the answer length that passes the trial, while one is under way
        self._last_token_at = 0.0
        # This is an upper bound, which is lowered if the request waits for a shared prefix.
        self._cached_on_arrival = 0 if job.scores_prompt else len(job.prompt)

    @property
    def cached_tokens(self) -> int:
        cached = next(stats.cached_tokens for stats in self.attempts if stats.prefills)
        return tokens_in(self._job.segments, min(self._cached_on_arrival, cached))

    def report(self) -> Report:
        """Return the last attempt's report, with earlier failures prefixed to its reason."""
        lossy_end = max(stats.lossy_end for stats in self.attempts)
        report = replace(
            self.attempts[-1].report(),
            weights_version=short_version(self._job.version),
            adapter_version=short_version(self._job.adapter) or None,
            exact_from_token=lossy_end if lossy_end < len(self._answer) else None,
        )
        return replace(report, reason="; then ".join([*self._failures, report.reason]), recoveries=len(self._failures))

    async def run(self, deliver: Deliver, preferred: WorkerClient | None = None) -> None:
        """Deliver the whole answer. `preferred` is a worker that has the prompt's KV cache from another choice."""
        with self._gateway.running(self._job):
            while True:
                try:
                    await self._wait_for_worker()
                    await self._start_trial_if_suspect()
                    attempt = self._place_retry() if self._failures else await self._place_first(preferred)
                    await self._run_attempt(attempt, partial(self._on_tokens, deliver))
                    self._gateway.router.record_output_length(self._job, len(self._answer))
                    return
                except Interrupted as interruption:
                    self._fail_if_culprit(interruption)
                    self._record_failure(interruption)
                finally:
                    self._gateway.inflight_prefixes.remove(self._job, succeeded=False)
                    self._end_trial()

    async def _wait_for_worker(self) -> None:
        registry = self._gateway.registry
        try:
            async with asyncio.timeout(self._max_wait_s):
                await registry.wait_until(lambda: registry.serving(self._job.version, self._job.adapter))
        except TimeoutError:
            missing = "; ".join(registry.missing()) or "every worker that has its weights is drained or gone"
            raise UnavailableError(f"no worker came back in {self._max_wait_s:g} s: {missing}") from None

    async def _place_first(self, preferred: WorkerClient | None) -> Attempt:
        router = self._gateway.router
        if preferred and self._can_run_on(preferred):
            return router.place_on(self._job, self._keys, preferred)
        waited_s = 0.0 if self._job.scores_prompt else await self._wait_for_shared_prefix()
        attempt = router.place(self._job, self._keys, self._route)
        attempt.stats.waited_s = waited_s
        prefill = attempt.stats.placement.prefill
        if not (prefill.copy and prefill.copy.progressive):  # Nothing can be shared at such a job's first token.
            expiry_s = deadline_s(prefill.queue_s + prefill.compute_s)
            self._gateway.inflight_prefixes.add(self._job, self._keys, self._pooled_blocks(), expiry_s)
        return attempt

    def _place_retry(self) -> Attempt:
        is_scored = len(self.prompt_logprobs) == len(self._job.prompt) - 1
        job = replace_fields(
            self._job,
            id=f"{self._job.id}-again-{len(self._failures)}",
            prompt=self._job.prompt + self._answer,
            answered=len(self._answer),
            restore_method="auto",
            prompt_logprobs=None if is_scored else self._job.prompt_logprobs,
        )
        return self._gateway.router.place(job, self._gateway.router.keys(job), None, avoid=self._worker_to_avoid)

    def _can_run_on(self, worker: WorkerClient) -> bool:
        if worker.info.sizes.snapshot:
            # A hand-off brings only the recurrent state after the last prompt token, which each choice must compute.
            return False
        has_weights = worker.has_loaded(self._job.version, self._job.adapter)
        return worker.available and has_weights and worker.load_tracker.free_slots > 0

    async def _wait_for_shared_prefix(self) -> float:
        """Wait for the requests that are computing a prefix of this prompt, and return the seconds that it took."""
        began_at, waited_s = time.monotonic(), 0.0
        pooled = self._pooled_blocks()
        while prefix := self._gateway.inflight_prefixes.find(self._job, self._keys, pooled):
            if not waited_s:
                self._cached_on_arrival = self._gateway.router.cached_blocks(self._keys, LEVELS) * BLOCK_TOKENS
            await prefix.done.wait()
            await self._wait_for_worker()
            waited_s = time.monotonic() - began_at
            if prefix.succeeded and self._pooled_blocks() <= pooled:
                break  # No pool kept the prefix, so waiting again would only run the requests one at a time.
            pooled = self._pooled_blocks()
        return waited_s

    def _pooled_blocks(self) -> int:
        return self._gateway.router.cached_blocks(self._keys, ["pool"])

    async def _run_attempt(self, attempt: Attempt, deliver: Deliver) -> None:
        self.attempts.append(attempt.stats)
        attempt.on_progress = self.on_progress
        attempt.on_residual = self._gateway.metrics.count_transfer
        attempt.holder = self.holder
        attempt.prompt_logprobs = self.prompt_logprobs
        try:
            await attempt.run(deliver, self._throttle)
        finally:
            attempt.close()
            self._gateway.metrics.count_attempt(attempt.stats)

    def _on_tokens(self, deliver: Deliver, samples: list[Sampled]) -> bool:
        now = time.monotonic()
        if self._answer:
            self._gateway.metrics.token_gaps.observe(now - self._last_token_at, len(samples))
        else:
            self._gateway.inflight_prefixes.remove(self._job, succeeded=True)
            self._gateway.metrics.token_gaps.observe(0.0, len(samples) - 1)
        self._last_token_at = now
        self._answer += [sampled.token for sampled in samples]
        if self._trial_end is not None and len(self._answer) >= self._trial_end:
            self._suspicion = 0.0
            self._failed_trials = 0
            self._trial_tokens *= 2  # Longer trials catch a request that crashes a worker only now and then.
            self._end_trial()
        return deliver(samples)

    def _fail_if_culprit(self, interruption: Interrupted) -> None:
        """Count the failure against this request, and raise if the request is probably its cause."""
        self._suspicion += sum(SUSPICION[cause] for cause in self.attempts[-1].losses)
        lost = interruption.lost
        if self._trial_end is not None and SUSPICION[lost.cause] > 0 and not lost.had_new_job:
            self._failed_trials += 1
        if self._failed_trials >= MAX_FAILED_TRIALS or self._suspicion >= MAX_SUSPICION:
            log.error("Request %s is given up: %s", self._job.id, interruption)
            raise KvrelayError(
                f"{interruption}, and too many workers have now failed while they ran this request; "
                "it may be the cause, so it was not tried again"
            )

    def _record_failure(self, interruption: Interrupted) -> None:
        # A worker that only failed this job is still in service, so the router could pick it again.
        self._worker_to_avoid = interruption.worker if interruption.lost.cause == "failed" else ""
        self._failures.append(f"{interruption} after {len(self._answer)} tokens")
        self.attempts[-1].interruption = self._failures[-1]
        self._gateway.metrics.recoveries.labels(interruption.lost.cause).inc()
        log.warning("Request %s moves after %d tokens: %s", self._job.id, len(self._answer), interruption)

    async def _start_trial_if_suspect(self) -> None:
        while self._suspicion >= TRIAL_SUSPICION and self._trial_end is None:
            await self._gateway.suspect_lock.acquire()
            self._trial_end = len(self._answer) + self._trial_tokens
            if not self._gateway.registry.serving(self._job.version, self._job.adapter):
                self._end_trial()  # Suspects wait for a worker without the lock, so that their waits do not add up.
                await self._wait_for_worker()

    def _end_trial(self) -> None:
        if self._trial_end is not None:
            self._trial_end = None
            self._gateway.suspect_lock.release()
