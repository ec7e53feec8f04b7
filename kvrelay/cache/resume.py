"""The state that a sequence needs at the end of a prefix, besides the prefix's blocks, to go on from there.

That *end state* is the last window of the windowed layers, and a snapshot of the recurrent ones. It is kept only at
some positions, so a prefix hit ends at one of them. The pool, the tiers, the links and the router all apply this rule.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.windows import FoldedWindow, Window

EndForm = Literal["window", "snapshot"]
KEY_TAGS: dict[EndForm, int] = {"window": 1, "snapshot": 2}
"""Users' disks hold keys that were made with these."""
QUESTION_TOKENS = 256
"""Prompts often share a document, and differ in a question at their end that is no longer than this."""
LONG_PROMPT_TOKENS = 2048
"""From this length on, recomputing a document costs far more than one more snapshot does."""


def state_key(key: bytes, form: EndForm) -> bytes:
    """Return the name of a block's windowed layers, or of the snapshot at its end, in an index that has the block."""
    return key[:-1] + bytes([key[-1] ^ KEY_TAGS[form]])


class ResumeRule(NamedTuple):
    window: Window | None = None
    is_recurrent: bool = False
    block_tokens: int = BLOCK_TOKENS

    @property
    def has_end_state(self) -> bool:
        return self.window is not None or self.is_recurrent

    def has_snapshot(self, tokens: int) -> bool:
        """Return whether a sequence has recurrent state once it has computed this many tokens."""
        return self.is_recurrent and tokens >= (self.window.first_fold if isinstance(self.window, FoldedWindow) else 1)

    def first_window_block(self, position: int) -> int:
        """Return the first block that the windowed layers read at this position."""
        return self.window.start(position) // self.block_tokens if self.window else 0

    def first_kept_block(self, tokens: int) -> int:
        """Return the first block that the windowed layers hold once a sequence has computed this many tokens.

        They keep the window of the last block's start, which is where the same tokens would hit the prefix cache.
        """
        return self.first_window_block(max(tokens - 1, 0) // self.block_tokens * self.block_tokens)

    def window_start(self, restored: int, prompt_tokens: int) -> int:
        """Return the first token whose windowed layers a restore brings, if it brings a prompt's first `restored`."""
        if restored < prompt_tokens or self.has_snapshot(restored):
            return self.first_window_block(restored) * self.block_tokens
        return self.first_kept_block(restored) * self.block_tokens

    def restores_end_state(self, blocks: int, restored: int, prompt_tokens: int) -> bool:
        """Return whether a restore of a prompt's first `restored` tokens brings the end state of its first `blocks`."""
        tokens = blocks * self.block_tokens
        if self.has_snapshot(tokens):
            return tokens == restored
        return self.first_window_block(tokens) * self.block_tokens >= self.window_start(restored, prompt_tokens)

    def question_start(self, blocks: int) -> int:
        """Return a block near a prompt's end whose end state serves another question on the same text, or else 0.

        A window there overlaps the last one by half at least, so every block between the two is reusable too.
        """
        if self.is_recurrent or self.window is None:
            tokens = QUESTION_TOKENS if blocks * self.block_tokens >= LONG_PROMPT_TOKENS else 0
        else:
            tokens = min(QUESTION_TOKENS, self.window.most_tokens // 2)
        return max(0, blocks - tokens // self.block_tokens) if tokens else 0

    def end_state(self, blocks: int) -> list[tuple[EndForm, int]]:
        """Return the form and the block's index of each part of the end state of a prefix of this many blocks."""
        tokens = blocks * self.block_tokens
        window = range(self.first_window_block(tokens), blocks) if self.window else ()
        parts: list[tuple[EndForm, int]] = [("window", index) for index in window]
        return [*parts, ("snapshot", blocks - 1)] if self.has_snapshot(tokens) else parts

    def resumable_blocks(self, keys: Sequence[bytes], is_held: Callable[[bytes, EndForm], bool]) -> int:
        """Return the length of the longest prefix of these blocks whose end state is held."""
        end = len(keys)
        if not self.has_end_state:
            return end
        while end:
            tokens = end * self.block_tokens
            if self.has_snapshot(tokens) and not is_held(keys[end - 1], "snapshot"):
                end -= 1
                continue
            window = range(end - 1, self.first_window_block(tokens) - 1, -1) if self.window else ()
            missing = next((index for index in window if not is_held(keys[index], "window")), None)
            if missing is None:
                break
            end = missing  # Every prefix in between has that block in its window too.
        return end
