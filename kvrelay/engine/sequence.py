"""One job's tokens and blocks inside an engine."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from torch import Tensor

from kvrelay.cache.keys import BLOCK_TOKENS, KeyChain
from kvrelay.cache.pages import PageStore
from kvrelay.cache.pool import BlockTable
from kvrelay.engine.sampler import TokenCounts
from kvrelay.engine.spans import SpanLog
from kvrelay.protocol.job import Failed, Fetched, Job, JobEvent, PrefillStats, Sampled, Token
from kvrelay.routing.chunks import PATIENCE


class Purpose(Enum):
    GENERATE = auto()
    """Compute whatever is missing, then decode to the end."""
    RECEIVE = auto()
    """Only take blocks, for someone else to fill. Resuming turns this into GENERATE."""
    OFFER = auto()
    """Compute the prompt and one token, then keep the blocks until released."""
    LEND = auto()
    """Compute nothing, and keep whatever of the prompt is cached until released."""


COMPUTERS = (Purpose.GENERATE, Purpose.OFFER)


class State(Enum):
    """Only the batcher changes a sequence's state."""

    WAITING = auto()
    RUNNING = auto()
    HOLDING = auto()
    """It has blocks that a transfer reads or writes, and is not stepped."""
    DONE = auto()


@dataclass(frozen=True)
class Projection:
    """Hidden states for tokens `start` to `end - 1`, in `store`'s blocks in order, to be made keys and values."""

    start: int
    end: int
    store: PageStore


@dataclass(frozen=True)
class Work:
    """Do the projections, compute tokens `start` to `end - 1`, and sample the next if asked to."""

    sequence: "Sequence"
    start: int
    end: int
    samples: bool = False
    projections: tuple[Projection, ...] = ()


class Receiver(Protocol):
    def processor_s(self) -> float: ...


class Restorer(Protocol):
    """Fills a receiving sequence's blocks, with the engine's help."""

    @property
    def receiver(self) -> Receiver | None:
        """Whatever takes its state in, on the cores that also compute."""

    def take_work(self, budget: int) -> Work | None:
        """Something for the step that is about to start, computing at most `budget` tokens."""

    def finish_work(self) -> None: ...

    def cancel(self) -> None:
        """Nothing but a step that is already running may write to the blocks after this."""


class Loader(Protocol):
    """Brings state up from the lower tiers."""

    def blocks(self, sequence: "Sequence") -> int:
        """How many of its first blocks they hold."""

    def load(self, sequence: "Sequence", on_loaded: Callable[[], None]) -> None:
        """Fill and settle as many of its blocks as is worthwhile. Releasing the sequence stops that."""


class Sequence:
    """The state of `tokens[:computed]` is in the lease's blocks, and the engine's work is to catch up."""

    def __init__(
        self, job: Job, purpose: Purpose, version: str, keys: KeyChain, emit: Callable[[JobEvent], None]
    ) -> None:
        self.job = job
        self.version = version
        self.purpose = purpose
        self.keys = keys
        self.emit = emit
        self.on_ready: Callable[[], None] | None = None
        """Called when it has its blocks, and whatever the lower tiers had for them."""
        self.on_layer_written: Callable[[int, int], None] | None = None
        """Told a layer and how many tokens it now holds, while the step goes on with later layers."""
        self.restorer: Restorer | None = None

        self.state = State.WAITING
        self.tokens = list(job.prompt)
        self.counts = TokenCounts(len(job.prompt) - job.answered)
        self.turn = 0
        """`TenantTurns` sets this, and the worker's queue is sorted by it."""
        self.last_step = 0
        self.sampling_s = 0.0
        """Sampling its last token took this long. Before its first token, this is an estimate."""
        self.lease = BlockTable()
        self.computed = 0
        self.hidden_lease = BlockTable()
        self.hidden_end = 0
        """The tokens whose hidden states that lease holds, or will once they are computed."""
        self.slot = BlockTable()
        """For its state of a fixed size, if the model has any."""
        self.stops: set[int] = set()
        """The positions in its prompt at which a step must end, so that a snapshot can be taken."""
        self.arrived: PageStore | None = None
        """A snapshot from a peer, which takes effect with the rest of the restore or not at all."""
        self.private = False
        """No more of its state is shared or kept: some came through a lossy encoding, or its context was deleted."""
        self.in_step = False
        self.patience = PATIENCE * len(job.prompt) if job.yields and purpose in COMPUTERS else 0
        """How many more tokens of other prompts may be computed before its own."""
        self.awaited: tuple[Sequence, int] | None = None
        """While it waits: another that is filling blocks which it will share, and how many of its first those are."""
        self.archives = True
        self.archived = 0
        self.hidden_rows: dict[int, list[Tensor]] = {}
        """By block, for the archive."""

        self.cached = 0
        self.resident: int | None = None
        self.loads: list[Fetched] = []
        self.spans = SpanLog()
        self.starts_at = 0
        self.queue_s = self.restore_s = 0.0
        self._clock = time.monotonic()
        self._accounted = False

    @property
    def missing(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def decoding(self) -> bool:
        return self.state is State.RUNNING and self.missing == 1

    @property
    def has_prompt_left(self) -> bool:
        """Whether this worker has yet to compute some of its prompt."""
        return self.purpose in COMPUTERS and self.computed < len(self.job.prompt) and not self.decoding

    @property
    def rank(self) -> int:
        """Lower ones are computed first."""
        return 2 if self.job.background else int(self.patience > 0)

    @property
    def wants_processor(self) -> bool:
        """Whether it is being computed, or queues to be: not loading, holding blocks, or awaiting a shared prefix."""
        queued = self.state is State.WAITING and self.purpose in COMPUTERS and not self.awaited
        return queued or self.state is State.RUNNING

    @property
    def awaits_prefill_worker(self) -> bool:
        """Whether it is a hand-off's reservation, and the prefill worker has yet to offer its KV cache."""
        return self.purpose is Purpose.RECEIVE and self.restorer is None and self.job.tokens_left > 1

    @property
    def longest(self) -> int:
        """The most tokens whose state it may come to hold. An answer's last token is never stored."""
        decodes = self.purpose in (Purpose.GENERATE, Purpose.RECEIVE)
        return len(self.job.prompt) + (self.job.tokens_left - 1 if decodes else 0)

    def whole_keys(self) -> list[bytes]:
        return self.keys.keys(self.tokens, 0, len(self.tokens) // BLOCK_TOKENS)

    def reusable_keys(self) -> list[bytes]:
        """The keys to look up. The last token is always computed, because its logits are not cached."""
        return self.keys.keys(self.tokens, 0, (len(self.tokens) - 1) // BLOCK_TOKENS)

    def lap(self) -> float:
        """The seconds since the last lap."""
        started, self._clock = self._clock, time.monotonic()
        return self._clock - started

    def append(self, sampled: Sampled) -> None:
        self.tokens.append(sampled.token)
        self.emit(Token(self.job.id, sampled, None if self._accounted else self._account()))
        self._accounted, self.patience = True, 0

    def fail(self, reason: str, in_step: bool = False) -> None:
        self.emit(Failed(self.job.id, reason, in_step))

    def _account(self) -> PrefillStats:
        resident = self.resident or 0
        cached = min(self.cached, resident)
        return PrefillStats(
            resident, cached, self.queue_s, self.restore_s, self.lap(), tuple(self.loads), self.spans.take()
        )
