"""What happened in one attempt at a job, and the request's report that is made from it."""

from collections import Counter
from dataclasses import dataclass, field

from kvrelay.gateway.timeline import Timeline
from kvrelay.gateway.worker_client import LossCause
from kvrelay.protocol.job import Fetched, PrefillStats
from kvrelay.results import Prediction, Report, TierTokens, Timings, TokenSources
from kvrelay.routing.routes import Placement

NOTHING_FETCHED = Fetched("")


@dataclass(frozen=True)
class WorkerPrefill:
    worker: str
    stats: PrefillStats


@dataclass
class AttemptStats:
    placement: Placement
    reason: str
    prompt_tokens: int
    prefills: list[WorkerPrefill] = field(default_factory=list)
    """The stats of the worker that sampled the first token, and then of the decode worker if that is another."""
    copied: Fetched = NOTHING_FETCHED
    copied_tokens: int = 0
    """The tokens that the prefix copy added to the prefill worker's cache, whether fetched or recomputed."""
    copy_s: float = 0.0
    waited_s: float = 0.0  # for another request to compute a shared prefix
    handed_off: Fetched = NOTHING_FETCHED
    problem: str | None = None  # the first failure of the prefill worker or the link
    losses: list[LossCause] = field(default_factory=list)  # one for each worker that the job had to leave
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    output_tokens: int = 0
    answered: bool = False  # whether the answer ended in this attempt
    interruption: str | None = None  # why the job needed another attempt
    timeline: Timeline = field(default_factory=Timeline)

    @property
    def cached_tokens(self) -> int:
        by_worker = [prefill.stats for prefill in self.prefills]
        most = max(stats.cached + sum(load.kv + load.hidden for load in stats.loads) for stats in by_worker)
        return min(self.prompt_tokens - 1, most)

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
        resident = max(0, last.stats.resident - (self.copied_tokens if decoded_where_computed else 0))
        fetched = self.copied if decoded_where_computed else self.handed_off
        kv = min(fetched.kv, last.stats.resident) if decoded_where_computed else fetched.kv
        hidden = min(fetched.hidden, last.stats.resident - kv) if decoded_where_computed else fetched.hidden
        # After a preemption, the worker may have loaded tokens that are already counted above.
        kv += min(sum(load.kv for load in last.stats.loads), self.prompt_tokens - resident - kv - hidden)
        hidden += min(sum(load.hidden for load in last.stats.loads), self.prompt_tokens - resident - kv - hidden)
        computed = self.prompt_tokens - resident - kv - hidden
        loaded: Counter[str] = Counter()

        reason = self.reason
        if only_prefilled:
            reason += "; the first token ended the answer, so no decode worker was needed"
        elif self.problem and computed:
            reason += f"; {last.worker} computed {computed} tokens itself, because {self.problem}"
        for load in first.stats.loads:
            loaded[load.transport] += load.kv + load.hidden
            if load.problem:
                reason += f"; {first.worker} recomputed instead, because {load.problem}"
        if self.waited_s:
            reason += "; it first waited for another request to bring in their shared prefix"
        if self.copied.compressed or self.handed_off.compressed:
            reason += "; the link was slow enough for lossless compression to pay"

        # If one worker both sampled the first token and decoded, its whole wait counts as prefill.
        restore_s = last.stats.restore_s if first is not last else 0.0
        return Report(
            route=placement.route,
            reason=reason,
            prefill_worker=first.worker,
            decode_worker=None if only_prefilled else last.worker,
            transport=self.handed_off.transport or self.copied.transport or None,
            wire_bytes=self.handed_off.wire_bytes + self.copied.wire_bytes,
            tokens=TokenSources(resident=resident, kv=kv, hidden=hidden, computed=computed),
            ms=Timings(
                queue=to_ms(self.waited_s + self.copy_s + sum(prefill.stats.queue_s for prefill in self.prefills)),
                prefill=to_ms(first.stats.restore_s + first.stats.compute_s),
                restore=to_ms(restore_s),
                decode=to_ms(max(0.0, self.last_token_at - self.first_token_at - restore_s)),
            ),
            predicted_ms=self.prediction(),
            loaded=TierTokens(host=loaded["host"], disk=loaded["disk"]),
        )


def to_ms(seconds: float) -> float:
    return round(seconds * 1000, 2)
