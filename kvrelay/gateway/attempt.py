"""One job's way through the cluster, from its placement to its last token.

The gateway directs every step of a hand-off. So it alone decides which worker samples the first token,
and whatever the prefill worker or the link does wrong, the decode worker can be told to recompute.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping

from kvrelay.errors import KvrelayError
from kvrelay.gateway.attempt_stats import AttemptStats, WorkerPrefill
from kvrelay.gateway.prefix_copy import copy_prefix
from kvrelay.gateway.worker_client import Inbox, Loss, Lost, WorkerClient
from kvrelay.protocol import messages
from kvrelay.protocol.job import Failed, Fetched, Job, JobEvent, Offered, Progress, Reserved, Sampled, Token
from kvrelay.routing.load_tracker import LinkLoad
from kvrelay.routing.routes import Placement

Deliver = Callable[[list[Sampled]], bool]
"""Takes the answer's next tokens, and says whether more are wanted."""
Throttle = Callable[[], Awaitable[None]]
"""The caller's pacing, awaited before each delivery. Tokens that arrive meanwhile are delivered together."""

GRACE_S = 10.0
OVERRUN = 4


def deadline_s(predicted_s: float) -> float:
    """Return how long a job waits for work that is done elsewhere, before it does that work itself."""
    return GRACE_S + OVERRUN * predicted_s


class Interrupted(Exception):
    """The worker that was to decode the job has gone, or must be left."""

    def __init__(self, worker: str, lost: Lost) -> None:
        super().__init__(lost.describe(worker))
        self.worker = worker
        self.loss: Loss = lost.loss
        self.beside_newcomer = lost.beside_newcomer


class Attempt:
    """It counts as load on its workers from the moment it is made until it is closed."""

    def __init__(
        self, job: Job, keys: list[bytes], placement: Placement, reason: str, workers: Mapping[str, WorkerClient]
    ) -> None:
        self.stats = AttemptStats(placement, reason, len(job.prompt))
        self.on_progress: Callable[[int], None] = lambda tokens: None
        self._job = job
        self._keys = keys
        self._workers = workers
        self._prefill, self._decode = workers[placement.prefill.worker.id], workers[placement.decode.id]
        self._wire = LinkLoad(self._prefill.load_tracker, self._decode.load_tracker)
        self._inbox = Inbox()
        self._timeline = self.stats.timeline

        self._prefill.assign(job, keys, self._inbox, computes=True, decodes=self._prefill is self._decode)
        self._prefill.expect(job, placement.prefill.compute_s)
        if self._decode is not self._prefill:
            self._decode.assign(job, keys, self._inbox, decodes=True)
        if plan := placement.hand_off:
            self._decode.expect(job, plan.processor_s)
            self._wire.add(job.id, plan.link_s)

    async def run(
        self,
        deliver: Deliver,
        throttle: Throttle | None = None,
        on_held: Callable[[WorkerClient | None], object] | None = None,
    ) -> None:
        """`on_held` is told once of the worker that ends up with the prompt's state; None if it was left behind."""
        self._on_held = on_held
        if copy := self.stats.placement.prefill.copy:
            await copy_prefix(self._job, self._keys, copy, self._workers[copy.source], self._prefill, self.stats)
        if self._prefill is self._decode:
            self._generate_on(self._decode)
        else:
            first = await (self._prefill_alone() if self._job.tokens_left == 1 else self._hand_off())
            if first and not self._pass_on(self._prefill, [first], deliver):
                return
        while True:
            worker, event = await self._next_event()
            if isinstance(event, Fetched):
                self._prefill.free(self._job)
            elif worker is self._decode and isinstance(event, Token):
                if throttle:
                    await throttle()
                if not self._pass_on(worker, [event, *self._inbox.take_tokens(worker)], deliver):
                    return

    def close(self) -> None:
        """Stop all work on the job and free its blocks. It is safe at any time, and more than once."""
        self._prefill.free(self._job)
        self._decode.free(self._job)
        self._timeline.end()

    def _generate_on(self, worker: WorkerClient) -> None:
        worker.send(messages.Generate(self._job))
        self._timeline.await_prefill(worker.id)

    async def _prefill_alone(self) -> Token | None:
        """An answer of one token is complete where its prompt is computed. The decode worker only stands by."""
        self._generate_on(self._prefill)
        while self.stats.problem is None:
            _, event = await self._next_event()
            if isinstance(event, Token):
                return event
        self._prefill.free(self._job)
        self._generate_on(self._decode)
        return None

    async def _hand_off(self) -> Token | None:
        """Get the decode worker going, with the prefill worker's token or, if that fails, without."""
        job = self._job
        # Blocks are reserved first. State computed with nowhere to go could fill the prefill worker's pool
        # and starve the very requests that the decode worker is waiting for.
        self._decode.send(messages.Reserve(job))
        while not isinstance((await self._next_event())[1], Reserved):
            pass
        self._prefill.send(messages.Prefill(job))
        try:
            async with asyncio.timeout(deadline_s(self.stats.placement.prefill.queue_s)) as deadline:
                if first := await self._await_prefill(deadline):
                    return first
        except TimeoutError:
            self.stats.problem = f"{self._prefill.id} took far longer than predicted"
        self._prefill.free(job)
        self._decode.send(messages.Resume(job.id, None))
        self._timeline.await_prefill(self._decode.id)
        return None

    async def _await_prefill(self, deadline: asyncio.Timeout) -> Token | None:
        """Relay the prefill worker's offer and first token to the decode worker. Return None if the hand-off fails."""
        job, fetched = self._job, False
        while self.stats.problem is None:
            _, event = await self._next_event()
            if isinstance(event, Offered):
                predicted_s = max(event.ready_in_s, self.stats.placement.prefill.compute_s)
                deadline.reschedule(asyncio.get_running_loop().time() + deadline_s(predicted_s))
                self._decode.send(messages.Restore(self._prefill.info.peer, event))
                self._timeline.await_prefill(self._prefill.id)
                self._timeline.await_transfer(self._decode.id, self._prefill.id)
            elif isinstance(event, Fetched):
                fetched = True
            elif isinstance(event, Token):
                if event.sampled.finish is None:
                    self._decode.send(messages.Resume(job.id, event.sampled.token))
                if fetched:
                    self._prefill.free(job)
                return event
        return None

    async def _next_event(self) -> tuple[WorkerClient, JobEvent]:
        """Trouble on the decode worker ends the job. Any other is noted."""
        worker, event = await self._inbox.get()
        name, stats = worker.id, self.stats
        match event:
            case Token():
                if event.stats and (worker is self._decode or not stats.problem):
                    only_token = not stats.prefills and event.sampled.finish is not None
                    self._timeline.note_stats(name, event.stats, decodes=worker is self._decode and not only_token)
            case Failed(reason=reason) if worker is self._decode:
                raise KvrelayError(f"{name} failed the request: {reason}")
            case Lost(loss=loss) if worker is self._decode:
                stats.losses.append(loss)
                raise Interrupted(name, event)
            case Failed(reason=reason):
                stats.problem = stats.problem or f"{name} failed: {reason}"
            case Lost(loss=loss) if loss != "drained":
                stats.losses.append(loss)
                stats.problem = stats.problem or event.describe(name)
            case Progress(tokens=tokens):
                self.on_progress(tokens)
            case Fetched():
                stats.handed_off, stats.problem = event, stats.problem or event.problem
                self._wire.remove(self._job.id)
                self._timeline.note_fetched(name, event)
        return worker, event

    def _pass_on(self, worker: WorkerClient, tokens: list[Token], deliver: Deliver) -> bool:
        stats = self.stats
        if prefill_stats := tokens[0].stats:
            stats.prefills.append(WorkerPrefill(worker.id, prefill_stats))
        stats.last_token_at = time.monotonic()
        stats.first_token_at = stats.first_token_at or stats.last_token_at
        stats.output_tokens += len(tokens)
        goes_on = deliver([token.sampled for token in tokens]) and tokens[-1].sampled.finish is None
        stats.answered = not goes_on
        if self._on_held and (worker is self._decode or not goes_on):
            self._on_held(worker if worker is self._decode or self._job.tokens_left == 1 else None)
            self._on_held = None
        return goes_on
