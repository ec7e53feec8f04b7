"""LoRA adapters as the kernels take them. Rows with different adapters, or with none, share a batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class LowRank(NamedTuple):
    """One module's update, which adds `norm(x) @ a.T @ b.T` to some of a fused layer's outputs before its activation.

    Both tensors are on the kernels' device, in their dtype. The adapter's scaling is part of `b`.
    """

    a: Tensor
    """[rank, inputs]"""
    b: Tensor
    """[outputs, rank]"""
    first_output: int
    """Row 0 of `b` updates this row of the layer's weight. The updates of one layer do not overlap."""


@dataclass(frozen=True, eq=False)
class Adapter:
    """An adapter never changes, and no layer refers to it. A kernel set may subclass this to keep a packed form."""

    updates: Mapping[int, tuple[LowRank, ...]]
    """The keys are the `LinearSpec.site` of each layer that the adapter changes."""


class AdapterRows:
    """The rows of a batch that use each adapter, in rising order. A row of the base model is in none of them."""

    tiles: Tensor | None = None
    """A GPU's kernels keep their table of these rows here, and its scratch memory in `shrunk`."""
    shrunk: Tensor | None = None

    def __init__(self, rows: Mapping[Adapter, NDArray[np.int32]]) -> None:
        self.rows = rows

    def changes(self, site: int) -> bool:
        return any(site in adapter.updates for adapter in self.rows)
