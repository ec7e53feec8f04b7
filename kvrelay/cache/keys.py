"""Cache keys, which name a block of KV cache by its content and are the same in every process."""

import copy
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from types import MappingProxyType
from typing import Literal, NamedTuple

BLOCK_TOKENS = 16

Form = Literal["kv", "window", "hidden", "snapshot"]
"""What a block holds: the KV cache of the full-attention layers or of the windowed layers, the hidden states that are
each layer's input, or a snapshot of recurrent state."""

PAGED_FORMS: tuple[Form, ...] = ("kv", "window")
"""These two forms together are a token's KV cache."""
StoredForm = Literal[Form, "full"]
"""In a tier, `kv` has every layer's KV cache. `full` leaves out the windowed layers of a model that has some."""

Encoding = Literal["plain", "lossless", "int8", "fp8", "coarse", "residual"]
"""How KV cache or hidden states are encoded on a link. A residual makes coarse blocks exact."""
LOSSY_ENCODINGS = ("int8", "fp8", "coarse")


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def shared_blocks(keys: Sequence[bytes], others: Sequence[bytes]) -> int:
    """Return the length of two key chains' common prefix."""
    if keys[:1] != others[:1]:
        return 0
    return bisect_left(range(min(len(keys), len(others))), True, key=lambda block: keys[block] != others[block])


class CacheNamespace(NamedTuple):
    """Everything that a cache key depends on besides tokens.

    Keys are stored on users' disks, so a new field must leave `root_key` as it is while that field has its default.
    """

    model: str
    """The model's `Fingerprint.cache_name`, which covers its dtype, config and weights."""
    tenant: str
    salt: str | None = None
    first_salted_block: int = 0
    """The salt enters this block's key, and through it every later key. Earlier blocks are shared across salts."""
    segment_digests: Mapping[int, bytes] = MappingProxyType({})
    """A compacted segment's slots hold no tokens, so its digest enters the key of its first block in their place."""
    adapter: str = ""
    """This is the digest of a LoRA adapter's content."""

    @property
    def root_key(self) -> bytes:
        return sha256(f"{self.model}{self.adapter}\0{self.tenant}".encode()).digest()

    def block_keys(self, tokens: Iterable[int]) -> list[bytes]:
        """Return the key of each full block of these tokens."""
        return TokenChain(self, tokens).keys


class TokenChain:
    """A sequence's tokens, and a key for each full block. A key covers every token up to its block's end."""

    def __init__(self, namespace: CacheNamespace, tokens: Iterable[int]) -> None:
        self.length = 0
        self.keys: list[bytes] = []
        self._root_key = namespace.root_key
        self._first_salted_block = namespace.first_salted_block
        self._salt_digest = b"" if namespace.salt is None else sha256(namespace.salt.encode()).digest()
        self._segment_digests = namespace.segment_digests
        self._tokens: list[int] = []
        self.extend(tokens)

    def extend(self, tokens: Iterable[int]) -> None:
        self._tokens += tokens
        self.length = len(self._tokens)
        for block in range(len(self.keys), self.length // BLOCK_TOKENS):
            start = block * BLOCK_TOKENS
            self.keys.append(self.key_for(block, self._tokens[start : start + BLOCK_TOKENS]))

    def append(self, token: int) -> None:
        self._tokens.append(token)
        self.length += 1
        if not self.length % BLOCK_TOKENS:
            self.keys.append(self.key_for(len(self.keys), self._tokens[-BLOCK_TOKENS:]))

    def slice(self, start: int, end: int) -> tuple[int, ...]:
        return tuple(self._tokens[start:end])

    def prefix(self, length: int) -> "TokenChain":
        """Return a chain of the first `length` tokens, without hashing them again."""
        chain = copy.copy(self)
        chain.length, chain.keys, chain._tokens = length, self.keys[: length // BLOCK_TOKENS], self._tokens[:length]
        return chain

    def key_for(self, block: int, content: Sequence[int]) -> bytes:
        """Return the key that a block has if it holds `content`, after this chain's earlier blocks."""
        parent = self.keys[block - 1] if block else self._root_key
        # A salted block's input is longer than any unsalted one, so no choice of salt can give another block's key.
        salt = self._salt_digest if block == self._first_salted_block else b""
        # A digest is shorter than a block's tokens, so no exact block can have a segment's key.
        return sha256(parent + (self._segment_digests.get(block) or array("I", content).tobytes() + salt)).digest()
