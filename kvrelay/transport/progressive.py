"""The progressive codec: a coarse form of KV cache, and the residual that turns the coarse form into the exact bits.

The coarse form has an 8-bit code for each value and a step for each token. Steps follow the values' spread, so most
codes are small, and entropy coding leaves about six bits of each.
The residual is the difference between the bit patterns of the exact and the coarse values, as integers.

A block is quantized apart from all others, so the two parts may be fetched in different pieces. Both ends must get the
same coarse values. Every product here is therefore exact in float32, and the residual has a checksum.
"""

import math
import zlib
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.pages import LayerState
from kvrelay.errors import LinkError
from kvrelay.transport.entropy import compress, decompress

KEY_STEPS_PER_RMS = 16.0
VALUE_STEPS_PER_RMS = 12.0
"""Keys get finer steps than values, because attention exponentiates their errors."""
MEAN_STEPS_PER_RMS = 8.0
LARGEST_CODE = 127
STEP_SHIFT = 21
"""A step is a float32 without its last 21 bits. It keeps two bits of mantissa."""
SMALLEST_STEP = (127 - 40) << 2
"""These are the kept bits of 2⁻⁴⁰. A step is sent as a byte that counts up from them."""
LARGEST_VALUE = 2.0**30
CHECKSUM_BYTES = 4


class _Rows(NamedTuple):
    """Quantized rows: `codes` is int8 [..., width], and `steps` is uint8 [..., 1]."""

    codes: Tensor
    steps: Tensor

    @classmethod
    def of(cls, rows: Tensor, steps_per_rms: float) -> "_Rows":
        wanted = rows.norm(dim=-1, keepdim=True) / (steps_per_rms * math.sqrt(rows.shape[-1]))
        # Rounding takes less than an eighth off a step, so this floor keeps an outlier from being clipped.
        wanted = wanted.maximum(rows.abs().amax(-1, keepdim=True) / (LARGEST_CODE * 7 / 8))
        steps = (((wanted.view(torch.int32) + (1 << STEP_SHIFT - 1)) >> STEP_SHIFT) - SMALLEST_STEP).clamp(0, 255)
        codes = (rows / _step_sizes(steps)).round_().clamp_(-LARGEST_CODE, LARGEST_CODE)
        return cls(codes.to(torch.int8), steps.to(torch.uint8))

    def values(self) -> Tensor:
        return self.codes.float().mul_(_step_sizes(self.steps))


class _Coarse(NamedTuple):
    """A page is one head of one block in one layer. Some channels of keys have a large mean, which is sent apart."""

    key_means: _Rows
    """The codes are [page, 1, 1, width]."""
    keys: _Rows
    """The codes are [page, 1, token, width]."""
    values: _Rows
    """The codes are [page, parts - 1, token, width]."""

    @classmethod
    def of(cls, plain: Tensor, states: Sequence[LayerState]) -> "_Coarse":
        pages = plain.view(states[0].dtype).view(-1, *_page_shape(states))
        pages = pages.float().nan_to_num(0.0, 0.0, 0.0).clamp_(-LARGEST_VALUE, LARGEST_VALUE)
        keys, values = pages[:, :1], pages[:, 1:]
        means = _Rows.of(keys.mean(2, keepdim=True), MEAN_STEPS_PER_RMS)
        return cls(means, _Rows.of(keys - means.values(), KEY_STEPS_PER_RMS), _Rows.of(values, VALUE_STEPS_PER_RMS))

    def plain(self, dtype: torch.dtype) -> Tensor:
        pages = torch.cat((self.keys.values().add_(self.key_means.values()), self.values.values()), dim=1)
        largest = torch.finfo(dtype).max
        return pages.clamp_(-largest, largest).to(dtype).flatten().view(torch.uint8)


def has_coarse_form(states: Sequence[LayerState]) -> bool:
    """Return whether all layers hold one kind of float, of more than a byte."""
    dtypes = {state.dtype for state in states}
    return len(dtypes) == 1 and dtypes <= {torch.bfloat16, torch.float16, torch.float32}


def encode_coarse(plain: Tensor, states: Sequence[LayerState]) -> Tensor:
    """Encode whole blocks, in `PageStore.read`'s layout. Both the input and the result are flat uint8."""
    return compress([part.flatten().view(torch.uint8).numpy() for rows in _Coarse.of(plain, states) for part in rows])


def decode_coarse(wire: Tensor, states: Sequence[LayerState], size: int) -> Tensor:
    parts, tokens, width = _page_shape(states)
    pages = size // (parts * tokens * width * states[0].dtype.itemsize)
    row_shapes = (pages, 1, 1), (pages, 1, tokens), (pages, parts - 1, tokens)
    shapes = [(*rows, last) for rows in row_shapes for last in (width, 1)]
    *starts, total = accumulate(map(math.prod, shapes))
    sections = np.split(decompress(wire, total, "coarse"), starts)
    tensors = [torch.tensor(section).view(shape) for section, shape in zip(sections, shapes, strict=True)]
    rows = [_Rows(codes.view(torch.int8), steps) for codes, steps in zip(tensors[::2], tensors[1::2], strict=True)]
    return _Coarse(*rows).plain(states[0].dtype)


def encode_residual(plain: Tensor, states: Sequence[LayerState]) -> Tensor:
    dtype = states[0].dtype
    integers = np.dtype(f"i{dtype.itemsize}")
    difference = plain.numpy().view(integers) - _Coarse.of(plain, states).plain(dtype).numpy().view(integers)
    # Zigzag coding moves the sign to the lowest bit, so the upper bytes of a small difference are zero.
    zigzag = (difference << 1) ^ (difference >> (8 * dtype.itemsize - 1))
    planes = np.ascontiguousarray(zigzag.view(np.uint8).reshape(-1, dtype.itemsize).T)
    return compress([np.frombuffer(_checksum(plain), np.uint8), *planes])


def add_residual(wire: Tensor, states: Sequence[LayerState], coarse: Tensor) -> Tensor:
    """Return the exact bytes, given the decoded coarse form of the same pages."""
    itemsize = states[0].dtype.itemsize
    content = decompress(wire, CHECKSUM_BYTES + len(coarse), "residual")
    zigzag = np.stack(np.split(content[CHECKSUM_BYTES:], itemsize), axis=1).ravel().view(f"u{itemsize}")
    difference = (zigzag >> 1) ^ -(zigzag & 1)
    exact = torch.from_numpy((coarse.numpy().view(zigzag.dtype) + difference).view(np.uint8))
    if _checksum(exact) != content[:CHECKSUM_BYTES].tobytes():
        raise LinkError("the peer sent a residual that does not fit its coarse form")
    return exact


def _page_shape(states: Sequence[LayerState]) -> tuple[int, int, int]:
    """Return (parts, tokens, width). Layers of unlike shapes are all cut into pages of one part."""
    if len({(state.parts, state.width) for state in states}) == 1:
        return states[0].parts, BLOCK_TOKENS, states[0].width
    return 1, BLOCK_TOKENS, math.gcd(*(state.width for state in states))


def _step_sizes(steps: Tensor) -> Tensor:
    return ((steps.int() + SMALLEST_STEP) << STEP_SHIFT).view(torch.float32)


def _checksum(plain: Tensor) -> bytes:
    return zlib.crc32(plain.numpy().data).to_bytes(CHECKSUM_BYTES, "little")
