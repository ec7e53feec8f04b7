"""Names for blocks of state, the same in every process."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from hashlib import sha256
from typing import Literal

BLOCK_TOKENS = 16

Form = Literal["kv", "hidden", "snapshot"]
"""Of state: a block's as the pool holds it or as each layer's input, or the part of a sequence's that does not grow."""

Encoding = Literal["plain", "lossless", "int8", "fp8"]
"""How KV cache or hidden states are encoded on a link. int8 and fp8 are lossy."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def shared_blocks(keys: Sequence[bytes], others: Sequence[bytes]) -> int:
    """How many blocks two chains start with in common."""
    if keys[:1] != others[:1]:
        return 0
    return bisect_left(range(min(len(keys), len(others))), True, key=lambda block: keys[block] != others[block])


class KeyChain:
    """A block's key covers the model, the tenant and every token up to the block's end."""

    def __init__(self, fingerprint: str, tenant: str) -> None:
        self._keys = [sha256(f"{fingerprint}\0{tenant}".encode()).digest()]

    def keys(self, tokens: Sequence[int], first: int, end: int) -> list[bytes]:
        """The keys of whole blocks `first` to `end - 1`. From call to call, `tokens` may only grow."""
        for block in range(len(self._keys) - 1, end):
            self._keys.append(_after(self._keys[-1], tokens[block * BLOCK_TOKENS : (block + 1) * BLOCK_TOKENS]))
        return self._keys[first + 1 : end + 1]

    def sibling(self, tokens: Sequence[int], block: int, content: Sequence[int]) -> bytes:
        """The key that a block would have with other content."""
        self.keys(tokens, 0, block)
        return _after(self._keys[block], content)


def _after(parent: bytes, content: Sequence[int]) -> bytes:
    return sha256(parent + array("I", content).tobytes()).digest()
