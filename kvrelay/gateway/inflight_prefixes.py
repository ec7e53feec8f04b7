"""Has requests that arrive together wait for one of them to bring their shared prefix into a pool."""

import asyncio
from dataclasses import dataclass, field

from kvrelay.protocol.job import Job
from kvrelay.routing.prefixes import worth_following


@dataclass
class InflightPrefix:
    keys: list[bytes]
    pooled: int
    background: bool
    expiry: asyncio.TimerHandle
    done: asyncio.Event = field(default_factory=asyncio.Event)
    succeeded: bool = False


class InflightPrefixes:
    """The jobs that have yet to get their first token. `pooled` is the most blocks of a prompt that any pool has."""

    def __init__(self) -> None:
        self._leaders: dict[str, InflightPrefix] = {}

    def ahead_of(self, job: Job, keys: list[bytes], pooled: int) -> InflightPrefix | None:
        for leader in self._leaders.values():
            shares = worth_following(keys, pooled, leader.keys, leader.pooled, patient=job.background)
            if shares and leader.background <= job.background:
                return leader
        return None

    def add(self, job: Job, keys: list[bytes], pooled: int, deadline_s: float) -> None:
        """Other jobs follow this one until its first token, or for `deadline_s` at most."""
        if pooled < len(keys):
            expiry = asyncio.get_running_loop().call_later(deadline_s, lambda: self.remove(job, succeeded=False))
            self._leaders[job.id] = InflightPrefix(keys, pooled, job.background, expiry)

    def remove(self, job: Job, *, succeeded: bool) -> None:
        if leader := self._leaders.pop(job.id, None):
            leader.expiry.cancel()
            leader.succeeded = succeeded
            leader.done.set()
