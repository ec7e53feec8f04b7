"""One attempt at a job, on the workers that the router chose. The gateway directs each step of its KV hand-off:

1. It sends Reserve to the decode worker, which allocates blocks and answers Reserved.
2. It sends Prefill to the prefill worker, which answers Offered and computes the prompt.
3. It relays that offer as Restore. The decode worker fetches the KV cache as it is computed, and answers Fetched.
4. It relays the prefill worker's first Token as Resume, and the decode worker generates the rest.

If the prefill worker dies, fails or is late, Resume has no token, and the decode worker computes what it lacks.
A job with prompt logprobs starts again on the decode worker instead, because restored KV cache gives no logits.
With `codec=progressive`, the source keeps its offer after step 3, and gateway/residual.py frees it.
If the decode worker dies, `run` raises Interrupted, and RequestRunner starts another attempt.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.errors import KvrelayError, invalid
from kvrelay.gateway.attempt_stats import NOTHING_FETCHED, AttemptStats
from kvrelay.gateway.inbox import Inbox, Throttle
from kvrelay.gateway.pipeline import PipelinedPrefill
from kvrelay.gateway.prefix_copy import copy_prefix, prefix_job
from kvrelay.gateway.residual import Residual
from kvrelay.gateway.worker_client import Lost, WorkerClient
from kvrelay.protocol import messages
from kvrelay.protocol.job import (
    BecameExact,
    Failed,
    Fetched,
    Job,
    JobEvent,
    Offered,
    Progress,
    Reserved,
    Sampled,
    Token,
)
from kvrelay.routing.load_tracker import LinkLoad
from kvrelay.routing.prediction import PrefixCopy
from kvrelay.routing.routes import Placement

Deliver = Callable[[list[Sampled]], bool]
"""A callback that takes the answer's next tokens, and returns whether more are wanted."""

GRACE_S = 10.0
OVERRUN = 4


def deadline_s(predicted_s: float) -> float:
    """Return how long a job waits for work that is done elsewhere, before it does that work itself."""
    return GRACE_S + OVERRUN * predicted_s


class Interrupted(Exception):
    """The job's decode worker died, hung, failed it or was drained, so the job needs another attempt."""

    def __init__(self, worker: str, lost: Lost) -> None:
        super().__init__(lost.describe(worker))
        self.worker = worker
        self.lost = lost


class Attempt:
    """An attempt counts as load on its workers from its creation until `close`."""

    def __init__(
        self, job: Job, keys: list[bytes], placement: Placement, reason: str, workers: Mapping[str, WorkerClient]
    ) -> None:
        self.stats = AttemptStats(placement, reason, len(job.prompt), job.segments)
        self.on_progress: Callable[[int], None] = lambda tokens: None
        self.on_residual: Callable[[Fetched], None] = lambda summary: None
        """A residual may end after `close`."""
        self.holder: asyncio.Future[WorkerClient | None] | None = None  # See RequestRunner.holder.
        self.prompt_logprobs: list[Sampled] = []
        """The attempt appends those that the list lacks. An earlier attempt may have left some in it."""
        self._job = job
        self._keys = keys
        self._workers = workers
        self._prefill = workers[placement.prefill.worker.id]
        self._decode = workers[placement.decode.id]
        self._link_load = LinkLoad(self._prefill.load_tracker, self._decode.load_tracker)
        self._inbox = Inbox[WorkerClient]()
        self._timeline = self.stats.timeline
        self._residual: Residual | None = None

        shared_keys = [] if job.scores_prompt else keys
        self._prefill.assign(job, shared_keys, self._inbox, computes=True, decodes=self._prefill is self._decode)
        self._prefill.add_backlog(job, placement.prefill.compute_s)
        if self._decode is not self._prefill:
            self._decode.assign(job, keys, self._inbox, decodes=True)
        if plan := placement.hand_off:
            self._decode.add_backlog(job, plan.processor_s)
            self._link_load.add(job.id, plan.link_s)
        stages = placement.prefill.pipeline
        self._pipeline = PipelinedPrefill(job, keys, stages, workers, self.stats) if stages else None

    async def run(self, deliver: Deliver, throttle: Throttle | None = None) -> None:
        """Deliver the job's tokens. A worker's first goes at once. Later ones wait for `throttle`, and are batched."""
        copy = self.stats.placement.prefill.copy
        if copy and not copy.progressive:
            await copy_prefix(self._job, self._keys, copy, self._workers[copy.source], self._prefill, self.stats)
        if self._pipeline:
            await self._pipeline.run(self.on_progress)
        if copy and copy.progressive:
            await self._copy_progressively(copy)
        elif self._prefill is self._decode:
            self._generate_on(self._decode)
        else:
            first = await (self._prefill_only() if self._job.tokens_left == 1 else self._hand_off())
            if first and not self._deliver(self._prefill, first, deliver):
                return
        while True:
            worker, event = await self._next_event()
            if isinstance(event, Token) and worker is self._decode:
                if not self._deliver(worker, event, deliver):
                    return
                self._inbox.throttle = throttle
            elif isinstance(event, Fetched):
                self._release_source()

    def close(self) -> None:
        """Stop all work on the job and free its blocks. This is safe at any time, and more than once."""
        self._decode.free(self._job)
        if self._residual:
            self._residual.close()
        else:
            self._prefill.free(self._job)
        if self._pipeline:
            self._pipeline.close()
        self._timeline.end()

    def _generate_on(self, worker: WorkerClient) -> None:
        worker.send(messages.Generate(self._job))
        self._timeline.start_prefill(worker.id)

    def _reserve(self, source: WorkerClient) -> None:
        if self._job.codec == "progressive":
            self._residual = Residual(self._job, source, self._decode, self._record_residual)
        self._decode.send(messages.Reserve(self._job))

    def _record_residual(self, summary: Fetched) -> None:
        self.stats.residual = summary
        self.on_residual(summary)

    def _release_source(self) -> None:
        if self._residual:
            self._residual.take_over(self.stats.handed_off)
        else:
            self._prefill.free(self._job)

    async def _copy_progressively(self, copy: PrefixCopy) -> None:
        """Restore a prefix into the job's own blocks, because its coarse form must stay out of the prefix cache."""
        job, stats, source = self._job, self.stats, self._workers[copy.source]
        lent = replace(prefix_job(job, copy.tokens), id=job.id)
        source.assign(lent, self._keys[: copy.tokens // BLOCK_TOKENS], self._inbox)
        source.send(messages.Lend(lent))
        self._link_load = LinkLoad(source.load_tracker, self._decode.load_tracker)
        self._link_load.add(job.id, copy.plan.link_s)
        self._reserve(source)
        offer = reserved = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(copy.reserve_timeout_s):
                while not ((offer and reserved) or stats.problem):
                    _, event = await self._next_event()
                    offer = event if isinstance(event, Offered) else offer
                    reserved = event if isinstance(event, Reserved) else reserved
        if offer and reserved:
            started = time.monotonic()
            self._decode.send(messages.Restore(source.info.peer, offer))
            self._timeline.start_transfer(self._decode.id, source.id)
            await self._expect(Fetched)
            stats.copied_tokens, stats.copy_s = max(0, offer.tokens - reserved.resident), time.monotonic() - started
        self._release_source()
        self._link_load.remove(job.id)
        stats.copied, stats.handed_off = stats.handed_off, NOTHING_FETCHED
        if not reserved:
            await self._expect(Reserved)
        self._decode.send(messages.Resume(job.id, None))
        self._timeline.start_prefill(self._decode.id)

    async def _prefill_only(self) -> Token | None:
        """Get a one-token answer from the prefill worker. If it fails, start the decode worker and return None."""
        self._generate_on(self._prefill)
        while self.stats.problem is None:
            _, event = await self._next_event()
            if isinstance(event, Token):
                return event
        self._prefill.free(self._job)
        self._generate_on(self._decode)
        return None

    async def _hand_off(self) -> Token | None:
        """Return the prefill worker's first token, or None if the decode worker has to sample that token too."""
        # Blocks are reserved first. KV cache with nowhere to go could fill the prefill worker's pool,
        # and starve the very requests that the decode worker is waiting for.
        self._reserve(self._prefill)
        await self._expect(Reserved)
        self._prefill.send(messages.Prefill(self._job))
        try:
            async with asyncio.timeout(deadline_s(self.stats.placement.prefill.queue_s)) as deadline:
                if first := await self._relay_prefill(deadline):
                    return first
        except TimeoutError:
            self.stats.problem = f"{self._prefill.id} took far longer than predicted"
        self._prefill.free(self._job)
        if self._job.scores_prompt and len(self.prompt_logprobs) < len(self._job.prompt) - 1:
            self._restart_on_decode_worker()
        else:
            self._decode.send(messages.Resume(self._job.id, None))
            self._timeline.start_prefill(self._decode.id)
        return None

    def _restart_on_decode_worker(self) -> None:
        """Replace the reservation by a whole job. It has a new id, since the reservation may still be in a step."""
        self._decode.free(self._job)
        self._timeline.abandon_pending()
        self.stats.handed_off, self.stats.lossy = NOTHING_FETCHED, False
        self._job = job = replace(self._job, id=f"{self._job.id}-restarted")
        self._decode.assign(job, [], self._inbox, computes=True, decodes=True)
        self._decode.add_backlog(job, self._decode.costs.prefill_s(0, len(job.prompt)))
        self._generate_on(self._decode)

    async def _relay_prefill(self, deadline: asyncio.Timeout) -> Token | None:
        """Relay the prefill worker's offer and first token to the decode worker. Return None if the hand-off fails."""
        fetched = False
        while self.stats.problem is None:
            _, event = await self._next_event()
            if isinstance(event, Offered):
                predicted_s = max(event.ready_in_s, self.stats.placement.prefill.compute_s)
                deadline.reschedule(asyncio.get_running_loop().time() + deadline_s(predicted_s))
                self._decode.send(messages.Restore(self._prefill.info.peer, event))
                self._timeline.start_prefill(self._prefill.id)
                self._timeline.start_transfer(self._decode.id, self._prefill.id)
            elif isinstance(event, Fetched):
                fetched = True
            elif isinstance(event, Token):
                if event.sampled.finish is None:
                    self._decode.send(messages.Resume(self._job.id, event.sampled.token))
                if fetched:
                    self._release_source()
                return event
        return None

    async def _expect(self, kind: type[JobEvent]) -> None:
        while not isinstance((await self._next_event())[1], kind):
            pass

    async def _next_event(self) -> tuple[WorkerClient, JobEvent]:
        """Return the next event. Raise if the decode worker fails, and put any other failure in `stats.problem`."""
        worker, event = await self._inbox.get()
        stats = self.stats
        from_decode = worker is self._decode
        match event:
            case Token():
                if event.stats and (from_decode or not stats.problem):
                    only_token = not stats.prefills and event.sampled.finish is not None
                    self._timeline.record_first_token(worker.id, event.stats, decodes=from_decode and not only_token)
            case Failed(reason=reason, is_grammar_error=True):
                raise invalid("structured_outputs", reason)
            case Failed(reason=reason) if from_decode:
                raise KvrelayError(f"{worker.id} failed the request: {reason}")
            case Lost(cause=cause) if from_decode:
                stats.losses.append(cause)
                raise Interrupted(worker.id, event)
            case Failed(reason=reason):
                stats.problem = stats.problem or f"{worker.id} failed: {reason}"
            case Lost(cause=cause) if cause != "drained":  # A draining prefill worker finishes its hand-offs.
                stats.losses.append(cause)
                stats.problem = stats.problem or event.describe(worker.id)
            case Progress(tokens=tokens):
                self.on_progress(tokens)
                if event.packed_logprobs:
                    self.prompt_logprobs += event.logprobs_from(len(self.prompt_logprobs))
                    await asyncio.sleep(0)  # A long prompt's events may all be queued, and other requests must run.
            case Fetched() if event.job == self._job.id:
                stats.handed_off, stats.lossy = event, event.lossy
                stats.problem = stats.problem or event.problem
                self._link_load.remove(self._job.id)
                self._timeline.record_fetched(worker.id, event)
            case BecameExact():
                stats.lossy = False
        return worker, event

    def _deliver(self, worker: WorkerClient, token: Token, deliver: Deliver) -> bool:
        """Pass a token and those queued behind it to the caller, and return whether the answer goes on."""
        stats = self.stats
        samples = []
        for event in (token, *self._inbox.take_tokens(worker)):
            samples.append(event.sampled)
            if event.drafted:
                stats.drafted += event.drafted
                stats.accepted += event.accepted
        if token.stats:
            stats.add_prefill(worker.id, token.stats)
        stats.last_token_at = time.monotonic()
        stats.first_token_at = stats.first_token_at or stats.last_token_at
        stats.output_tokens += len(samples)
        if stats.lossy and worker is self._decode:
            stats.lossy_end = self._job.answered + stats.output_tokens
        goes_on = deliver(samples) and samples[-1].finish is None
        stats.answered = not goes_on
        if self.holder and not self.holder.done() and (worker is self._decode or not goes_on):
            self.holder.set_result(worker if worker is self._decode or self._job.tokens_left == 1 else None)
        return goes_on
