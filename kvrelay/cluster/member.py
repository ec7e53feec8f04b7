"""A gateway's connection to one worker."""

import asyncio
import logging
import secrets
from dataclasses import dataclass

from kvrelay.cluster import messages
from kvrelay.cluster.messages import FromWorker, Inspection, ToWorker, WorkerInfo
from kvrelay.engine.job import Job, JobEvent
from kvrelay.scheduler.routes import WorkerLoad
from kvrelay.transport.channel import Channel, LinkError, connect
from kvrelay.transport.wire import Peer

log = logging.getLogger(__name__)


class Lost(JobEvent, frozen=True):
    """The worker is gone."""


Inbox = asyncio.Queue[tuple["Member", JobEvent]]


@dataclass(frozen=True)
class _Assignment:
    inbox: Inbox
    prompt_tokens: int


class Member:
    def __init__(self, info: WorkerInfo, channel: Channel[list[FromWorker]]) -> None:
        self.info = info
        self.gone = asyncio.Event()
        self._channel = channel
        self._jobs: dict[str, _Assignment] = {}
        self._queries: dict[str, asyncio.Future[Inspection | None]] = {}
        self._reader = asyncio.create_task(self._read())

    @classmethod
    async def attach(cls, info: WorkerInfo) -> "Member":
        channel = await connect(info.peer.host, info.control_port, list[FromWorker])
        channel.send(messages.Attach(info.peer.boot_id))
        return cls(info, channel)

    @property
    def alive(self) -> bool:
        return not self.gone.is_set()

    @property
    def load(self) -> WorkerLoad:
        prompt_tokens = sum(job.prompt_tokens for job in self._jobs.values())
        return WorkerLoad(self.info.id, self.info.role, len(self._jobs), prompt_tokens)

    def assign(self, job: Job, inbox: Inbox) -> None:
        """Count the job as load, and deliver its events, until it is forgotten."""
        self._jobs[job.id] = _Assignment(inbox, len(job.prompt))
        if not self.alive:
            inbox.put_nowait((self, Lost(job.id)))

    def forget(self, job: Job) -> None:
        if self._jobs.pop(job.id, None):
            self.send(messages.Forget(job.id))

    def send(self, command: ToWorker) -> None:
        self._channel.send(command)

    async def inspect(self, timeout_s: float, link_to: list[Peer] | None = None) -> Inspection | None:
        """None if the worker is gone or does not answer in time."""
        if not self.alive:
            return None
        query = secrets.token_hex(8)
        self._queries[query] = asyncio.get_running_loop().create_future()
        self.send(messages.Inspect(query, link_to or []))
        try:
            return await asyncio.wait_for(self._queries[query], timeout_s)
        except TimeoutError:
            return None
        finally:
            del self._queries[query]

    def close(self) -> None:
        self.gone.set()
        self._reader.cancel()
        self._channel.close()
        for job, assignment in self._jobs.items():
            assignment.inbox.put_nowait((self, Lost(job)))
        for query in self._queries:
            self._answer(query, None)

    async def _read(self) -> None:
        try:
            while True:
                for event in await self._channel.receive():
                    if isinstance(event, Inspection):
                        self._answer(event.query, event)
                    elif assignment := self._jobs.get(event.job):
                        assignment.inbox.put_nowait((self, event))
        except LinkError as error:
            log.error("Lost %s: %s", self.info.id, error)
            self.close()

    def _answer(self, query: str, inspection: Inspection | None) -> None:
        if (answer := self._queries.get(query)) and not answer.done():
            answer.set_result(inspection)
