"""The scheduler's outputs other than steps, and the one input that tells it how a restore is going.

An event is news for a job's gateway, or a request for I/O that the KV connector carries out. Events must be handled
in order, and before the next step runs: a block is given to its next owner only after its transfer is withdrawn.
A write that cannot be stopped pins its blocks instead, so they have no next owner until it has ended.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from kvrelay.cache.keys import BLOCK_TOKENS, Encoding, Form, blocks_for
from kvrelay.cache.offload_pins import PinnedState
from kvrelay.cache.pool import BlockTable
from kvrelay.cache.segments import Segment
from kvrelay.engine.step import BlockIds
from kvrelay.protocol.job import JobEvent, PrefillStats, Sampled
from kvrelay.results import TierName
from kvrelay.routing.costs import LinkCosts


class Generated(Struct, frozen=True, gc=False):
    """A job has new tokens. Its first on this worker come with `stats`."""

    job: str
    tokens: tuple[Sampled, ...]
    stats: PrefillStats | None
    drafted: int = 0
    """The step verified a draft of this many tokens. It accepted all of `tokens` but the last."""


class Ended(NamedTuple):
    """A job is over, and gets no more events except `Freed`."""

    job: str


class Freed(NamedTuple):
    """A job has given up its blocks, by ending or by being preempted. No step in flight uses them."""

    job: str


class Export(NamedTuple):
    """Let peers read a job's first `tokens` tokens, of which `written` are in its blocks already."""

    job: str
    blocks: BlockIds
    written: int
    tokens: int
    hidden_end: int
    stage_layers: int = 0
    """A stage exports the KV cache of this many layers, and as hidden states only the output of the last of them."""
    window_start: int = 0
    """The windowed layers may be read from this token on. Their earlier blocks are reused as the prefill advances."""


class ExportComplete(NamedTuple):
    """An exported prompt is computed to its end, so its recurrent state may be read too."""

    job: str


class OpenStage(NamedTuple):
    """A stage of a pipelined prefill has its blocks, and needs room for the hidden states of `tokens` tokens."""

    job: str
    tokens: int


class ExportProgress(NamedTuple):
    """An exported stage has computed its layers for this many tokens."""

    job: str
    tokens: int
    blocks: BlockIds
    """The stage's block table may have changed since `Export`, because it replaces blocks that a stalled link holds."""


class Offload(NamedTuple):
    """Write the blocks from `first` on to the tiers, and then unpin them with `Scheduler.finish_offload`."""

    job: str
    keys: list[bytes]
    first: int
    pinned: BlockTable
    cost: float
    """The cost of recomputing an average token of the sequence, relative to its first token."""
    segments: tuple[Segment, ...]
    end_states: Sequence[PinnedState] = ()


class OpenTier(NamedTuple):
    """Make these blocks of a tier the source of a job's restore."""

    job: str
    tier: TierName
    keys: list[bytes]
    segments: tuple[Segment, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Fetch:
    """Fetch tokens `start` to `end - 1` from the source of a job's restore."""

    job: str
    form: Form
    start: int
    end: int
    blocks: BlockIds
    encoding: Encoding
    wire_ratio: float
    stage_layers: int = 0
    """This is `Export.stage_layers` of the source."""
    window_start: int = 0
    """A fetch of KV cache brings the full-attention layers, and the windowed layers only from this token on."""

    @property
    def indices(self) -> range:
        """The places of its blocks in the block table."""
        return range(self.start // BLOCK_TOKENS, blocks_for(self.end))

    @property
    def window_tokens(self) -> int:
        return max(0, self.end - max(self.start, self.window_start))

    @property
    def targets(self) -> list[tuple[Form, range]]:
        """The places in each block table that it writes. Hidden states go to a buffer of their own."""
        if self.form != "kv":
            return [("snapshot", self.indices)] if self.form == "snapshot" else []
        windowed = range(max(self.indices.start, self.window_start // BLOCK_TOKENS), self.indices.stop)
        return (
            [("kv", self.indices), ("window", windowed)] if self.blocks.window and windowed else [("kv", self.indices)]
        )


class Withdraw(NamedTuple):
    """Stop a fetch. It must write no block after this, except those that it has pinned."""

    fetch: Fetch


class Poll(NamedTuple):
    """Send the scheduler a `RestoreProgress` for this job after so long, or sooner if a fetch ends."""

    job: str
    after_s: float


class CloseRestore(NamedTuple):
    """A job's restore needs no more polls. `completed` is false if it was cancelled."""

    job: str
    completed: bool
    residual_follows: bool = False
    """Whether `Job.residual` goes on fetching from the same offer."""


class CloseLink(NamedTuple):
    """The link of a job's restore has stalled. Close it, so that the next request dials again."""

    job: str
    problem: str


RestoreRequest = OpenTier | Fetch | Withdraw | Poll | CloseRestore | CloseLink
IORequest = Ended | Freed | Export | ExportComplete | OpenStage | ExportProgress | Offload | RestoreRequest
Event = JobEvent | Generated | IORequest


class LinkState(NamedTuple):
    """The link or the tier that a restore reads from. The restores from one peer share a link."""

    transport: str
    costs: LinkCosts
    last_arrival_at: float
    pending_bytes: float
    """The bytes that all of its fetches have yet to receive."""
    piece_bytes: int
    blocks_per_fetch: Mapping[Form, int]
    most_unready_blocks: int = sys.maxsize
    """A real link starts a fetch only in the prefill chunk that ends it, so one for unready blocks must be short."""


class FetchProgress(NamedTuple):
    pending_bytes: float
    wire_bytes: int
    is_writing: bool = False
    """Whether its blocks may still be written after a withdrawal: by a link, or by a follower that has not replied."""


class RestoreProgress(NamedTuple):
    link: LinkState | None
    """This is None until the peer has been dialled."""
    fetches: Mapping[Fetch, FetchProgress]
    arrived: Fetch | None = None
    """Every layer of this fetch has just been written."""
    problem: str | None = None
    """The source has failed, for this reason."""
