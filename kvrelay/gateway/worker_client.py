"""A gateway's connection to one worker, and what it knows of that worker."""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.errors import LinkError, UnavailableError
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
from kvrelay.results import Role, TierName
from kvrelay.routing.costs import LinkCosts
from kvrelay.routing.load_tracker import LoadTracker
from kvrelay.routing.prefixes import Level, PrefixIndex
from kvrelay.routing.views import WorkerView
from kvrelay.transport.channel import Channel, connect

log = logging.getLogger(__name__)


PING_EVERY_S = 0.5
SILENT_PINGS = 7
"""It counts pings and not seconds, so that a stall of the gateway's own is not held against its workers."""

Loss = Literal["lost", "silent", "stuck", "failed", "drained"]
LOSS_WORDS: dict[Loss, str] = {
    "lost": "was lost",
    "silent": "stopped answering",
    "stuck": "stopped making progress",
    "failed": "failed a step",
    "drained": "was drained",
}


class Lost(JobEvent, frozen=True):
    """The job must leave the worker. One that is drained still finishes a prompt and lends its state."""

    loss: Loss
    beside_newcomer: bool = False
    """Whether another job there had yet to get its first token, and so is as likely to be the cause."""
    reason: str = ""

    def describe(self, worker: str) -> str:
        event = f"{worker} {LOSS_WORDS[self.loss]}"
        return f"{event} ({self.reason})" if self.reason else event


class Inbox:
    """One job's events in order, from all of its workers. It has one reader."""

    def __init__(self) -> None:
        self._events: deque[tuple[WorkerClient, JobEvent]] = deque()
        self._arrival: asyncio.Future[None] | None = None

    def put(self, worker: "WorkerClient", event: JobEvent) -> None:
        self._events.append((worker, event))
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    async def get(self) -> tuple["WorkerClient", JobEvent]:
        if not self._events:
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        return self._events.popleft()

    def take_tokens(self, worker: "WorkerClient") -> Iterator[Token]:
        """That worker's tokens which are waiting at the front."""
        while self._events and self._events[0][0] is worker and isinstance(event := self._events[0][1], Token):
            self._events.popleft()
            yield event


@dataclass
class _Assignment:
    inbox: Inbox
    decodes: bool
    begun: bool
    answer_tokens: int = 0


class WorkerClient:
    def __init__(
        self,
        info: WorkerInfo,
        channel: Channel[list[FromWorker]],
        prefixes: Mapping[Level, PrefixIndex],
        on_change: Callable[[], None],
    ) -> None:
        self.id = info.id
        self.info = info
        self.reported = WorkerState(info.role, WeightVersions(info.release))
        self.weights_problem: str | None = None
        """Why it has not got a version that it should have."""
        self.costs = info.costs
        self.link_costs: dict[str, LinkCosts] = {}
        """Of its links from other workers."""
        self.tier_costs: dict[TierName, LinkCosts] = {}
        self.load_tracker = LoadTracker(time.monotonic, info.blocks * BLOCK_TOKENS)
        self._channel = channel
        self._prefixes = prefixes
        self._jobs: dict[str, _Assignment] = {}
        self._queries: dict[str, asyncio.Future[Any]] = {}
        self._on_change = on_change
        self._loss: Loss | None = None
        self._unanswered_pings = 0
        self._tasks: list[asyncio.Task[None]] = []

    @classmethod
    async def attach(
        cls, info: WorkerInfo, secret: bytes, prefixes: Mapping[Level, PrefixIndex], on_change: Callable[[], None]
    ) -> "WorkerClient":
        """`on_change` is called when the member is lost, or its standing changes."""
        patience_s = PING_EVERY_S * SILENT_PINGS * 2
        with ExitStack() as on_failure:
            try:
                async with asyncio.timeout(patience_s):
                    channel = await connect(info.peer.host, info.control_port, list[FromWorker], secret)
                    on_failure.callback(channel.close)
                    channel.send(messages.Attach(info.peer.boot_id))
                    greeting = await channel.receive()
            except TimeoutError:
                raise LinkError(f"no answer in {patience_s:g} s") from None
            on_failure.pop_all()
        worker = cls(info, channel, prefixes, on_change)
        for event in greeting:
            worker._take(event)
        worker._tasks = [asyncio.create_task(worker._read()), asyncio.create_task(worker._ping())]
        return worker

    @property
    def role(self) -> Role:
        return self.reported.role

    @property
    def weight_versions(self) -> WeightVersions:
        return self.reported.weight_versions

    def has(self, version: str) -> bool:
        return version in self.reported.weight_versions.loaded

    @property
    def alive(self) -> bool:
        return self._loss is None

    @property
    def healthy(self) -> bool:
        return self.alive and not self.reported.stuck

    @property
    def available(self) -> bool:
        return self.healthy and not self.reported.draining

    @property
    def state(self) -> str:
        if not self.healthy:
            return "dead" if self._loss == "lost" else "unresponsive"
        if self.reported.draining:
            return "drained"
        return "ready" if self.has(self.weight_versions.release.version) else "updating"

    def view(self, keys: list[bytes], background: bool = False) -> WorkerView:
        return self.load_tracker.view(self.id, self.role, self.costs, keys, yields=background)

    def expect(self, job: Job, seconds: float) -> None:
        self.load_tracker.expect(job.id, seconds, yields=job.background or job.yields)

    def assign(
        self, job: Job, keys: list[bytes], inbox: Inbox, *, computes: bool = False, decodes: bool = False
    ) -> None:
        """Count the job as load, and deliver its events, until it is forgotten."""
        decodes = decodes and job.tokens_left > 1
        self.load_tracker.assign(job.id, len(job.prompt), keys, computes=computes, decodes=decodes)
        self._jobs[job.id] = _Assignment(inbox, decodes, begun=job.answered > 0)
        if not self.healthy:
            inbox.put(self, Lost(job.id, self._loss or "stuck"))

    def free(self, job: Job) -> None:
        self.load_tracker.forget(job.id)
        if assignment := self._jobs.pop(job.id, None):
            self.load_tracker.answer_tokens -= assignment.answer_tokens
            self.send(messages.Free(job.id))

    def send(self, command: ToWorker) -> None:
        self._channel.send(command)

    async def query(self, question: Callable[[str], ToWorker], timeout_s: float) -> Any:
        """The reply to a command made from a query id, or None if the worker is gone or does not answer in time."""
        if not self.alive:
            return None
        query = secrets.token_hex(8)
        self._queries[query] = asyncio.get_running_loop().create_future()
        self.send(question(query))
        try:
            return await asyncio.wait_for(self._queries[query], timeout_s)
        except TimeoutError:
            return None
        finally:
            del self._queries[query]

    async def call(self, command: Callable[[str], ToWorker], timeout_s: float) -> QueryResult:
        """Like `ask`, but no answer or a problem is an error."""
        return self.checked(await self.query(command, timeout_s))

    def checked(self, reply: QueryResult | None) -> QueryResult:
        if reply is None or reply.problem:
            raise UnavailableError(f"{self.id}: {reply.problem if reply else 'it does not answer'}")
        return reply

    def close(self, loss: Loss = "lost") -> None:
        """The worker then frees whatever this gateway had it hold, if it ever comes to."""
        if not self.alive:
            return
        self._loss = loss
        for task in self._tasks:
            task.cancel()
        self._channel.close()
        for index in self._prefixes.values():
            index.drop(self.id)
        self._turn_out(loss)
        for query in self._queries:
            self._answer(query, None)
        self._on_change()

    def _turn_out(self, loss: Loss) -> None:
        for job, assignment in self._jobs.items():
            assignment.inbox.put(self, Lost(job, loss, self._is_beside_newcomer(job)))

    def _is_beside_newcomer(self, job: str) -> bool:
        return any(not other.begun for name, other in reversed(self._jobs.items()) if name != job)

    async def _read(self) -> None:
        try:
            while True:
                events = await self._channel.receive()
                self._unanswered_pings = 0
                for event in events:
                    self._take(event)
        except LinkError as error:
            log.error("Lost %s: %s", self.id, error)
            self.close()

    async def _ping(self) -> None:
        while self._unanswered_pings < SILENT_PINGS:
            self._unanswered_pings += 1
            self.send(messages.Ping())
            await asyncio.sleep(PING_EVERY_S)
        log.error("Lost %s: it has been silent for %g s", self.id, PING_EVERY_S * SILENT_PINGS)
        self.close("silent")

    def _take_standing(self, state: WorkerState) -> None:
        before, self.reported = self.reported, state
        if state.stuck > before.stuck:
            log.error("%s has stopped making progress", self.id)
            self._turn_out("stuck")
        elif state.draining > before.draining:
            self._turn_out("drained")
        self._on_change()

    def _take(self, event: FromWorker) -> None:
        if isinstance(event, WorkerUpdate):
            self.costs = event.costs
            self.load_tracker.reported = event.load
            self.link_costs |= event.link_costs
            self.tier_costs = event.tier_costs
            for level, cached in event.cached.items():
                self._prefixes[level].update(self.id, cached, event.evicted[level])
            if event.state != self.reported:
                self._take_standing(event.state)
        elif isinstance(event, Reply):
            self._answer(event.query, event)
        elif assignment := self._jobs.get(event.job):
            if isinstance(event, Token):
                assignment.answer_tokens += assignment.decodes
                self.load_tracker.answer_tokens += assignment.decodes
                if event.stats:
                    assignment.begun = True
                    self.load_tracker.begin(event.job)
            if isinstance(event, Failed) and event.in_step:
                assignment.inbox.put(self, Lost(event.job, "failed", self._is_beside_newcomer(event.job), event.reason))
            else:
                assignment.inbox.put(self, event)

    def _answer(self, query: str, reply: Reply | None) -> None:
        if (answer := self._queries.get(query)) and not answer.done():
            answer.set_result(reply)
