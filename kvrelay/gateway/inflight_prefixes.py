"""Lets requests that share a prefix wait while one of them computes it, so that it is computed only once."""

import asyncio
from dataclasses import dataclass, field

from kvrelay.protocol.job import Job
from kvrelay.routing.prefixes import worth_following


@dataclass
class InflightPrefix:
    keys: list[bytes]
    pooled: int
    job: Job
    expiry: asyncio.TimerHandle
    done: asyncio.Event = field(default_factory=asyncio.Event)
    succeeded: bool = False


class InflightPrefixes:
    """The prompts of the jobs that have no token yet. `pooled` is the most blocks of a prompt that any pool has."""

    def __init__(self) -> None:
        self._prefixes: dict[str, InflightPrefix] = {}

    def find(self, job: Job, keys: list[bytes], pooled: int) -> InflightPrefix | None:
        """Return a prompt that the job should wait for. It never waits for one that it would go before."""
        for prefix in self._prefixes.values():
            shares = worth_following(keys, pooled, prefix.keys, prefix.pooled, patient=job.background)
            if shares and (job.background or not prefix.job.background) and not job.outranks(prefix.job):
                return prefix
        return None

    def add(self, job: Job, keys: list[bytes], pooled: int, deadline_s: float) -> None:
        """Let other jobs wait for this one until its first token, or for `deadline_s` at most."""
        if pooled < len(keys):
            expiry = asyncio.get_running_loop().call_later(deadline_s, lambda: self.remove(job, succeeded=False))
            self._prefixes[job.id] = InflightPrefix(keys, pooled, job, expiry)

    def remove(self, job: Job, *, succeeded: bool) -> None:
        if prefix := self._prefixes.pop(job.id, None):
            prefix.expiry.cancel()
            prefix.succeeded = succeeded
            prefix.done.set()
