"""The layout of a compacted segment in the pool's blocks.

A page has the keys and values of 16 slots, and a block has a page for each KV head of each layer. A segment ignores
which layer and head a page belongs to, and fills its pages in order: block by block, then by layer, then by head.
The first pages hold every head's keys and values end to end, with no padding between heads. The last pages hold bytes:

    float32 loss, int32 count of keys for each layer and KV head, float16 bias for each key
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.pages import PageStore
from kvrelay.cache.segments import Segment, place
from kvrelay.kernels.batch import upload
from kvrelay.kernels.compacted import CompactedPrefix

BIAS = np.dtype("<f2")


class SegmentState(NamedTuple):
    """A segment's keys, by layer and then by KV head."""

    counts: Tensor
    """[layer, kv_head]"""
    keys: Tensor
    """[key, head_dim]"""
    values: Tensor
    """[key, head_dim]"""
    biases: Tensor
    """[key]"""
    loss: float = 0.0
    """The KL divergence that was measured for the segment, in nats."""


class SegmentLayout:
    """Reads and writes segments in a store whose layers are all alike."""

    def __init__(self, store: PageStore) -> None:
        self._pool = store.all_pages()
        self._bytes = self._pool.flatten(1).view(torch.uint8)
        self._layers, (self._blocks, self._heads) = len(store.layers), store.layers[0].shape[:2]
        self._header = np.dtype([("loss", "<f4"), ("counts", "<i4", self._layers * self._heads)])

    def capacity(self, blocks: int) -> int:
        """Return how many keys a segment of this many blocks holds, over all layers and KV heads."""
        return self._key_pages(blocks) * BLOCK_TOKENS

    def write(self, blocks: Sequence[int], state: SegmentState) -> None:
        pages, key_pages = self._pages_of(blocks), self._key_pages(len(blocks))
        slots = state.keys.new_zeros(key_pages * BLOCK_TOKENS, 2, state.keys.shape[1])
        slots[: len(state.keys)] = torch.stack((state.keys, state.values), 1)
        largest = torch.finfo(self._pool.dtype).max
        content = slots.clamp(-largest, largest).unflatten(0, (key_pages, BLOCK_TOKENS)).transpose(1, 2)
        self._write_pages(pages[:key_pages], content.to(self._pool.dtype).contiguous().view(torch.uint8))

        header = np.array((state.loss, state.counts.flatten().tolist()), self._header).tobytes()
        described = np.frombuffer(header + state.biases.float().cpu().numpy().astype(BIAS).tobytes(), np.uint8)
        padding = (len(pages) - key_pages) * self._bytes.shape[1] - len(described)
        self._write_pages(pages[key_pages:], torch.from_numpy(np.pad(described, (0, padding))))

    def losses(self, blocks: Sequence[int], segments: Sequence[Segment]) -> list[float]:
        """`blocks` is a block table that starts with these segments."""
        return [float(self._describe(blocks[placed.blocks])[0]["loss"]) for placed in place(segments)]

    def prefix(self, blocks: Sequence[int], segments: Sequence[Segment]) -> CompactedPrefix:
        """Index the segments at the start of a block table for the kernels. No key or value is copied."""
        entries = [self._entries(blocks[placed.blocks]) for placed in place(segments)]
        heads, pages, biases = map(np.concatenate, zip(*entries, strict=True))
        by_head = np.argsort(heads, kind="stable")
        first_entries = np.searchsorted(heads[by_head], np.arange(self._layers * self._heads + 1))
        tables = (pages[by_head].astype(np.int32), biases.take(by_head, 0), first_entries.astype(np.int32))
        page_table, bias_table, first_table = (upload(table, self._pool.device) for table in tables)
        return CompactedPrefix(segments[-1].end, self._pool, page_table, bias_table.float(), first_table)

    def _entries(self, blocks: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float16]]:
        """Return each entry's head, its page and its biases."""
        header, biases = self._describe(blocks)
        counts = header["counts"].astype(np.int64)
        ends = counts.cumsum()
        starts = ends - counts
        page_counts = np.where(counts, -(-ends // BLOCK_TOKENS) - starts // BLOCK_TOKENS, 0)
        heads = np.arange(len(counts)).repeat(page_counts)
        pages = np.arange(len(heads)) + (starts // BLOCK_TOKENS - page_counts.cumsum() + page_counts)[heads]
        entry_biases = biases.reshape(-1, BLOCK_TOKENS).take(pages, 0)
        # Only a head's first and last page can hold another head's keys.
        shared = np.flatnonzero((pages * BLOCK_TOKENS < starts[heads]) | ((pages + 1) * BLOCK_TOKENS > ends[heads]))
        slots, owners = pages[shared, None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS), heads[shared, None]
        is_own = (slots >= starts[owners]) & (slots < ends[owners])
        entry_biases[shared] = np.where(is_own, entry_biases[shared], -np.inf)
        return heads, self._pages_of(blocks)[pages], entry_biases

    def _describe(self, blocks: Sequence[int]) -> tuple[np.void, NDArray[np.float16]]:
        """Return a segment's header and biases."""
        pages = self._pages_of(blocks)[self._key_pages(len(blocks)) :]
        described = self._bytes[upload(pages, self._pool.device)].cpu().numpy().tobytes()
        [header] = np.frombuffer(described, self._header, 1)
        return header, np.frombuffer(described, BIAS, self.capacity(len(blocks)), self._header.itemsize)

    def _key_pages(self, blocks: int) -> int:
        page_bytes = self._bytes.shape[1]
        room = blocks * self._layers * self._heads * page_bytes - self._header.itemsize
        return room // (page_bytes + BLOCK_TOKENS * BIAS.itemsize)

    def _pages_of(self, blocks: Sequence[int]) -> NDArray[np.int64]:
        block, layer, head = np.ix_(np.array(blocks, np.int64), np.arange(self._layers), np.arange(self._heads))
        return np.ravel((layer * self._blocks + block) * self._heads + head)

    def _write_pages(self, pages: NDArray[np.int64], content: Tensor) -> None:
        device = self._pool.device
        self._bytes[upload(pages, device)] = content.to(device).view(len(pages), self._bytes.shape[1])
