"""The paged tensors behind a pool's blocks, and their packing into plain bytes."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from kvrelay.cache.files import BlockBytes
from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.kernels.copying import PageCopier
from kvrelay.kernels.interface import Copier
from kvrelay.kernels.memory import HugePageArena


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
    ) -> None:
        """Without `touch`, the pages are uninitialized, and take host memory only as they are used."""
        self.device = device
        self.slices = slices
        """The store has one of this many slices of the KV heads. Other tensor-parallel ranks have the rest."""
        self._new_copier = copier
        arena, layers = HugePageArena(), []
        for state in states:
            shape = (blocks, state.heads, state.parts, BLOCK_TOKENS, state.width)
            if not touch:
                layers.append(torch.empty(shape, dtype=state.dtype, device=device))
            elif device.type == "cpu":
                # The pages are touched now. Otherwise one step would fault in a huge page for every layer, and stall.
                layers.append(arena.zeros(shape, state.dtype).zero_())
            else:
                layers.append(torch.zeros(shape, dtype=state.dtype, device=device))
        self._hold(states, layers)

    @property
    def whole_bytes_per_token(self) -> int:
        return self.bytes_per_token * self.slices

    def cut(self, slices: int) -> "PageStore":
        """Return a view in which each block is `slices` neighbouring blocks, each with a slice of its heads."""
        if slices > 1 and slices not in self._cuts:
            cut = self._cuts[slices] = copy.copy(self)
            cut._hold(
                [replace(state, heads=state.heads // slices) for state in self.states],
                [layer.view(len(layer) * slices, -1, *layer.shape[2:]) for layer in self.layers],
            )
        return self._cuts.get(slices, self)

    def bytes_of(self, layers: range, tokens: int) -> int:
        return tokens * sum(self.layer_bytes[layers.start : layers.stop])

    def read(self, pages: Pages, buffer: Tensor) -> None:
        """Copy the pages to the front of a buffer of bytes, on the host or on their own device."""
        self._copy(pages, buffer, unpack=False)

    def write(self, pages: Pages, buffer: Tensor) -> None:
        """Fill the pages from bytes that `read` made."""
        self._copy(pages, buffer, unpack=True)

    def read_block(self, block: int) -> BlockBytes:
        """Return a full block's bytes, as the host and disk tiers keep them."""
        content = np.empty(self.bytes_per_token * BLOCK_TOKENS, np.uint8)
        self.read(Pages(range(len(self.layers)), [block], BLOCK_TOKENS), torch.from_numpy(content))
        return content

    def write_block(self, block: int, content: BlockBytes) -> None:
        self.write(Pages(range(len(self.layers)), [block], BLOCK_TOKENS), torch.from_numpy(content))

    def compile_copies(self) -> None:
        """Copy one token out and back in, so that no transfer has to wait for a GPU's copy kernels to compile."""
        token, packed = Pages(range(len(self.layers)), [0], 1), torch.empty(self.bytes_per_token, dtype=torch.uint8)
        self.read(token, packed)
        self.write(token, packed)

    def copy_block(self, source: int, target: int) -> None:
        for layer in self.layers:
            layer[target].copy_(layer[source])

    async def blocks_written(self) -> None:
        """Wait until every rank has its slices of what `write_block` was given."""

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
