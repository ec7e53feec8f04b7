"""What one version of a context holds, and what follows from that: its hash, its charge and its cached blocks."""

import json
import math
from collections.abc import Mapping, Sequence
from hashlib import blake2b, sha256
from itertools import takewhile
from operator import eq
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.recipe import Recipe
from kvrelay.cache.segments import Segment, segments_within, state_blocks
from kvrelay.results import ContextKind

TOKEN = np.dtype("<u4")
DIGEST_BYTES = 8
LEAST_CHARGE = 256
"""The tokens of quota that even the shortest context takes. They pay for its name and its rows."""
BYTES_PER_TOKEN = 8
"""Stored text or messages are charged one token for this many bytes, if that comes to more than their token count."""
COMPACTED_BYTES_PER_TOKEN = 64
"""This takes the place of BYTES_PER_TOKEN for a compacted context, and applies to its stored tokens too."""


class Compaction(Struct, frozen=True):
    """How a context is compacted. A short context has no segments, and is exact until it grows."""

    context: str
    ratio: float
    segments: tuple[Segment, ...] = ()
    loss: float | None = None
    """This is the segments' mean loss in nats. It is None until their state has been computed."""

    def measured(self, segment_losses: Sequence[float]) -> "Compaction":
        weights = [segment.length for segment in self.segments]
        return replace(self, loss=float(np.average(segment_losses, weights=weights)))


class Prefix(NamedTuple):
    """The slots that prompts on a context start with, in the stored encoding of tokens."""

    slots: bytes
    segment_digests: Mapping[int, bytes] = MappingProxyType({})

    def block_digests(self) -> bytes:
        """Return a short hash of each whole block. Sorted by these, prefixes that share most blocks are adjacent."""
        size = BLOCK_TOKENS * TOKEN.itemsize
        blocks = (
            self.segment_digests.get(block) or self.slots[block * size : (block + 1) * size]
            for block in range(len(self.slots) // size)
        )
        return b"".join(blake2b(block, digest_size=DIGEST_BYTES).digest() for block in blocks)


class Content(NamedTuple):
    tokens: list[int]
    messages: list[dict[str, Any]] | None = None
    created_at: int = 0
    """The time, in seconds since 1970, that a chat template is shown when it renders the messages. 0 means now."""
    chat_tokens: Sequence[int] = ()
    """The tokens that chat prompts on the context start with, if they differ from `tokens`. Both are purged."""
    text: str | None = None
    """The text that gave `tokens`. It is empty if a release that kept no text stored the context."""
    compaction: Compaction | None = None

    @property
    def kind(self) -> ContextKind:
        if self.messages:
            return "system" if self.messages == as_system(self.messages[0]["content"]) else "messages"
        if self.text is None:
            return "tokens"
        return "text" if self.text or self.chat_tokens else "unknown"

    @property
    def segments(self) -> tuple[Segment, ...]:
        return self.compaction.segments if self.compaction else ()

    def sha256(self) -> str:
        """Return the hash that docs/contexts.md tells users how to reproduce."""
        text = self.messages[0]["content"] if self.messages and self.kind == "system" else self.text
        listed = self.messages or self.tokens
        hashed = text or json.dumps(listed, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
        return sha256(hashed.encode(errors="backslashreplace")).hexdigest()

    def charge(self) -> int:
        """Return the tokens of quota that the context takes."""
        source = self.text or messages_json(self.messages)
        if not self.segments:
            return charge_for(len(self.tokens), source)
        stored_bytes = max(len((source or "").encode()), len(self.tokens) * TOKEN.itemsize)
        slots = state_blocks(len(self.tokens), self.segments) * BLOCK_TOKENS
        return max(slots, LEAST_CHARGE, math.ceil(stored_bytes / COMPACTED_BYTES_PER_TOKEN))

    def shared_with(self, prompt: Sequence[int]) -> int:
        """Return how many of a prompt's first tokens are the context's own, in either of its forms."""
        return max(count_shared(prompt, form) for form in (self.tokens, self.chat_tokens))

    def recipe(self, tokens: Sequence[int]) -> Recipe | None:
        """Return the recipe of the segments that lie within `tokens`, which start one of the context's forms."""
        if not self.compaction or not (segments := segments_within(self.segments, len(tokens))):
            return None
        return Recipe(self.compaction.context, segments, list(tokens[: segments[-1].end]))

    def prefix(self, form: Sequence[int]) -> Prefix:
        """Return what the cache holds for one of the context's forms."""
        if recipe := self.recipe(form):
            return Prefix(as_bytes([*[0] * recipe.slots, *form[len(recipe.tokens) :]]), recipe.digests())
        return Prefix(as_bytes(form))

    def first_segments(self) -> set[bytes]:
        """Return the digest of the first segment of each compacted form. All of the form's cache keys depend on it."""
        end = self.segments[0].end if self.segments else 0
        return {recipe.digests()[0] for form in (self.tokens, self.chat_tokens) if (recipe := self.recipe(form[:end]))}


class Version(NamedTuple):
    """A context's content at one time. A version that is not stored yet has the number 0."""

    context: str
    number: int
    content: Content


def as_system(text: str) -> list[dict[str, Any]]:
    return [{"role": "system", "content": text}]


def count_shared(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))


def as_bytes(tokens: Sequence[int]) -> bytes:
    return np.array(tokens, TOKEN).tobytes()


def as_list(stored: bytes) -> list[int]:
    tokens: list[int] = np.frombuffer(stored, TOKEN).tolist()
    return tokens


def messages_json(messages: list[dict[str, Any]] | None) -> str | None:
    if not messages:
        return None
    # A lone surrogate has no UTF-8, and its backslash escape is also its JSON escape.
    return json.dumps(messages, ensure_ascii=False).encode(errors="backslashreplace").decode()


def charge_for(tokens: int, source: str | None) -> int:
    """Return the charge of an exact context. `source` is the text, or the messages' JSON, that is stored with it."""
    return max(tokens, LEAST_CHARGE, math.ceil(len((source or "").encode()) / BYTES_PER_TOKEN))
