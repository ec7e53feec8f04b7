"""Runs of consecutive blocks, which cross a link straight from one pool into the other.

A run's pages are contiguous within each layer, so each layer of a run is one message that needs no packing.
A message has a fixed cost, so short runs are still faster packed.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.pages import PageStore
from kvrelay.errors import LinkError
from kvrelay.transport.buffers import Buffer, DeviceBuffer
from kvrelay.transport.ucx import Ucx

SHORTEST_MESSAGE_BYTES = {"cpu": 1 << 20, "cuda": 4 << 20}
"""Below this average, packing is faster. The GPU's figure is an estimate: it packs at the rate of its own memory."""


def register_pool(ucx: Ucx, pool: PageStore) -> None:
    size = sum(layer.nbytes for layer in pool.layers)
    if size and (pool.device.type == "cpu" or ucx.reaches_gpu):
        ucx.register(pool.layers[0].data_ptr(), size)


def run_starts(blocks: Sequence[int]) -> list[int]:
    """Return the index at which each run of consecutive blocks starts."""
    return [index for index, block in enumerate(blocks) if index == 0 or block != blocks[index - 1] + 1]


def goes_direct(store: PageStore, blocks: int, runs: int, buffer: Buffer) -> bool:
    """Return whether one end of a link would move these blocks unpacked. `buffer` is that end's payload buffer."""
    reaches_pool = store.device.type == "cpu" or isinstance(buffer, DeviceBuffer)
    message_bytes = min(store.layer_bytes, default=0) * BLOCK_TOKENS * blocks / runs
    return reaches_pool and message_bytes >= SHORTEST_MESSAGE_BYTES[store.device.type]


def messages_of(store: PageStore, layers: range, blocks: Sequence[int], starts: Sequence[int]) -> list[Tensor]:
    """Return the pool's own bytes for each layer of each run."""
    runs = [(blocks[start], blocks[start] + end - start) for start, end in pairwise([*starts, len(blocks)])]
    return [store.layers[layer][first:end].view(torch.uint8).view(-1) for layer in layers for first, end in runs]


def announced_messages(store: PageStore, layers: range, blocks: Sequence[int], sizes: Sequence[int]) -> list[Tensor]:
    """Return where messages of these sizes belong. Raise LinkError unless they exactly fill the blocks' layers."""
    page_bytes = store.layer_bytes[layers.start] * BLOCK_TOKENS
    *starts, end = accumulate((size // page_bytes for size in sizes[: len(sizes) // len(layers)]), initial=0)
    if end == len(blocks) and set(starts) >= set(run_starts(blocks)) and end not in starts:
        messages = messages_of(store, layers, blocks, starts)
        if list(map(len, messages)) == list(sizes):
            return messages
    raise LinkError(f"the peer sent {len(sizes)} messages that do not fit the runs of {len(blocks)} blocks")
