"""The scheduler's record of one job."""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from kvrelay.cache.groups import Access, Allocation, HiddenNeed
from kvrelay.cache.keys import TokenChain
from kvrelay.cache.manager import KVCacheManager
from kvrelay.cache.segments import compaction_work, usable_slots
from kvrelay.engine.restore import RestoreState
from kvrelay.engine.stats import StatsRecorder
from kvrelay.engine.step import BlockIds, ScheduledSequence
from kvrelay.protocol.job import Job

NO_BLOCKS = BlockIds((), (), ())


class Purpose(Enum):
    GENERATE = auto()
    """Prefill whatever is not cached, then decode to the end."""
    RECEIVE = auto()
    """Reserve blocks for a restore to fill. `Scheduler.resume` turns this into GENERATE."""
    OFFER = auto()
    """Prefill and sample one token, then hold the blocks for a peer to read."""
    LEND = auto()
    """Compute nothing, and hold whatever of the prompt is cached for a peer to read."""


COMPUTES = (Purpose.GENERATE, Purpose.OFFER)
DECODES = (Purpose.GENERATE, Purpose.RECEIVE)


class State(Enum):
    WAITING = auto()
    HOLDING = auto()
    """The sequence has blocks that a transfer reads or writes. Only a restore puts it in a step."""
    PREFILLING = auto()
    DECODING = auto()
    """The sequence lacks the KV cache of its last token alone. Such a sequence is called a stream."""
    DONE = auto()


RUNNING = (State.PREFILLING, State.DECODING)


class Precedence(IntEnum):
    """A step's token budget goes to the lowest value first. `Job.priority` orders a tenant's jobs within each value."""

    NORMAL = 0
    YIELDING = 1
    BACKGROUND = 2


class SharedPrefix(NamedTuple):
    """The first `tokens` tokens of a sequence that is still filling their blocks."""

    owner: "Sequence"
    tokens: int


class Resumption(NamedTuple):
    """What a receiving sequence does once its restore is complete."""

    decodes: bool
    first_token: int | None
    asked_at: float


@dataclass(eq=False, slots=True)
class Sequence:
    """Only the scheduler writes a sequence. Its work is to bring `computed` up to the number of tokens."""

    job: Job
    purpose: Purpose
    tokens: TokenChain
    max_length: int
    """The most tokens whose KV cache it may come to hold. An answer's last token is never stored."""
    max_blocks: int
    allocation: Allocation
    stats: StatsRecorder
    precedence: Precedence
    state: State = State.WAITING
    computed: int = 0
    """The sequence's blocks hold the KV cache of this many tokens."""
    compacted: int = 0
    """This much of the work is done for the segment that starts at `computed`, if one does."""
    scheduled: ScheduledSequence | None = None
    """This is its part of the latest step in flight. Its blocks are not freed until that step's result is in."""
    has_sampler: bool = False
    """Whether the executor has been sent its sampling settings. Each later step then decodes one token."""
    capacity: int = 0
    """A running sequence's blocks have room for this many tokens."""
    stream_blocks: BlockIds = NO_BLOCKS
    """The scheduler caches `block_ids` here whenever it sets `capacity`, so that decode steps need not build them."""
    last_step: int = 0
    awaited: SharedPrefix | None = None
    restore: RestoreState | None = None
    resumption: Resumption | None = None

    @property
    def has_work(self) -> bool:
        """Whether a step could compute something for it."""
        return self.restore.has_work if self.restore else self.state in RUNNING

    @property
    def next_position(self) -> int:
        """The first position that is neither computed nor in a step in flight."""
        return self.scheduled.end if self.scheduled else self.computed

    @property
    def next_length(self) -> int:
        """Its number of tokens, counting one that a step in flight is sampling."""
        return max(self.tokens.length, self.next_position + 1)

    @property
    def is_compacting(self) -> bool:
        """Whether it lacks a segment of its compacted context."""
        return self.job.recipe is not None and self.computed < self.job.recipe.slots

    @property
    def work_left(self) -> int:
        """The tokens that no step has taken yet. Each unit of the work of compacting counts as one."""
        left = max(self.tokens.length - self.next_position, 0)
        return left + compaction_work(self.job.segments, self.computed) - self.compacted if self.job.recipe else left

    def tokens_from(self, position: int) -> tuple[int, ...]:
        """Return its tokens from this position on, including those that a compacted context's slots stand for."""
        if not (recipe := self.job.recipe):
            return self.tokens.slice(position, self.tokens.length)
        first_slot = max(recipe.slots, position - self.job.saved_slots)
        return (*recipe.tokens[position:], *self.tokens.slice(first_slot, self.tokens.length))

    @property
    def block_ids(self) -> BlockIds:
        tables = self.allocation.tables
        kv, hidden, snapshot, window = tables["kv"], tables["hidden"], tables["snapshot"], tables["window"]
        return BlockIds(kv.blocks, hidden.blocks, snapshot.blocks, self.job.segments, window.blocks)

    @property
    def has_prompt_left(self) -> bool:
        """Whether this worker has yet to compute some of its prompt."""
        unfinished = self.computed < self.allocation.prompt_length and self.state is not State.DECODING
        return unfinished and self.purpose in COMPUTES


def new_sequence(job: Job, purpose: Purpose, tokens: TokenChain, cache: KVCacheManager, now: float) -> Sequence:
    access: Access = "compute" if purpose in COMPUTES else "receive" if purpose is Purpose.RECEIVE else "read"
    hidden_need: HiddenNeed = "if smaller"
    if job.restore_method == "hidden" and not job.recipe:
        hidden_need = "required" if purpose is Purpose.OFFER else "wanted"
    max_length = tokens.length + (job.tokens_left - 1 if purpose in DECODES else 0)
    allocation = Allocation(
        tokens=tokens,
        prompt_length=tokens.length,
        max_length=max_length,
        access=access,
        prefills=purpose in COMPUTES or job.stage is not None,
        hidden_need=hidden_need,
        may_share=cache.prefix_caching,
        first_unscored=0 if job.scores_prompt and purpose in COMPUTES and tokens.length > 1 else None,
        segments=job.segments,
    )
    cached = usable_slots(job.segments, len(cache.pool.find(cache.reusable_keys(allocation))) * cache.block_tokens)
    return Sequence(
        job=job,
        purpose=purpose,
        tokens=tokens,
        max_length=max_length,
        max_blocks=cache.blocks_for(max_length),
        allocation=allocation,
        stats=StatsRecorder(now, cached),
        precedence=Precedence.BACKGROUND if job.background else Precedence.NORMAL,
    )
