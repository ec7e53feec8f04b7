"""The wire encodings. Each treats its input as a flat array of values, be it KV cache or hidden states."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch
import zstandard
from torch import Tensor

from kvrelay.cache.keys import BLOCK_TOKENS, Encoding
from kvrelay.cache.pages import LayerState, Pages, PageStore
from kvrelay.errors import LinkError
from kvrelay.kernels.threads import use_threads
from kvrelay.routing.costs import Compression
from kvrelay.timing import best_s

MAX_GROUP_SIZE = 64
"""At most this many adjacent values share a scale, so that an outlier in a hidden state affects few others."""
QUANTIZED_TYPES = {"int8": (torch.int8, 127.0), "fp8": (torch.float8_e4m3fn, 448.0)}  # (dtype, its largest value)
# KV cache has too few repeats to search for. Nearly all of the gain comes from entropy coding.
ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7, write_content_size=True
)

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
    dtype = states[0].dtype
    if encoding == "lossless":
        # A value's last byte holds its sign and exponent, with about 3 bits of entropy. The rest do not compress.
        planes = plain.numpy().reshape(-1, dtype.itemsize)
        packed = zstandard.ZstdCompressor(compression_params=ENTROPY_ONLY).compress(planes[:, -1].tobytes())
        return torch.from_numpy(np.concatenate((planes[:, :-1].ravel(), np.frombuffer(packed, np.uint8))))
    quantized_dtype, largest = QUANTIZED_TYPES[encoding]
    groups = plain.view(dtype).view(-1, _group_size(states)).float()
    scales = (groups.abs().amax(1, keepdim=True) / largest).clamp(min=1e-30).bfloat16()
    scaled = (groups / scales).clamp(-largest, largest)
    values = (scaled.round() if encoding == "int8" else scaled).to(quantized_dtype)
    return torch.cat((scales.view(torch.uint8).flatten(), values.view(torch.uint8).flatten()))


def decode(encoding: Encoding, wire: Tensor, states: Sequence[LayerState], size: int) -> Tensor:
    """Return the `size` plain bytes, or raise LinkError. What a peer sends cannot cause a larger allocation."""
    dtype = states[0].dtype
    count = size // dtype.itemsize
    if encoding == "plain":
        _check_size(len(wire) == size, encoding)
        return wire
    if encoding == "lossless":
        planes = np.empty((count, dtype.itemsize), np.uint8)
        content = wire.numpy()
        packed = content[size - count :].data
        try:
            _check_size(len(content) > size - count and zstandard.frame_content_size(packed) == count, encoding)
            planes[:, -1] = np.frombuffer(zstandard.decompress(packed), np.uint8)
        except zstandard.ZstdError as error:
            raise LinkError(f"the peer sent a damaged lossless payload: {error}") from error
        planes[:, :-1] = content[: size - count].reshape(count, -1)
        return torch.from_numpy(planes.ravel())
    groups = count // _group_size(states)
    _check_size(len(wire) == 2 * groups + count, encoding)
    scales = wire[: 2 * groups].view(torch.bfloat16)
    values = wire[2 * groups :].view(QUANTIZED_TYPES[encoding][0])
    return (values.float().view(groups, -1) * scales[:, None]).to(dtype).flatten().view(torch.uint8)


def measure_compression(store: PageStore) -> Compression:
    """Measure the lossless encoding's ratio and speed on the store's first blocks, which must hold real KV cache."""
    if not store.bytes_per_token:
        return Compression(ratio=1.0, byte_s=0.0)
    blocks = range(min(2, len(store.layers[0])))
    pages = Pages(range(len(store.layers)), blocks, len(blocks) * BLOCK_TOKENS)
    plain = torch.empty(store.bytes_of(pages.layers, pages.tokens), dtype=torch.uint8)
    store.read(pages, plain)
    size = len(plain)
    took_s = best_s(lambda: decode("lossless", encode("lossless", plain, store.states), store.states, size), tries=3)
    return Compression(len(encode("lossless", plain, store.states)) / size, took_s / size)


def _group_size(states: Sequence[LayerState]) -> int:
    return math.gcd(MAX_GROUP_SIZE, *(state.width for state in states))


def _check_size(right_size: bool, encoding: Encoding) -> None:
    if not right_size:
        raise LinkError(f"the peer sent a {encoding} payload of the wrong size")
