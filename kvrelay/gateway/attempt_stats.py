"""What happened to a job, gathered on its way and turned into its report."""

from collections import Counter
from dataclasses import dataclass, field

from kvrelay.gateway.timeline import Timeline
from kvrelay.gateway.worker_client import Loss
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
    """The worker that sampled the first token, and then the one that went on, if that is another."""
    copied: Fetched = NOTHING_FETCHED
    copied_tokens: int = 0
    """What the prefix copy added to the computing worker's cache, whether fetched or recomputed."""
    copy_s: float = 0.0
    waited_s: float = 0.0
    """For another request to bring in the prefix that they share."""
    handed_off: Fetched = NOTHING_FETCHED
    problem: str | None = None
    losses: list[Loss] = field(default_factory=list)
    """What befell workers while they had the job."""
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    output_tokens: int = 0
    answered: bool = False
    """Whether the answer ended on this journey."""
    interruption: str | None = None
    """Why the job had to move, if it did."""
    timeline: Timeline = field(default_factory=Timeline)

    @property
    def cached_tokens(self) -> int:
        accounts = (part.stats for part in self.prefills)
        return min(
            self.prompt_tokens - 1, max(a.cached + sum(load.kv + load.hidden for load in a.loads) for a in accounts)
        )

    def prediction(self) -> Prediction:
        placement = self.placement
        return Prediction(
            queue=_ms(self.waited_s + placement.prefill.queue_s),
            prefill=_ms(placement.prefill.compute_s),
            restore=_ms(placement.restore_s),
        )

    def report(self) -> Report:
        first, last, placement = self.prefills[0], self.prefills[-1], self.placement
        decoded_where_computed = last.worker == placement.prefill.worker.id
        only_prefilled = placement.route == "remote" and decoded_where_computed
        # A copied prefix is resident by the time that the job arrives, but it was not when the request did.
        resident = max(0, last.stats.resident - (self.copied_tokens if decoded_where_computed else 0))
        fetched = self.copied if decoded_where_computed else self.handed_off
        kv = min(fetched.kv, last.stats.resident) if decoded_where_computed else fetched.kv
        hidden = min(fetched.hidden, last.stats.resident - kv) if decoded_where_computed else fetched.hidden
        # After a preemption, it may have loaded what it once had in another way.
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
            reason += f"; {first.worker} recomputed instead, because {load.problem}" if load.problem else ""
        if self.waited_s:
            reason += "; it first waited for another request to bring in their shared prefix"
        if self.copied.compressed or self.handed_off.compressed:
            reason += "; the link was slow enough for lossless compression to pay"

        # Where the decode worker had to sample the first token too, all of its wait was for the prompt.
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
                queue=_ms(self.waited_s + self.copy_s + sum(part.stats.queue_s for part in self.prefills)),
                prefill=_ms(first.stats.restore_s + first.stats.compute_s),
                restore=_ms(restore_s),
                decode=_ms(max(0.0, self.last_token_at - self.first_token_at - restore_s)),
            ),
            predicted_ms=self.prediction(),
            loaded=TierTokens(host=loaded["host"], disk=loaded["disk"]),
        )


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 2)
