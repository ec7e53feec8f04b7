"""A gateway's view of the cluster: who its members are, and where each job goes."""

import asyncio
from collections.abc import Sequence

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cluster.journey import Journey
from kvrelay.cluster.member import Member
from kvrelay.cluster.messages import Inspection, WorkerInfo
from kvrelay.engine.job import Job
from kvrelay.errors import SetupError
from kvrelay.results import LinkStatus, Route, WorkerStatus
from kvrelay.scheduler.routes import Placement, place
from kvrelay.transport.channel import LinkError
from kvrelay.transport.port import HANDSHAKE_S

INSPECTION_S = 2.0


class Gateway:
    def __init__(self, members: Sequence[Member]) -> None:
        self.members = {member.info.id: member for member in members}

    @classmethod
    async def connect(cls, workers: Sequence[WorkerInfo]) -> "Gateway":
        """Attach to the workers and link each decode worker to each prefill worker, or say why not."""
        for worker in workers:
            if difference := workers[0].identity.difference(worker.identity):
                raise SetupError(f"{workers[0].id} and {worker.id} cannot serve together: {difference}")
        gateway = cls([])
        try:
            for worker in workers:
                gateway.members[worker.id] = await Member.attach(worker)
            await gateway._link_workers()
        except LinkError as error:
            gateway.close()
            raise SetupError(str(error)) from error
        return gateway

    @property
    def serving(self) -> bool:
        return any(member.alive for member in self.members.values())

    @property
    def has_prefill_workers(self) -> bool:
        return any(member.info.role == "prefill" for member in self.members.values())

    @property
    def pool_tokens(self) -> int:
        """The longest sequence that every worker can hold."""
        return BLOCK_TOKENS * min(member.info.blocks for member in self.members.values())

    def begin(self, job: Job, route: Route | None) -> Journey:
        placement = place(route, [member.load for member in self.members.values() if member.alive])
        return Journey(job, placement, self.members[placement.prefill], self.members[placement.decode])

    def begin_beside(self, job: Job, holder: Member) -> Journey:
        """Run a job on the worker that already has its prompt."""
        route: Route = "local" if holder.info.role == "decode" else "stay"
        return Journey(job, Placement(route, holder.info.id, holder.info.id, "it has the prompt"), holder, holder)

    async def inspect(self) -> tuple[tuple[WorkerStatus, ...], tuple[LinkStatus, ...]]:
        members = list(self.members.values())
        answers = await asyncio.gather(*(member.inspect(INSPECTION_S) for member in members))
        links = tuple(link for answer in answers if answer for link in answer.links)
        return tuple(map(_worker_status, members, answers)), links

    async def until_empty(self) -> None:
        for member in self.members.values():
            await member.gone.wait()

    def close(self) -> None:
        for member in self.members.values():
            member.close()

    async def _link_workers(self) -> None:
        sources = [member.info.peer for member in self.members.values() if member.info.role == "prefill"]
        receivers = [member for member in self.members.values() if member.info.role == "decode"]
        timeout_s = HANDSHAKE_S * (len(sources) + 1)
        answers = await asyncio.gather(*(member.inspect(timeout_s, sources) for member in receivers))
        for member, answer in zip(receivers, answers, strict=True):
            if answer is None:
                raise LinkError(f"{member.info.id} stopped answering while it linked to the prefill workers")
            if answer.link_problems:
                raise LinkError(answer.link_problems[0])


def _worker_status(member: Member, answer: Inspection | None) -> WorkerStatus:
    info = member.info
    return WorkerStatus(
        id=info.id,
        role=info.role,
        state="ready" if answer else "unresponsive" if member.alive else "dead",
        node=info.peer.host,
        pid=info.pid,
        device=info.device,
        dtype=info.identity.dtype,
        kernels=info.kernels,
        cores=info.cores,
        requests=answer.requests if answer else 0,
        blocks_held=answer.blocks_held if answer else 0,
        blocks_cached=answer.blocks_cached if answer else 0,
        blocks_total=info.blocks,
    )
