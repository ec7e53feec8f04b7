"""The tables from which a GPU's kernels attend to a batch's compacted prefixes. They serve every layer."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.kernels.compacted import CompactedPrefix

TILE_TOKENS = 64
PROGRAMS = 512
"""A step's tiles are cut into parts for about this many programs, which is enough to fill a GPU."""
PART_ENTRIES = 4
"""A part has a multiple of this many entries, so that a short prefix is not cut into parts of a few keys."""
TOKENS_PER_PROGRAM = 16
"""A program takes this many of a tile's tokens, when four query heads share a KV head."""


class PrefixTables:
    """A *token* is a batch row that has a prefix. The tokens of one prefix are cut into tiles, which share its reads.

    A tile's work is cut into *parts*. A longer prefix gets more, so that all parts have about as many entries.
    """

    def __init__(
        self, prefix_rows: Mapping[CompactedPrefix, NDArray[np.int32]], upload: Callable[[NDArray[Any]], Tensor]
    ) -> None:
        work = sum(prefix.pages.shape[0] * -(-len(rows) // TOKENS_PER_PROGRAM) for prefix, rows in prefix_rows.items())
        token_fields: list[tuple[int, ...]] = []
        tile_fields = []
        for prefix, rows in prefix_rows.items():
            entries = prefix.pages.shape[0]
            part_count = max(1, min(entries // PART_ENTRIES, PROGRAMS * entries // max(work, 1)))
            pool, pages, biases, first_entries = _addresses(prefix)
            for first in range(0, len(rows), TILE_TOKENS):
                tile = rows[first : first + TILE_TOKENS].tolist()
                tile_fields.append((pool, pages, biases, len(token_fields), len(tile), part_count))
                token_fields += [(row, first_entries, part_count, 0) for row in tile]
        tokens, tiles = np.array(token_fields, np.int64), np.array(tile_fields, np.int64)
        tokens[:, 3] = tokens[:, 2].cumsum() - tokens[:, 2]
        counts = tiles[:, 5]
        parts = tiles.repeat(counts, axis=0)
        parts[:, 5] = np.arange(len(parts)) - (counts.cumsum() - counts).repeat(counts)

        self.tokens = upload(tokens)
        """A row for each token: its batch row, the address of `first_entries`, its parts, and all earlier tokens'."""
        self.parts = upload(parts)
        """A row for each part: the addresses of `pool`, `pages` and `biases`, its tile's first token and token count,
        and its index among the tile's parts.
        """
        self.token_parts = int(tokens[:, 2].sum())
        self.largest_tile = int(tiles[:, 4].max())
        self.kinds = list({(p.pool.dtype, p.pool.shape[1:], p.first_entries.shape): p for p in prefix_rows}.values())
        """This holds one prefix of each dtype and shape, so that a layer need not check them all."""


def _addresses(prefix: CompactedPrefix) -> list[int]:
    tensors = (prefix.pool, prefix.pages, prefix.biases, prefix.first_entries)
    if prefix.pool.data_ptr() % 16 or not all(tensor.is_contiguous() for tensor in tensors):
        raise ValueError("a compacted prefix's tensors must be contiguous, and its pool must be aligned to 16 bytes")
    return [tensor.data_ptr() for tensor in tensors]
