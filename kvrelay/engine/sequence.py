"""One job's tokens and blocks inside an engine."""

import time
from collections.abc import Callable
from enum import Enum, auto

from kvrelay.cache.keys import BLOCK_TOKENS, KeyChain
from kvrelay.cache.pool import Lease
from kvrelay.engine.job import Account, Failed, Job, JobEvent, Sampled, Token


class Purpose(Enum):
    GENERATE = auto()
    """Compute whatever is missing, then decode to the end."""
    RECEIVE = auto()
    """Only take blocks, for someone else to fill. Resuming turns this into GENERATE."""
    OFFER = auto()
    """Compute the prompt and one token, then keep the blocks until released."""


class State(Enum):
    """Only the batcher changes a sequence's state."""

    WAITING = auto()
    RUNNING = auto()
    HOLDING = auto()
    """It has blocks that a transfer reads or writes, and is not stepped."""
    DONE = auto()


class Sequence:
    """The state of `tokens[:computed]` is in the lease's blocks, and the engine's work is to catch up."""

    def __init__(self, job: Job, purpose: Purpose, keys: KeyChain, emit: Callable[[JobEvent], None]) -> None:
        self.job = job
        self.purpose = purpose
        self.keys = keys
        self.emit = emit
        self.on_admitted: Callable[[], None] | None = None
        self.on_layer_written: Callable[[int, int], None] | None = None
        """Told a layer and how many tokens it now holds, while the step goes on with later layers."""

        self.state = State.WAITING
        self.tokens = list(job.prompt)
        self.lease = Lease()
        self.computed = 0
        self.in_step = False

        self.cached = self.resident = self.received = 0
        self.queue_s = 0.0
        self._clock = time.monotonic()
        self._accounted = False

    @property
    def missing(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def longest(self) -> int:
        """The most tokens whose state it may come to hold. An answer's last token is never stored."""
        decodes = self.purpose in (Purpose.GENERATE, Purpose.RECEIVE)
        return len(self.job.prompt) + (self.job.sampling.max_tokens - 1 if decodes else 0)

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
        self._accounted = True

    def fail(self, reason: str) -> None:
        self.emit(Failed(self.job.id, reason))

    def _account(self) -> Account:
        return Account(
            resident=self.resident,
            cached=min(self.cached, self.resident),
            received=self.received,
            computed=len(self.job.prompt) - self.resident - self.received,
            queue_s=self.queue_s,
            compute_s=self.lap(),
        )
