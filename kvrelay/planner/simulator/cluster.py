"""What is simulated: the hardware, how it is divided, and who chooses the routes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kvrelay.results import RestoreMethod, TierName
from kvrelay.routing.chunks import MAX_ADMITTED
from kvrelay.routing.costs import BATCH_CLASSES, ComputeCosts, LinkCosts, StateSizes
from kvrelay.routing.views import SLOs

Policy = Literal["kvrelay", "colocated", "always-transfer", "threshold"]
MAX_SNAPSHOT_SLOTS = 2 * MAX_ADMITTED
"""A GPU worker has at most a slot and a snapshot for each sequence that it can admit."""


class TierPrices(NamedTuple):
    capacity_bytes: int
    costs: LinkCosts


class HostPrices(NamedTuple):
    workers: int
    shares_link: bool
    """Whether the host's workers share one link to the other hosts. Otherwise each has its own."""
    local_link: LinkCosts
    """Each worker reaches the others of its host over one such link, and not over the network."""


@dataclass(frozen=True, kw_only=True)
class WorkerPrices:
    compute: ComputeCosts
    batch_factors: tuple[float, ...] = (1.0,) * BATCH_CLASSES
    """A decode step takes this multiple of its price in `compute`, for each `batch_class`."""
    sizes: StateSizes
    pool_tokens: int
    window_tokens: int | None = None
    """The size of the windowed layers' pool. None stands for `pool_tokens`."""
    snapshot_slots: int = MAX_SNAPSHOT_SLOTS
    """Only a model with recurrent state has these."""
    link: LinkCosts
    """All that a worker sends shares one such link, and all that it receives shares another."""
    host: HostPrices | None = None
    """None if every transfer between workers crosses `link`."""
    tiers: Mapping[TierName, TierPrices] = field(default_factory=dict)
    """The fastest tier is first."""

    def prompts_held(self, tokens: int) -> int:
        """Return how many prompts of this length the pools hold at once."""
        counts = [self.pool_tokens // tokens]
        if self.window_tokens and (windowed := self.sizes.windowed_tokens(0, tokens)):
            counts.append(self.window_tokens // windowed)
        if self.sizes.snapshot_bytes(tokens):
            counts.append(self.snapshot_slots)
        return min(counts)


@dataclass(frozen=True, kw_only=True)
class Cluster:
    worker: WorkerPrices
    workers: int
    prefill: int
    slos: SLOs
    policy: Policy = "kvrelay"
    threshold_tokens: int = 0
    knows_lengths: bool = False
    """Whether requests say how long their answers will be, as a benchmark's do. Otherwise the router guesses."""

    @property
    def restore_method(self) -> RestoreMethod:
        """The fixed policies send KV cache however slow the link is."""
        return "kv" if self.policy in ("always-transfer", "threshold") else "auto"
