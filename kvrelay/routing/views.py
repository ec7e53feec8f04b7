"""The router's inputs: views of the workers and links, the SLOs, and the request."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvrelay.cache.segments import Segment
from kvrelay.results import Codec, RestoreMethod, Role, Route, TierName
from kvrelay.routing.chunks import MAX_ADMITTED
from kvrelay.routing.costs import ComputeCosts, LinkCosts, StateSizes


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
    other_behind_window_tokens: float = 0.0


class WorkerView(NamedTuple):
    """A worker as one new request would find it."""

    id: str
    role: Role
    compute: ComputeCosts
    backlog_s: float = 0.0
    """The worker has this much computing queued, for prefills and restores."""
    streams: int = 0
    """A new prompt would stall this many decoding requests."""
    decoding: int = 0
    """This counts `streams`, and also the requests that will decode here once they are handed off."""
    context_tokens: int = 0
    free_tokens: int = 1 << 60
    """The pool has room for this much of the prompt, counting a prefix that it shares with jobs there."""
    free_slots: int = MAX_ADMITTED
    """The count is negative when jobs queue for a slot."""
    shared_tokens: int = 0
    """These tokens of the worker's jobs take no room, because they are in blocks that another job holds."""
    first_end_steps: int = 0
    processor: str = ""
    """This names its GPU, or the host whose cores it shares. It is empty if the worker cannot be in a pipeline."""
    behind_window_tokens: float = 0.0
    """This much of `context_tokens` is behind the streams' windows."""

    @property
    def attended_tokens(self) -> float:
        return self.context_tokens - self.compute.sparsity.windowed_share * self.behind_window_tokens

    @property
    def held_tokens(self) -> int:
        held = self.context_tokens - self.shared_tokens
        return held if held > 0 else 0

    @property
    def pool_fill(self) -> float:
        """The share of the pool that decoding requests hold. A worker with no free slot counts as full."""
        if self.free_tokens <= 0 or self.free_slots <= 0:
            return 1.0
        held = self.held_tokens
        return held / (held + self.free_tokens)


class LinkView(NamedTuple):
    costs: LinkCosts
    backlog_s: float = 0.0


@dataclass(frozen=True)
class SLOs:
    ttft_s: float | None = None
    tpot_s: float | None = None


@dataclass(frozen=True)
class ClusterView:
    workers: Sequence[WorkerView]
    link: Callable[[str, str], LinkView]
    """This takes the ids of a source and a receiver."""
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
    """This is the expected length of the answer, which may be below its limit."""
    cached_tokens: Mapping[str, int] = field(default_factory=dict)
    """Each worker's pool holds this much of the prompt. A worker that takes no requests may be listed, to copy from."""
    tier_hits: Mapping[str, TierHit] = field(default_factory=dict)
    route: Route | None = None
    """A caller may force the route. With None, the router chooses."""
    restore_method: RestoreMethod = "auto"
    codec: Codec = "exact"
    may_pipeline: bool = False
    scores_prompt: bool = False
    """Whether one worker must compute the whole prompt, for its logprobs. A hand-off's receiver still has its cache."""
    segments: Sequence[Segment] = ()
    """The prompt starts with these compacted segments, and its tokens are counted in slots."""
