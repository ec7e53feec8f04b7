"""Copies a GPU's KV cache pages on the copy stream, with one kernel and at most one host transfer for each part."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.kernels.copying import Region, check_copy, check_pool_copy

WORDS_PER_PROGRAM = 1024
MOST_STAGED_BYTES = 64 << 20
"""A larger copy to or from the host goes in parts. A snapshot may be larger than the memory that the pools leave."""


class DeviceCopier:
    """A Copier that does not wait for the running step, so pages must be completely written before it reads them."""

    copies_from_pools = True

    def __init__(self, layers: Sequence[Tensor], copy_stream: Callable[[], AbstractContextManager[None]]) -> None:
        self._layers = layers
        self._copy_stream = copy_stream
        is_aligned = not any(layer.shape[4] * layer.itemsize % 8 or layer.data_ptr() % 8 for layer in layers)
        self._word = torch.int64 if is_aligned else torch.uint8

    def copy(self, layers: range, blocks: Sequence[int], tokens: int, packed: Tensor, unpack: bool) -> None:
        tensors = self._layers[layers.start : layers.stop]
        word_bytes = self._word.itemsize
        block_tokens, device = tensors[0].shape[3], tensors[0].device
        token_words = [_page_bytes(layer) // block_tokens // word_bytes for layer in tensors]
        check_copy(tensors, blocks, tokens, sum(token_words) * word_bytes, packed)
        if not any(token_words):
            return
        direct = packed.device == device
        if not direct and packed.nbytes > MOST_STAGED_BYTES and len(layers) > 1 and tokens % block_tokens == 0:
            half = len(layers) // 2
            first_bytes = sum(token_words[:half]) * word_bytes * tokens
            self.copy(layers[:half], blocks, tokens, packed[:first_bytes], unpack)
            self.copy(layers[half:], blocks, tokens, packed[first_bytes:], unpack)
            return
        table = []
        for layer, words, earlier in zip(tensors, token_words, accumulate(token_words, initial=0), strict=False):
            table += [layer.data_ptr(), layer.shape[4] * layer.itemsize // word_bytes, words, earlier]
        parts = triton.cdiv(block_tokens * max(token_words), WORDS_PER_PROGRAM)
        with self._copy_stream():
            device_table = torch.tensor([*table, *blocks], device=device)
            staged = packed if direct else torch.empty_like(packed, device=device)
            if unpack and not direct:
                staged.copy_(packed, non_blocking=True)
            _copy[triton.cdiv(tokens, block_tokens), len(layers), parts](
                device_table, staged.view(self._word), tokens, sum(token_words), unpack, block_tokens, WORDS_PER_PROGRAM
            )
            if not (unpack or direct):
                packed.copy_(staged, non_blocking=True)

    def write_block(self, block: int, content: NDArray[np.uint8]) -> None:
        self.copy(range(len(self._layers)), [block], self._layers[0].shape[3], torch.from_numpy(content), unpack=True)

    def copy_from_pool(self, source: Sequence[Region], source_blocks: Sequence[int], blocks: Sequence[int]) -> None:
        layers, word_bytes = self._layers, self._word.itemsize
        check_pool_copy(source, source_blocks, layers, blocks)
        page_words = [_page_bytes(layer) // word_bytes for layer in layers]
        table = []
        for region, layer, words in zip(source, layers, page_words, strict=True):
            table += [region.address, layer.data_ptr(), words]
        with self._copy_stream():
            device_table = torch.tensor([*table, *source_blocks, *blocks], device=layers[0].device)
            _copy_from_pool[len(blocks), len(layers), triton.cdiv(max(page_words), WORDS_PER_PROGRAM)](
                device_table, tl.int64 if word_bytes == 8 else tl.uint8, WORDS_PER_PROGRAM
            )


def _page_bytes(layer: Tensor) -> int:
    """A layer may have a width of 0, and its strides do not show that."""
    return layer.shape[1:].numel() * layer.itemsize


@triton.jit
def _copy_from_pool(table: tl.tensor, WORD: tl.constexpr, WORDS: tl.constexpr) -> None:
    """Copy a part of one page. `table` has an entry of three numbers for each layer, and then both pools' block ids."""
    entry = table + 3 * tl.program_id(1)
    block_ids = table + 3 * tl.num_programs(1) + tl.program_id(0)
    page_words = tl.load(entry + 2)
    source = tl.load(entry).to(tl.pointer_type(WORD)) + tl.load(block_ids) * page_words
    target = tl.load(entry + 1).to(tl.pointer_type(WORD)) + tl.load(block_ids + tl.num_programs(0)) * page_words
    word = tl.program_id(2) * WORDS + tl.arange(0, WORDS)
    tl.store(target + word, tl.load(source + word, word < page_words), word < page_words)


@triton.jit(do_not_specialize=["tokens", "all_token_words"])
def _copy(
    table: tl.tensor,
    staged: tl.tensor,
    tokens: tl.tensor,
    all_token_words: tl.tensor,
    UNPACK: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """Copy a part of one page. `table` has an entry of four numbers for each layer, and then the block ids."""
    index = tl.program_id(0)
    entry = table + 4 * tl.program_id(1)
    vector_words, token_words, earlier_token_words = tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    block = tl.load(table + 4 * tl.num_programs(1) + index)
    page = tl.load(entry).to(staged.dtype) + block * BLOCK_TOKENS * token_words

    word = tl.program_id(2) * WORDS + tl.arange(0, WORDS)
    used = tl.minimum(tokens - index * BLOCK_TOKENS, BLOCK_TOKENS)
    in_full_pages = (tokens // BLOCK_TOKENS * BLOCK_TOKENS).to(tl.int64)
    if used == BLOCK_TOKENS:
        staged += earlier_token_words * in_full_pages + index * BLOCK_TOKENS * token_words
        in_page = word
    else:
        staged += all_token_words * in_full_pages + earlier_token_words * used
        run, whole_run = (used * vector_words).to(tl.int32), (BLOCK_TOKENS * vector_words).to(tl.int32)
        in_page = word // run * whole_run + word % run
    inside = word < used * token_words
    if UNPACK:
        tl.store(page + in_page, tl.load(staged + word, inside), inside)
    else:
        tl.store(staged + word, tl.load(page + in_page, inside), inside)
