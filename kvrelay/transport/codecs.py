"""The wire encodings. The two parts of the progressive codec are in progressive.py."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from kvrelay.cache.keys import BLOCK_TOKENS, Encoding
from kvrelay.cache.pages import LayerState, Pages, PageStore
from kvrelay.errors import LinkError
from kvrelay.kernels.threads import use_threads
from kvrelay.routing.costs import NO_COMPRESSION, Compression
from kvrelay.timing import best_s
from kvrelay.transport.entropy import compress, decompress
from kvrelay.transport.progressive import decode_coarse, encode_coarse, encode_residual, has_coarse_form

MAX_GROUP_SIZE = 64
"""At most this many adjacent values share a scale, so that an outlier in a hidden state affects few others."""
QUANTIZED_TYPES = {"int8": (torch.int8, 127.0), "fp8": (torch.float8_e4m3fn, 448.0)}  # (dtype, its largest value)

Result = TypeVar("Result")


class CodecThread:
    """Runs one link's encoding or decoding, which would block the event loop for tens of milliseconds a piece.

    The work may touch the link's buffers but never the block pool, whose blocks can change owners meanwhile.
    """

    def __init__(self) -> None:
        self.processor_s = 0.0
        # A torch thread pool on this thread would compete with the model's.
        self._executor = ThreadPoolExecutor(1, "codec", use_threads, (1,))

    async def run(self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._executor, self._timed, work)

    def close(self) -> None:
        self._executor.shutdown(wait=False)

    def _timed(self, work: Callable[[], Result]) -> Result:
        began_s = time.thread_time()
        result = work()
        self.processor_s += time.thread_time() - began_s
        return result


def encode(encoding: Encoding, plain: Tensor, states: Sequence[LayerState]) -> Tensor:
    """Encode a flat uint8 tensor that holds values of the dtype of `states`. The result is flat uint8 too."""
    if encoding == "plain":
        return plain
    if encoding == "coarse":
        return encode_coarse(plain, states)
    if encoding == "residual":
        return encode_residual(plain, states)
    dtype = states[0].dtype
    if encoding == "lossless":
        # A value's last byte holds its sign and exponent, with about 3 bits of entropy. The rest do not compress.
        planes = plain.numpy().reshape(-1, dtype.itemsize)
        packed = compress([np.ascontiguousarray(planes[:, -1])])
        return torch.from_numpy(np.concatenate((planes[:, :-1].ravel(), packed.numpy())))
    quantized_dtype, largest = QUANTIZED_TYPES[encoding]
    groups = plain.view(dtype).view(-1, _group_size(states)).float()
    scales = (groups.abs().amax(1, keepdim=True) / largest).clamp(min=1e-30).bfloat16()
    scaled = (groups / scales).clamp(-largest, largest)
    values = (scaled.round() if encoding == "int8" else scaled).to(quantized_dtype)
    return torch.cat((scales.view(torch.uint8).flatten(), values.view(torch.uint8).flatten()))


def decode(encoding: Encoding, wire: Tensor, states: Sequence[LayerState], size: int) -> Tensor:
    """Return the `size` plain bytes, or raise LinkError. What a peer sends cannot cause a larger allocation.

    A residual is not decoded alone. See `add_residual`.
    """
    dtype = states[0].dtype
    count = size // dtype.itemsize
    if encoding == "plain":
        _check_size(len(wire) == size, encoding)
        return wire
    if encoding == "coarse":
        return decode_coarse(wire, states, size)
    if encoding == "lossless":
        planes = np.empty((count, dtype.itemsize), np.uint8)
        _check_size(len(wire) > size - count, encoding)
        planes[:, -1] = decompress(wire[size - count :], count, encoding)
        planes[:, :-1] = wire.numpy()[: size - count].reshape(count, -1)
        return torch.from_numpy(planes.ravel())
    groups = count // _group_size(states)
    _check_size(len(wire) == 2 * groups + count, encoding)
    scales = wire[: 2 * groups].view(torch.bfloat16)
    values = wire[2 * groups :].view(QUANTIZED_TYPES[encoding][0])
    return (values.float().view(groups, -1) * scales[:, None]).to(dtype).flatten().view(torch.uint8)


def measure_compression(store: PageStore, encoding: Encoding) -> Compression:
    """Measure an encoding's ratio and speed on the store's first blocks, which must hold real KV cache."""
    if not store.bytes_per_token or (encoding == "coarse" and not has_coarse_form(store.states)):
        return NO_COMPRESSION
    blocks = range(min(2, len(store.layers[0])))
    pages = Pages(range(len(store.layers)), blocks, len(blocks) * BLOCK_TOKENS)
    plain = torch.empty(store.bytes_of(pages.layers, pages.tokens), dtype=torch.uint8)
    store.read(pages, plain)
    size = len(plain)
    took_s = best_s(lambda: decode(encoding, encode(encoding, plain, store.states), store.states, size), tries=3)
    return Compression(len(encode(encoding, plain, store.states)) / size, took_s / size)


def _group_size(states: Sequence[LayerState]) -> int:
    return math.gcd(MAX_GROUP_SIZE, *(state.width for state in states))


def _check_size(right_size: bool, encoding: Encoding) -> None:
    if not right_size:
        raise LinkError(f"the peer sent a {encoding} payload of the wrong size")
