"""What the scheduler is told: of the cluster, of the operator's targets, and of a request."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay.results import RestoreMethod, Role, Route, TierName
from kvrelay.routing.chunks import MAX_ADMITTED
from kvrelay.routing.costs import ComputeCosts, LinkCosts, StateSizes

QUEUEING = 3
"""What delays a first token also delays the prompts that queue behind it, so under targets it counts this much more."""


class WorkerLoad(NamedTuple):
    """A worker's own report to one gateway. The `other_` fields count the jobs of other gateways, queued or running."""

    slots: int = MAX_ADMITTED
    first_end_steps: int = 0
    """The worker expects a slot and some blocks to come free after this many steps."""
    idle_s: float = 0.0
    """The worker has run no step and received no KV cache for this long."""
    other_jobs: int = 0
    other_tokens: int = 0
    other_shared_tokens: int = 0
    other_streams: int = 0
    other_context_tokens: int = 0
    other_backlog_s: float = 0.0


class WorkerView(NamedTuple):
    id: str
    role: Role
    compute: ComputeCosts
    backlog_s: float = 0.0
    """Prompt work that it has yet to do."""
    streams: int = 0
    """Those that a new prompt would stall."""
    decoding: int = 0
    """Those, and the ones whose prompts are still being computed elsewhere."""
    context_tokens: int = 0
    free_tokens: int = 1 << 60
    """The pool has room for this much of the prompt, counting a prefix that it shares with jobs there."""
    free_slots: int = MAX_ADMITTED
    """The count is negative when jobs queue for a slot."""
    shared_tokens: int = 0
    """These tokens of the worker's jobs take no room, because they are in blocks that another job holds."""
    first_end_steps: int = 0


class LinkView(NamedTuple):
    costs: LinkCosts
    backlog_s: float = 0.0


@dataclass(frozen=True)
class SLOs:
    ttft_s: float | None = None
    tpot_s: float | None = None

    def stream_weight(self, output_tokens: int) -> float:
        """What a delay to a stream counts for, beside one to a first token: each as a share of its target."""
        if not (self.ttft_s and self.tpot_s):
            return 1.0
        return min(1.0, self.ttft_s / (self.tpot_s * output_tokens)) / QUEUEING


@dataclass(frozen=True)
class ClusterView:
    workers: Sequence[WorkerView]
    link: Callable[[str, str], LinkView]
    """From a source to a receiver."""
    sizes: StateSizes
    slos: SLOs = SLOs()


class TierHit(NamedTuple):
    """A prefix in one of a worker's lower tiers."""

    tier: TierName
    tokens: int
    costs: LinkCosts


@dataclass(frozen=True)
class RoutingRequest:
    prompt_tokens: int
    output_tokens: int
    """As expected, not as allowed."""
    cached_tokens: Mapping[str, int] = field(default_factory=dict)
    """By worker. One that takes no requests can still be here, to be copied from."""
    tier_hits: Mapping[str, TierHit] = field(default_factory=dict)
    route: Route | None = None
    restore_method: RestoreMethod = "auto"
    lossy: bool = False
