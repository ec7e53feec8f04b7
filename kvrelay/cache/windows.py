"""The rules that say which tokens a windowed layer still needs. The KV cache of earlier tokens is freed."""

from msgspec import Struct

from kvrelay.cache.keys import BLOCK_TOKENS

MAX_FOLD_INTERVAL = 256
"""A fold rewrites the whole state. This far apart that costs little, and few tokens are held beside the state."""


class SlidingWindow(Struct, frozen=True, tag=True):
    """A query attends to `size` tokens, of which its own is the last."""

    size: int

    def start(self, position: int) -> int:
        """Return the first token whose keys and values a query at this position reads."""
        return max(0, position - self.size + 1)

    @property
    def most_tokens(self) -> int:
        return self.size


class FoldedWindow(Struct, frozen=True, tag=True):
    """Power retention folds older tokens into recurrent state, which is empty until the first fold.

    A fold depends on the position alone, so every worker holds the same state for the same tokens.
    """

    first_fold: int
    """From this many tokens on, the recurrent state is smaller than their KV cache. It is a multiple of `interval`."""
    interval: int
    """This is a whole number of blocks."""

    def start(self, position: int) -> int:
        """Return the number of tokens that have been folded once `position` tokens are computed."""
        return 0 if position < self.first_fold else position - position % self.interval

    @property
    def most_tokens(self) -> int:
        return self.first_fold


Window = SlidingWindow | FoldedWindow


def folded_window(state_bytes: int, token_bytes: int, switch_over_tokens: int | None) -> FoldedWindow:
    """Return the rule that keeps whichever is smaller: a head's state, or the KV cache of the tokens in it.

    `switch_over_tokens` is the config's `switch_over_seq_len`. Where tokens are folded does not change an answer.
    It does decide what a stored snapshot holds, so a change to this rule must change the cache keys.
    """
    tokens = min(switch_over_tokens or MAX_FOLD_INTERVAL, MAX_FOLD_INTERVAL)
    interval = max(BLOCK_TOKENS, tokens - tokens % BLOCK_TOKENS)
    return FoldedWindow(-(-state_bytes // (token_bytes * interval)) * interval, interval)
