"""A gateway's connection to one worker, with the load and the state that the worker reports.

This is where a worker's failure is detected. Each job on that worker then gets a Lost event, which attempt.py handles.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.errors import LinkError, UnavailableError
from kvrelay.gateway.inbox import Inbox
from kvrelay.protocol import messages
from kvrelay.protocol.job import Failed, Job, JobEvent, Token
from kvrelay.protocol.messages import (
    FromWorker,
    QueryResult,
    Reply,
    ToWorker,
    WeightVersions,
    WorkerInfo,
    WorkerState,
    WorkerUpdate,
)
from kvrelay.protocol.vocabulary import Vocabulary
from kvrelay.results import Role, TierName
from kvrelay.routing.costs import LinkCosts
from kvrelay.routing.load_tracker import LoadTracker
from kvrelay.routing.prefixes import Level, PrefixIndex
from kvrelay.routing.views import WorkerView
from kvrelay.transport.channel import Channel, connect

log = logging.getLogger(__name__)

PING_EVERY_S = 0.5
MAX_UNANSWERED_PINGS = 7
"""The limit is in pings and not seconds, so that a stalled gateway does not take its workers for dead."""

LossCause = Literal["lost", "silent", "stuck", "failed", "drained"]
LOSS_DESCRIPTIONS: dict[LossCause, str] = {
    "lost": "was lost",  # Its connection closed, as when its process dies.
    "silent": "stopped answering",  # It left too many pings unanswered.
    "stuck": "stopped making progress",  # Its watchdog reports that a step hangs.
    "failed": "failed",  # A step raised an error, or a restore found no blocks.
    "drained": "was drained",
}


class Lost(JobEvent, frozen=True):
    """The job must leave the worker. A draining worker still finishes a prefill and sends its KV cache."""

    cause: LossCause
    had_new_job: bool = False
    """Whether another job on the worker had no token yet. That job is just as likely to have caused the failure."""
    reason: str = ""

    def describe(self, worker: str) -> str:
        event = f"{worker} {LOSS_DESCRIPTIONS[self.cause]}"
        return f"{event} ({self.reason})" if self.reason else event


@dataclass(slots=True)
class _Assignment:
    inbox: "Inbox[WorkerClient]"
    decodes: bool
    is_new: bool
    """Whether the worker has yet to compute the job's first token."""
    answer_tokens: int = 0


class WorkerClient:
    def __init__(
        self,
        info: WorkerInfo,
        channel: Channel[list[FromWorker]],
        prefixes: Mapping[Level, PrefixIndex],
        on_change: Callable[[], None],
        vocabulary: Callable[[], Vocabulary | None],
    ) -> None:
        self.id = info.id
        self.info = info
        self.reported = WorkerState(info.role, WeightVersions(info.release, adapters=info.adapters))
        self.weights_problem: str | None = None  # why it last failed to get a version of the weights or an adapter
        self.costs = info.costs
        self.link_costs: dict[str, LinkCosts] = {}  # of the links into this worker, by source
        self.tier_costs: dict[TierName, LinkCosts] = {}
        self.load_tracker = LoadTracker(time.monotonic, info.blocks * BLOCK_TOKENS)
        self._channel = channel
        self._prefixes = prefixes
        self._jobs: dict[str, _Assignment] = {}
        self._queries: dict[str, asyncio.Future[Any]] = {}
        self._on_change = on_change
        self._vocabulary = vocabulary
        self._has_vocabulary = False
        self._loss_cause: LossCause | None = None
        self._unanswered_pings = 0
        self._tasks: list[asyncio.Task[None]] = []

    @classmethod
    async def attach(
        cls,
        info: WorkerInfo,
        secret: bytes,
        prefixes: Mapping[Level, PrefixIndex],
        on_change: Callable[[], None],
        vocabulary: Callable[[], Vocabulary | None],
    ) -> "WorkerClient":
        """Connect to a worker. `on_change` is called when the worker is lost, and when its WorkerState changes."""
        timeout_s = PING_EVERY_S * MAX_UNANSWERED_PINGS * 2
        with ExitStack() as on_failure:
            try:
                async with asyncio.timeout(timeout_s):
                    channel = await connect(info.peer.host, info.control_port, list[FromWorker], secret)
                    on_failure.callback(channel.close)
                    channel.send(messages.Attach(info.peer.boot_id))
                    first_events = await channel.receive()
            except TimeoutError:
                raise LinkError(f"no answer in {timeout_s:g} s") from None
            on_failure.pop_all()
        worker = cls(info, channel, prefixes, on_change, vocabulary)
        for event in first_events:
            worker._handle(event)
        worker._tasks = [asyncio.create_task(worker._read_loop()), asyncio.create_task(worker._ping_loop())]
        return worker

    @property
    def role(self) -> Role:
        return self.reported.role

    @property
    def weight_versions(self) -> WeightVersions:
        return self.reported.weight_versions

    def has_loaded(self, version: str, adapter: str = "") -> bool:
        loaded = self.reported.weight_versions.loaded
        return version in loaded and (not adapter or adapter in loaded)

    @property
    def alive(self) -> bool:
        return self._loss_cause is None

    @property
    def healthy(self) -> bool:
        return self.alive and not self.reported.stuck

    @property
    def available(self) -> bool:
        return self.healthy and not self.reported.draining

    @property
    def state(self) -> str:
        """The word that `kvrelay status` and the metrics show for this worker."""
        if not self.healthy:
            return "dead" if self._loss_cause == "lost" else "unresponsive"
        if self.reported.draining:
            return "drained"
        return "ready" if self.has_loaded(self.weight_versions.release.version) else "updating"

    def view(self, keys: list[bytes], background: bool = False) -> WorkerView:
        view = self.load_tracker.view(self.id, self.role, self.costs, keys, yields=background)
        return view._replace(processor=self.info.processor) if self.info.sizes.layers else view

    def add_backlog(self, job: Job, seconds: float) -> None:
        self.load_tracker.expect(job.id, seconds, yields=job.background or job.yields)

    def assign(
        self,
        job: Job,
        keys: list[bytes],
        inbox: "Inbox[WorkerClient]",
        *,
        computes: bool = False,
        decodes: bool = False,
    ) -> None:
        """Count the job as load on this worker, and put its events in `inbox`, until `free` is called."""
        decodes = decodes and job.tokens_left > 1
        self.load_tracker.assign(job.id, len(job.prompt), keys, computes=computes, decodes=decodes)
        self._jobs[job.id] = _Assignment(inbox, decodes, is_new=not job.answered)
        if not self.healthy:
            inbox.put(self, Lost(job.id, self._loss_cause or "stuck"))

    def listen(self, job: Job, inbox: "Inbox[WorkerClient]") -> None:
        """Put the later events of a job that computes nothing in `inbox`, until `free` is called. This adds no load."""
        self._jobs[job.id] = _Assignment(inbox, decodes=False, is_new=False)

    def holds(self, job: Job) -> bool:
        return self.healthy and job.id in self._jobs

    def free(self, job: Job) -> None:
        self.load_tracker.forget(job.id)
        if assignment := self._jobs.pop(job.id, None):
            self.load_tracker.answer_tokens -= assignment.answer_tokens
            self.send(messages.Free(job.id))

    def send(self, command: ToWorker) -> None:
        has_grammar = isinstance(command, messages.StartJob) and command.job.sampling.grammar is not None
        if has_grammar and not self._has_vocabulary and (vocabulary := self._vocabulary()):
            self._channel.send(messages.SetVocabulary(vocabulary))
            self._has_vocabulary = True
        self._channel.send(command)

    async def query(self, make_query: Callable[[str], ToWorker], timeout_s: float) -> Any:
        """Send `make_query(id)` and return the reply, or None if the worker is lost or does not answer in time."""
        if not self.alive:
            return None
        query = secrets.token_hex(8)
        self._queries[query] = asyncio.get_running_loop().create_future()
        self.send(make_query(query))
        try:
            return await asyncio.wait_for(self._queries[query], timeout_s)
        except TimeoutError:
            return None
        finally:
            del self._queries[query]

    async def call(self, make_query: Callable[[str], ToWorker], timeout_s: float) -> QueryResult:
        """Like `query`, but raise UnavailableError if there is no reply, or if the reply reports a problem."""
        return self.checked(await self.query(make_query, timeout_s))

    def checked(self, reply: QueryResult | None) -> QueryResult:
        if reply is None or reply.problem:
            raise UnavailableError(f"{self.id}: {reply.problem if reply else 'it does not answer'}")
        return reply

    def close(self, cause: LossCause = "lost") -> None:
        """Treat the worker as dead. If it is not, it frees this gateway's jobs when it sees the connection close."""
        if not self.alive:
            return
        self._loss_cause = cause
        for task in self._tasks:
            task.cancel()
        self._channel.close()
        for index in self._prefixes.values():
            index.drop(self.id)
        self._interrupt_jobs(cause)
        for query in self._queries:
            self._resolve(query, None)
        self._on_change()

    def _interrupt_jobs(self, cause: LossCause) -> None:
        for job, assignment in self._jobs.items():
            assignment.inbox.put(self, Lost(job, cause, self._has_new_job(besides=job)))

    def _has_new_job(self, besides: str) -> bool:
        return any(other.is_new for name, other in reversed(self._jobs.items()) if name != besides)

    async def _read_loop(self) -> None:
        try:
            while True:
                events = await self._channel.receive()
                self._unanswered_pings = 0
                for event in events:
                    self._handle(event)
        except LinkError as error:
            log.error("Lost %s: %s", self.id, error)
            self.close()

    async def _ping_loop(self) -> None:
        while self._unanswered_pings < MAX_UNANSWERED_PINGS:
            self._unanswered_pings += 1
            self.send(messages.Ping())
            await asyncio.sleep(PING_EVERY_S)
        log.error("Lost %s: it has been silent for %g s", self.id, PING_EVERY_S * MAX_UNANSWERED_PINGS)
        self.close("silent")

    def _update_state(self, state: WorkerState) -> None:
        previous = self.reported
        self.reported = state
        if state.stuck and not previous.stuck:
            log.error("%s has stopped making progress", self.id)
            self._interrupt_jobs("stuck")
        elif state.draining and not previous.draining:
            self._interrupt_jobs("drained")
        self._on_change()

    def _handle(self, event: FromWorker) -> None:
        if isinstance(event, Token):
            self._on_token(event)
        elif isinstance(event, WorkerUpdate):
            self.costs = event.costs
            self.load_tracker.reported = event.load
            self.link_costs |= event.link_costs
            self.tier_costs = event.tier_costs
            for level, cached in event.cached.items():
                self._prefixes[level].update(self.id, cached, event.evicted[level])
            if event.state and event.state != self.reported:
                self._update_state(event.state)
        elif isinstance(event, Reply):
            self._resolve(event.query, event)
        elif assignment := self._jobs.get(event.job):
            if isinstance(event, Failed) and event.retriable:
                assignment.inbox.put(self, Lost(event.job, "failed", self._has_new_job(event.job), event.reason))
            else:
                assignment.inbox.put(self, event)

    def _on_token(self, token: Token) -> None:
        if assignment := self._jobs.get(token.job):
            if assignment.decodes:
                assignment.answer_tokens += 1
                self.load_tracker.answer_tokens += 1
            if token.stats:
                assignment.is_new = False
                self.load_tracker.begin(token.job)
            assignment.inbox.put(self, token)

    def _resolve(self, query: str, reply: Reply | None) -> None:
        future = self._queries.get(query)
        if future and not future.done():
            future.set_result(reply)
