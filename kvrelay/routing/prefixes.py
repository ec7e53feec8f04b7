"""Tracks which workers hold which prefixes, and how much of their prompts requests share."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Literal, get_args

from kvrelay.cache.keys import BLOCK_TOKENS, shared_blocks
from kvrelay.cache.resume import EndForm, ResumeRule, state_key
from kvrelay.results import TierName

Level = Literal["pool", TierName]
LEVELS: tuple[Level, ...] = get_args(Level)
SWEPT_PER_UPDATE = 4096


class PrefixIndex:
    """Maps block keys to the workers that hold them at one cache level.

    It only guides routing and may be stale: a worker looks in its own cache when the job arrives.
    """

    def __init__(self, block_tokens: int = BLOCK_TOKENS) -> None:
        self._block_tokens = block_tokens
        self._holders: dict[bytes, int] = {}  # each value is a bit mask of workers
        self._bits: dict[str, int] = {}
        self._workers: dict[int, str] = {}  # by bit
        self._live = 0
        self._dropped = 0
        """These bits belonged to dropped workers. Look-ups ignore them until `update` has swept them away."""
        self._unswept: list[bytes] = []

    def note(self, worker: str, key: bytes, held: bool) -> None:
        bit = self._bits.get(worker) or self._new_bit(worker)
        if held:
            self._holders[key] = self._holders.get(key, 0) | bit
        else:
            self._clear(key, bit)

    def update(self, worker: str, added: Iterable[bytes], removed: Iterable[bytes]) -> None:
        for key in added:
            self.note(worker, key, True)
        for key in removed:
            self.note(worker, key, False)
        for key in self._unswept[-SWEPT_PER_UPDATE:]:
            self._clear(key, self._dropped)
        del self._unswept[-SWEPT_PER_UPDATE:]
        if not self._unswept:
            self._dropped = 0

    def drop(self, worker: str) -> None:
        """Forget a worker at once. Later updates remove its entries, since a million would stall the gateway."""
        if bit := self._bits.pop(worker, 0):
            self._live &= ~bit
            self._dropped |= bit
            self._unswept = list(self._holders)

    def longest(self, keys: Sequence[bytes]) -> int:
        """Return the most blocks of this prompt that any worker has."""
        return bisect_left(keys, True, key=lambda key: not self._holders.get(key, 0) & self._live)

    def cached_tokens(self, keys: Sequence[bytes]) -> dict[str, int]:
        """Return how many tokens of this prompt each worker has, leaving out workers that have none.

        Pools evict a prefix from its end, so a block's holders also hold the blocks before it. That allows bisection.
        """
        holders = self._holders
        found = {}
        # A stretch is (first, beyond, workers): those workers hold block `first`, but not block `beyond`.
        at_start = holders.get(keys[0], 0) & self._live if keys else 0
        stretches = [(0, len(keys), at_start)] if at_start else []
        while stretches:
            first, beyond, workers = stretches.pop()
            while beyond - first > 1:
                middle = (first + beyond) // 2
                further = holders.get(keys[middle], 0) & workers
                if further == workers:
                    first = middle
                    continue
                if further:
                    stretches.append((middle, beyond, further))
                beyond, workers = middle, workers ^ further
            while workers:
                bit = 1 << (workers.bit_length() - 1)
                found[self._workers[bit]] = beyond * self._block_tokens
                workers ^= bit
        return found

    def resumable_tokens(self, keys: Sequence[bytes], rule: ResumeRule) -> dict[str, int]:
        """Return what `cached_tokens` does, but only up to a position whose end state the worker has too."""
        cached = self.cached_tokens(keys)
        if not rule.has_end_state:
            return cached
        rule, found = rule._replace(block_tokens=self._block_tokens), {}
        for worker, tokens in cached.items():
            is_held = partial(self._has_state, self._bits[worker])
            if blocks := rule.resumable_blocks(keys[: tokens // self._block_tokens], is_held):
                found[worker] = blocks * self._block_tokens
        return found

    def _has_state(self, bit: int, key: bytes, form: EndForm) -> bool:
        return bool(self._holders.get(state_key(key, form), 0) & bit)

    def _new_bit(self, worker: str) -> int:
        bit = 1
        while bit & (self._live | self._dropped):
            bit <<= 1
        self._bits[worker] = bit
        self._workers[bit] = worker
        self._live |= bit
        return bit

    def _clear(self, key: bytes, bits: int) -> None:
        if others := self._holders.pop(key, 0) & ~bits:
            self._holders[key] = others


class _Chain:
    """A prompt's keys. It sorts as their list would, but bisects for the first difference, since prefixes are long."""

    __slots__ = ("keys",)

    def __init__(self, keys: list[bytes]) -> None:
        self.keys = keys

    def __lt__(self, other: "_Chain") -> bool:
        first = shared_blocks(self.keys, other.keys)
        return self.keys[first : first + 1] < other.keys[first : first + 1]


class PromptSet:
    """The prompts that one worker holds or will hold, each given as the keys of its blocks."""

    def __init__(self) -> None:
        self.shared_blocks = 0
        """The pool needs this many fewer blocks than the prompts would need apart."""
        self._sorted: list[_Chain] = []

    def overlap(self, keys: list[bytes]) -> int:
        """Return how many of a prompt's first blocks belong to a prompt in the set."""
        # In sorted order, the longest common prefix is with one of the two neighbours.
        place = bisect_left(self._sorted, _Chain(keys))
        neighbours = self._sorted[max(place - 1, 0) : place + 1]
        return max((shared_blocks(keys, other.keys) for other in neighbours), default=0)

    def add(self, keys: list[bytes]) -> None:
        self.shared_blocks += self.overlap(keys)
        insort(self._sorted, _Chain(keys))

    def remove(self, keys: list[bytes]) -> None:
        del self._sorted[bisect_left(self._sorted, _Chain(keys))]
        self.shared_blocks -= self.overlap(keys)


def worth_following(
    keys: Sequence[bytes], pooled: int, leader_keys: Sequence[bytes], leader_pooled: int, patient: bool = False
) -> bool:
    """Return whether a request should wait for an in-flight prefill (`leader_keys`) and then reuse its KV cache.

    `pooled` and `leader_pooled` are the most blocks of each prompt that any pool had. A patient request waits if it
    shares any uncached block. Others wait only if they share three quarters of what the other is computing.
    """
    block = pooled if patient else max(pooled, (leader_pooled + 3 * len(leader_keys)) // 4)
    return block < len(keys) and block < len(leader_keys) and keys[block] == leader_keys[block]
