"""What happened in one attempt at a job, and the request's report that is made from it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from msgspec.structs import replace

from kvrelay.cache.segments import Segment, tokens_in
from kvrelay.gateway.timeline import Timeline
from kvrelay.gateway.worker_client import LossCause
from kvrelay.protocol.job import Fetched, PrefillStats
from kvrelay.results import Prediction, Report, TierTokens, Timings, TokenSources
from kvrelay.routing.routes import Placement

NOTHING_FETCHED = Fetched("")


class WorkerPrefill(NamedTuple):
    worker: str
    stats: PrefillStats


@dataclass
class AttemptStats:
    placement: Placement
    reason: str
    prompt_tokens: int
    segments: tuple[Segment, ...] = ()
    """With these compacted segments, the counts here are of slots. The report counts the tokens that they stand for."""
    prefills: list[WorkerPrefill] = field(default_factory=list)
    """The stats of the worker that sampled the first token, and then of the decode worker if that is another."""
    copied: Fetched = NOTHING_FETCHED
    copied_tokens: int = 0
    """The tokens that the prefix copy added to the prefill worker's cache, whether fetched or recomputed."""
    copy_s: float = 0.0
    stages: dict[str, Fetched] = field(default_factory=dict)
    """The summary of each stage of a pipelined prefill. Its `hidden` counts the tokens that its source supplied."""
    pipelined_tokens: int = 0
    pipeline_s: float = 0.0
    pipeline_problem: str | None = None
    waited_s: float = 0.0  # for another request to compute a shared prefix
    handed_off: Fetched = NOTHING_FETCHED
    residual: Fetched | None = None
    """The summary of a progressive restore's residual, once that has arrived or failed."""
    lossy: bool = False  # whether the decode worker's next token sees a codec's loss
    lossy_end: int = 0  # the length of the answer after the last token that did
    problem: str | None = None  # the first failure of the prefill worker or the link
    losses: list[LossCause] = field(default_factory=list)  # one for each worker that the job had to leave
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    output_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    answered: bool = False  # whether the answer ended in this attempt
    interruption: str | None = None  # why the job needed another attempt
    timeline: Timeline = field(default_factory=Timeline)

    def add_prefill(self, worker: str, stats: PrefillStats) -> None:
        """A progressive copy fills the job's own blocks. It is counted as any copy is, which the job finds cached."""
        if (copy := self.placement.prefill.copy) and copy.progressive:
            tokens = self.copied_tokens
            stats = replace(stats, resident=stats.resident + tokens, cached=stats.cached + tokens)
        self.prefills.append(WorkerPrefill(worker, stats))

    @property
    def transfers(self) -> list[Fetched]:
        """The transfers that the answer waited for. A residual is not one."""
        return [self.handed_off, self.copied, *self.stages.values()]

    @property
    def cached_tokens(self) -> int:
        most = max(
            stats.cached + sum(load.kv + load.hidden for load in stats.loads) - self._pipelined_on(worker)
            for worker, stats in self.prefills
        )
        return min(self.prompt_tokens - 1, max(most, 0))

    @property
    def prefill_workers(self) -> tuple[str, ...]:
        """The workers that computed the prompt, in the order of their layers. Until it is done, they are the plan's."""
        prefill = self.placement.prefill
        planned = [stage.worker for stage in prefill.pipeline.stages] if prefill.pipeline else [prefill.worker.id]
        if not self.prefills:
            return tuple(planned)
        workers = [self.prefills[0].worker]
        if self.pipelined_tokens and planned[-1] in workers:
            for source, receiver in reversed(list(pairwise(planned))):
                if receiver in self.stages and not self.stages[receiver].hidden:
                    break
                workers.insert(0, source)
        return tuple(workers)

    def prediction(self) -> Prediction:
        placement = self.placement
        return Prediction(
            queue=to_ms(self.waited_s + placement.prefill.queue_s),
            prefill=to_ms(placement.prefill.compute_s),
            restore=to_ms(placement.restore_s),
        )

    def report(self) -> Report:
        placement = self.placement
        first, last = self.prefills[0], self.prefills[-1]
        decoded_where_computed = last.worker == placement.prefill.worker.id
        only_prefilled = placement.route == "remote" and decoded_where_computed
        # The worker counts a copied prefix as resident, but the report counts it as transferred.
        copied_tokens = self.copied_tokens if decoded_where_computed else 0
        resident = max(0, last.stats.resident - copied_tokens - self._pipelined_on(last.worker))
        transfers = [*self.transfers, self.residual or NOTHING_FETCHED]
        fetched = self.copied if decoded_where_computed else self.handed_off
        kv = min(fetched.kv, last.stats.resident) if decoded_where_computed else fetched.kv
        hidden = min(fetched.hidden, last.stats.resident - kv) if decoded_where_computed else fetched.hidden
        # After a preemption, the worker may have loaded tokens that are already counted above.
        kv += min(sum(load.kv for load in last.stats.loads), self.prompt_tokens - resident - kv - hidden)
        hidden += min(sum(load.hidden for load in last.stats.loads), self.prompt_tokens - resident - kv - hidden)
        counts = (resident, kv, hidden, self.prompt_tokens - resident - kv - hidden)
        resident, kv, hidden, computed = self._as_tokens(0, counts)
        loaded: Counter[str] = Counter()

        reason = self.reason
        if only_prefilled:
            reason += "; the first token ended the answer, so no decode worker was needed"
        elif self.problem and computed:
            reason += f"; {last.worker} computed {computed} tokens itself, because {self.problem}"
        for worker, stats in self.prefills:
            if stats.compacted_tokens:
                reason += f"; {worker} compacted {stats.compacted_tokens} tokens of the context"
        loaded_tokens = self._as_tokens(first.stats.resident, [load.kv + load.hidden for load in first.stats.loads])
        for load, tokens in zip(first.stats.loads, loaded_tokens, strict=True):
            loaded[load.transport] += tokens
            if load.problem:
                reason += f"; {first.worker} recomputed instead, because {load.problem}"
        if self.pipeline_problem:
            reason += f"; the pipeline did not run as planned, because {self.pipeline_problem}"
        if self.residual and self.residual.problem:
            reason += f"; the residual did not arrive, because {self.residual.problem}"
        if self.waited_s:
            reason += "; it first waited for another request to bring in their shared prefix"
        if any(fetched.compressed for fetched in transfers):
            reason += "; the link was slow enough for lossless compression to pay"

        # If one worker both sampled the first token and decoded, its whole wait counts as prefill.
        restore_s = last.stats.restore_s if first is not last else 0.0
        return Report(
            route=placement.route,
            reason=reason,
            prefill_worker=first.worker,
            decode_worker=None if only_prefilled else last.worker,
            transport=next((fetched.transport for fetched in transfers if fetched.transport), None),
            wire_bytes=sum(fetched.wire_bytes for fetched in transfers),
            tokens=TokenSources(resident=resident, kv=kv, hidden=hidden, computed=computed),
            ms=Timings(
                queue=to_ms(self.waited_s + self.copy_s + sum(prefill.stats.queue_s for prefill in self.prefills)),
                prefill=to_ms(self.pipeline_s + first.stats.restore_s + first.stats.compute_s),
                restore=to_ms(restore_s),
                decode=to_ms(max(0.0, self.last_token_at - self.first_token_at - restore_s)),
            ),
            predicted_ms=self.prediction(),
            loaded=TierTokens(host=loaded["host"], disk=loaded["disk"]),
            prefill_workers=self.prefill_workers,
        )

    def _as_tokens(self, first_slot: int, counts: Sequence[int]) -> list[int]:
        """Return the tokens that each of these consecutive runs of slots stands for."""
        edges = (tokens_in(self.segments, slot) for slot in accumulate(counts, initial=first_slot))
        return [end - start for start, end in pairwise(edges)]

    def _pipelined_on(self, worker: str) -> int:
        """The last stage's worker finds the pipeline's tokens in its prefix cache, but they count as computed."""
        return self.pipelined_tokens if worker == self.placement.prefill.worker.id else 0


def to_ms(seconds: float) -> float:
    return round(seconds * 1000, 2)
