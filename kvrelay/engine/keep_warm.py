"""Applies the jobs' marks for keeping a prefix warm to the KV cache. The scheduler calls it as blocks change hands."""

from collections.abc import Callable

from kvrelay.cache.manager import KVCacheManager
from kvrelay.cache.warm import WarmOwner
from kvrelay.engine.sequence import Sequence
from kvrelay.protocol.job import Job


class WarmPrefixes:
    def __init__(self, cache: KVCacheManager, clock: Callable[[], float]) -> None:
        self._cache = cache
        self._clock = clock

    def marked_blocks(self, job: Job) -> int:
        return job.keep_warm.tokens // self._cache.block_tokens if job.keep_warm else 0

    def record_use(self, sequence: Sequence) -> None:
        """A use counts when a sequence takes its blocks, and again when it gives them up."""
        job = sequence.job
        if job.keep_warm or self._cache.has_warm_blocks:
            seconds = job.keep_warm.seconds if job.keep_warm else 0.0
            owner = WarmOwner(job.tenant, job.version)
            self._cache.keep_warm(sequence.allocation, self.marked_blocks(job), seconds, owner, self._clock())

    def expire(self) -> None:
        """The scheduler calls this before anything that may evict, so warm blocks need no timer."""
        if self._cache.has_warm_blocks:
            self._cache.cool(self._clock())
