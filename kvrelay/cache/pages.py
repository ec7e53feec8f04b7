"""The paged tensors behind a pool's blocks, and their packing into plain bytes."""

import copy
import logging
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from kvrelay.cache.files import BlockBytes
from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.kernels.copying import PageCopier, Region
from kvrelay.kernels.interface import Copier
from kvrelay.kernels.memory import huge_page_bytes
from kvrelay.kernels.shared_memory import CAN_SHARE, SharedMemory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LayerState:
    """What one layer keeps for each token: `parts` vectors (a key and a value) of `width` for each head."""

    heads: int
    parts: int
    width: int
    dtype: torch.dtype

    @property
    def bytes_per_token(self) -> int:
        return self.heads * self.parts * self.width * self.dtype.itemsize


@dataclass(frozen=True)
class Pages:
    """The first `tokens` tokens that `blocks` hold, in some of the layers."""

    layers: range
    blocks: Sequence[int]
    tokens: int


class PageStore:
    """`layers[i]` is [block, head, part, token, width]. The block pool decides who may touch a block."""

    def __init__(
        self,
        states: Sequence[LayerState],
        blocks: int,
        device: torch.device,
        touch: bool = True,
        copier: Callable[[Sequence[Tensor]], Copier] = PageCopier,
        slices: int = 1,
        shared: bool = False,
        touch_limit_bytes: int | None = None,
    ) -> None:
        """Without `touch`, the pages are uninitialized, and take host memory only as they are used.

        With `shared`, pages in host memory can be mapped by the user's other processes.
        With `touch_limit_bytes`, all pages are zeros, but those beyond the limit take host memory only once used.
        """
        self.device = device
        self.slices = slices
        """The store has one of this many slices of the KV heads. Other tensor-parallel ranks have the rest."""
        self._new_copier = copier
        self.shared: SharedMemory | None = None
        shapes = [(blocks, state.heads, state.parts, BLOCK_TOKENS, state.width) for state in states]
        sizes = [blocks * BLOCK_TOKENS * state.bytes_per_token for state in states]
        # The layers lie end to end in one allocation, so that a peer can map them all with one handle.
        self._memory = self._allocate(total := sum(sizes), touch, shared)
        parts = self._memory.split(sizes)
        self._hold(
            states, [part.view(s.dtype).view(shape) for part, s, shape in zip(parts, states, shapes, strict=True)]
        )
        self.touched_blocks = blocks if touch else 0
        """The first so many blocks have taken their memory from the start."""
        if touch and device.type == "cpu":
            if touch_limit_bytes is not None and total > touch_limit_bytes:
                self.touched_blocks = blocks * touch_limit_bytes // total
            # Otherwise one step would fault in a huge page for every layer, and stall.
            for layer in self.layers:
                layer[: self.touched_blocks].zero_()

    @property
    def whole_bytes_per_token(self) -> int:
        return self.bytes_per_token * self.slices

    @property
    def is_mappable(self) -> bool:
        """Whether `copy_from_pool` works. On a GPU it needs the Triton kernels."""
        return self.bytes_per_token > 0 and self._copier.copies_from_pools

    def all_pages(self) -> Tensor:
        """Return the pages of every layer in turn, as [page, part, token, width]. The layers must be alike."""
        return self._memory.view(self.layers[0].dtype).view(-1, *self.layers[0].shape[2:])

    def cut(self, slices: int) -> "PageStore":
        """Return a view in which each block is `slices` neighbouring blocks, each with a slice of its heads."""
        if slices > 1 and slices not in self._cuts:
            cut = self._cuts[slices] = copy.copy(self)
            cut._hold(
                [replace(state, heads=state.heads // slices) for state in self.states],
                [layer.view(len(layer) * slices, -1, *layer.shape[2:]) for layer in self.layers],
            )
        return self._cuts.get(slices, self)

    def first_layers(self, count: int) -> "PageStore":
        view = copy.copy(self)
        view._hold(self.states[:count], self.layers[:count])
        return view

    def block_in_parts(self, block: int, part_bytes: int) -> "PageStore":
        """Return a view of one block's bytes as block 0, in layers of at most `part_bytes`, a multiple of 16."""
        parts = [part for layer in self.layers for part in layer[block].view(torch.uint8).view(-1).split(part_bytes)]
        view = copy.copy(self)
        view._hold(
            [LayerState(1, 1, len(part) // BLOCK_TOKENS, torch.uint8) for part in parts],
            [part.view(1, 1, 1, BLOCK_TOKENS, -1) for part in parts],
        )
        return view

    def bytes_of(self, layers: range, tokens: int) -> int:
        return tokens * sum(self.layer_bytes[layers.start : layers.stop])

    def read(self, pages: Pages, buffer: Tensor) -> None:
        """Copy the pages to the front of a buffer of bytes, on the host or on their own device."""
        self._copy(pages, buffer, unpack=False)

    def write(self, pages: Pages, buffer: Tensor) -> None:
        """Fill the pages from bytes that `read` made."""
        self._copy(pages, buffer, unpack=True)

    def copy_from_pool(self, source: Sequence[Region], source_blocks: Sequence[int], blocks: Sequence[int]) -> None:
        """Fill whole blocks from the layers of another pool on the same kind of device."""
        self._copier.copy_from_pool(source, source_blocks, blocks)

    def read_block(self, block: int) -> BlockBytes:
        """Return a full block's bytes, as the host and disk tiers keep them."""
        content = np.empty(self.bytes_per_token * BLOCK_TOKENS, np.uint8)
        self.read(Pages(range(len(self.layers)), [block], BLOCK_TOKENS), torch.from_numpy(content))
        return content

    def write_block(self, block: int, content: BlockBytes) -> None:
        """Any thread may call this."""
        self._copier.write_block(block, content)

    def compile_copies(self) -> None:
        """Copy one token out and back in, so that no transfer has to wait for a GPU's copy kernels to compile."""
        token, packed = Pages(range(len(self.layers)), [0], 1), torch.empty(self.bytes_per_token, dtype=torch.uint8)
        self.read(token, packed)
        self.write(token, packed)
        if self.device.type == "cuda" and self.is_mappable:
            self.copy_from_pool([Region(layer.data_ptr(), layer.nbytes) for layer in self.layers], [0], [0])

    def copy_block(self, source: int, target: int) -> None:
        for layer in self.layers:
            layer[target].copy_(layer[source])

    async def blocks_written(self) -> None:
        """Wait until every rank has its slices of what `write_block` was given."""

    def _allocate(self, size: int, touch: bool, shared: bool) -> Tensor:
        if not (touch and size):
            return torch.empty(size, dtype=torch.uint8, device=self.device)
        if self.device.type != "cpu":
            return torch.zeros(size, dtype=torch.uint8, device=self.device)
        if shared and CAN_SHARE:
            try:
                memory = SharedMemory.create(f"kvrelay-pool-{secrets.token_hex(16)}", size)
                memory.commit(0, size)
                self.shared = memory
            except OSError as error:
                log.warning("Other workers cannot map this worker's pool: %s", error)
        return self.shared.bytes if self.shared else huge_page_bytes(size)

    def _hold(self, states: Sequence[LayerState], layers: list[Tensor]) -> None:
        self.states = states
        self.layers = layers
        self.layer_bytes = [state.bytes_per_token for state in states]
        """A token takes this many bytes in each layer."""
        self.bytes_per_token = sum(self.layer_bytes)
        self._copier = self._new_copier(layers)
        self._cuts: dict[int, PageStore] = {}

    def _copy(self, pages: Pages, buffer: Tensor, unpack: bool) -> None:
        if size := self.bytes_of(pages.layers, pages.tokens):
            self._copier.copy(pages.layers, pages.blocks, pages.tokens, buffer[:size], unpack)
