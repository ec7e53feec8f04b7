"""Entropy coding of bytes, with zstd's Huffman coder."""

from collections.abc import Sequence

import numpy as np
import torch
import zstandard
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.errors import LinkError

# KV cache has too few repeats to search for. Nearly all of the gain comes from entropy coding.
ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7, write_content_size=True
)


def compress(sections: Sequence[NDArray[np.uint8]]) -> Tensor:
    """Return one frame, as flat uint8. Each contiguous section gets Huffman tables of its own."""
    stream = zstandard.ZstdCompressor(compression_params=ENTROPY_ONLY).compressobj(sum(map(len, sections)))
    frame = bytearray()
    for section in sections:
        frame += stream.compress(section.data) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    return torch.frombuffer(frame + stream.flush(), dtype=torch.uint8)


def decompress(frame: Tensor, size: int, encoding: str) -> NDArray[np.uint8]:
    """Return the sections end to end, or raise LinkError. No frame causes an allocation of over `size` bytes."""
    try:
        if zstandard.frame_content_size(frame.numpy().data) != size:
            raise LinkError(f"the peer sent a {encoding} payload of the wrong size")
        return np.frombuffer(zstandard.decompress(frame.numpy().data), np.uint8)
    except zstandard.ZstdError as error:
        raise LinkError(f"the peer sent a damaged {encoding} payload: {error}") from error
