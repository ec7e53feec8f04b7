"""The two restores of `codec=progressive`. One fetches a coarse form, and the other its residual."""

from collections.abc import Callable
from functools import cached_property

from msgspec.structs import replace

from kvrelay.cache.keys import BLOCK_TOKENS, Encoding, Form, blocks_for
from kvrelay.cache.ranges import BlockRanges
from kvrelay.engine.events import Fetch, LinkState
from kvrelay.engine.restore import RestoreState
from kvrelay.engine.restore_types import ReceiverLoad, RestoreWork
from kvrelay.protocol.job import Fetched

RESIDUAL_GRACE_S = 10.0
RESIDUAL_OVERRUN = 4
"""A residual is given up after the grace, plus this many times what an idle link would take for it."""


class CoarseRestoreState(RestoreState):
    """Fetches KV cache in the coarse form wherever that pays. Hidden states come exact."""

    _first_tainted: int | None = None
    """The KV cache from this position on may have been recomputed on coarse blocks, which no residual corrects."""

    @cached_property
    def coarse(self) -> BlockRanges:
        """The blocks that have arrived in the coarse form."""
        return BlockRanges()

    @property
    def exact_end(self) -> int:
        """With the residual, this many tokens are exact. A step may compute the prompt's last token again."""
        return min(self._first_tainted or self.end, len(self._job.prompt) - 1)

    @property
    def residual_follows(self) -> bool:
        return bool(self.coarse) and self._problem is None

    def take_work(self, budget: int, now: float) -> RestoreWork | None:
        work = super().take_work(budget, now)
        if work and (tokens := work.recompute):
            self.coarse.remove(range(tokens.start // BLOCK_TOKENS, blocks_for(tokens.stop)))
            if self.coarse and self.coarse.runs[0].start * BLOCK_TOKENS < tokens.start:
                self._first_tainted = self._first_tainted or tokens.start
        return work

    @property
    def _holds_source(self) -> bool:
        """The summary says whether a residual follows, which is known only when the restore is complete."""
        return super()._holds_source or (self.residual_follows and not self.complete)

    def _on_arrival(self, fetch: Fetch) -> None:
        super()._on_arrival(fetch)
        if fetch.encoding == "coarse":
            self.coarse.add(fetch.indices)

    def _encoding(self, form: Form, link: LinkState, load: ReceiverLoad, end: int = 0) -> tuple[Encoding, float]:
        """The block of the prompt's last token comes exact, because steps write it while the residual arrives."""
        codec = self._job.codec if end < len(self._job.prompt) else "exact"
        return self._sizes.encoding(form, codec, link.costs, load.streams)

    def _summary(self) -> Fetched:
        return replace(super()._summary(), residual_follows=self.residual_follows)


class ResidualRestoreState(RestoreState):
    """Adds the residual to blocks in place. If it fails, it ends with nothing gained, and recomputes nothing.

    A step that reads a block meanwhile finds each value either coarse or exact.
    """

    _is_receiver_busy: Callable[[], bool]

    def follow(self, coarse: BlockRanges, is_receiver_busy: Callable[[], bool]) -> None:
        """Fetch the residual of these blocks alone, and only while the worker receives nothing else."""
        self._unclaimed = coarse
        self._unclaimed.remove(range(self.end // BLOCK_TOKENS, coarse.runs[-1].stop))
        self._received_tokens.clear()
        self._is_receiver_busy = is_receiver_busy
        self._began_at = self._now

    @property
    def waits_for_link(self) -> bool:
        """Other residuals do not give way to this one."""
        return False

    def _divide(self, link: LinkState, load: Callable[[], ReceiverLoad]) -> None:
        idle_link_s = self._sizes.kv_bytes(self._start, self.end) * link.costs.kv_share * link.costs.byte_s
        deadline_s = RESIDUAL_GRACE_S + RESIDUAL_OVERRUN * idle_link_s * self._sizes.residual_ratio
        if self._needs_source and self._now - self._began_at > deadline_s:
            self._give_up_source(f"the link had too little idle time in {deadline_s:.0f} s")
            self._recompute_rest()
        elif not self._is_receiver_busy():
            self._request(link, load(), [("kv", run) for run in self._unclaimed.runs])

    def _recompute_rest(self) -> None:
        if self._needs_source:
            for fetch in list(self._fetches):
                self._withdraw(fetch)
            # A late write does no harm, because it stores exact values in blocks that it has pinned.
            self._unclaimed, self.to_replace, self.end = BlockRanges(), [], self._start

    def _encoding(self, form: Form, link: LinkState, load: ReceiverLoad, end: int = 0) -> tuple[Encoding, float]:
        return "residual", self._sizes.residual_ratio

    def _silence_s(self) -> float:
        """Silence is no sign of a stall here, because the source may be busy with other restores."""
        return 0.0
