"""A linear layer's weight that is still in its file. A rank slices it first, and then reads only what is left."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvrelay.kernels.quantized import QuantizedWeight

PartReader = Callable[[range, range], Tensor | QuantizedWeight]
"""A function that reads some adjacent outputs and inputs of a weight."""
SMALLEST_GAP = 16
"""Outputs that lie closer together than this are read at once, with those between them."""


@dataclass(frozen=True)
class StoredWeight:
    read_part: PartReader
    outputs: range | Tensor
    inputs: range
    is_quantized: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.outputs), len(self.inputs)

    def __getitem__(self, kept: slice | Tensor) -> "StoredWeight":
        if isinstance(self.outputs, range) and isinstance(kept, slice) and kept.step in (None, 1):
            return replace(self, outputs=self.outputs[kept])
        outputs = self.outputs
        indices = torch.arange(outputs.start, outputs.stop) if isinstance(outputs, range) else outputs
        return replace(self, outputs=indices[kept].contiguous())

    def take_inputs(self, kept: slice) -> "StoredWeight":
        return replace(self, inputs=self.inputs[kept])

    def runs(self) -> tuple[list[range], Tensor | None]:
        """Return the ranges of outputs to read, and unless that is all of them in order, the rows of those to keep."""
        if isinstance(self.outputs, range):
            return [self.outputs], None
        wanted = self.outputs.unique()
        parts = wanted.tensor_split((wanted.diff() > SMALLEST_GAP).nonzero()[:, 0] + 1)
        runs = [range(int(part[0]), int(part[-1]) + 1) for part in parts]
        return runs, torch.searchsorted(torch.cat([torch.arange(run.start, run.stop) for run in runs]), self.outputs)
