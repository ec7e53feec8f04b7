"""How many blocks windowed layers need, and how a worker's memory is divided between them and the other layers."""

from bisect import bisect_right
from dataclasses import dataclass

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.windows import Window

TYPICAL_WINDOWS = 4
"""Sequences of this many windows fill both pools at once. Shorter ones fill the window pool first."""


def stream_blocks(window: Window, block_tokens: int = BLOCK_TOKENS) -> int:
    """Return the most window blocks that a stream holds: a window, the last full block, and the one being written."""
    return -(-window.most_tokens // block_tokens) + 2


def front_blocks(window: Window, chunk_tokens: int, block_tokens: int = BLOCK_TOKENS) -> int:
    """Return the window blocks that a prefill slides along its prompt. They have room for two steps in flight."""
    return stream_blocks(window, block_tokens) + 2 * -(-chunk_tokens // block_tokens)


def least_window_blocks(window: Window, chunk_tokens: int, block_tokens: int = BLOCK_TOKENS) -> int:
    """Return the size of a window pool that admits any prompt.

    Besides its front, a prompt may hold three windows: at its prefix hit, at the end of a tier's load, and at its end.
    """
    return front_blocks(window, chunk_tokens, block_tokens) + 3 * stream_blocks(window, block_tokens)


@dataclass(frozen=True)
class PoolCosts:
    """The memory that a worker's pools take. The pool's size in tokens is that of the full-attention layers."""

    full_bytes: int
    """Each token of the pool takes this many bytes."""
    window_bytes: int
    """Each token of the window pool takes this many."""
    window: Window | None
    max_length: int
    max_sequences: int
    chunk_tokens: int

    def bytes_of(self, tokens: int, window_tokens: int) -> int:
        return tokens * self.full_bytes + window_tokens * self.window_bytes

    def most_window_tokens(self, tokens: int) -> int:
        """Return the size of a window pool that is never full before a pool of `tokens` is."""
        if self.window is None:
            return 0
        blocks = self.max_sequences * stream_blocks(self.window) + least_window_blocks(self.window, self.chunk_tokens)
        return min(tokens, blocks * BLOCK_TOKENS)

    def least_window_tokens(self, tokens: int) -> int:
        """Return the size of the window pool that goes with a pool of `tokens` when memory is short."""
        if self.window is None:
            return 0
        held = stream_blocks(self.window) * BLOCK_TOKENS
        # With no full-attention layers, a longer sequence takes no more memory.
        typical = min(self.max_length, TYPICAL_WINDOWS * held) if self.full_bytes else self.max_length
        least = least_window_blocks(self.window, self.chunk_tokens) * BLOCK_TOKENS
        return min(self.most_window_tokens(tokens), max(least, tokens * held // typical))

    def tokens_within(self, budget_bytes: int) -> int:
        """Return the size of the largest pool that fits in this memory together with its window pool."""
        most = budget_bytes // self.full_bytes if self.full_bytes else self.max_sequences * self.max_length
        sizes = range(1, most + 1)
        return bisect_right(sizes, budget_bytes, key=lambda size: self.bytes_of(size, self.least_window_tokens(size)))
