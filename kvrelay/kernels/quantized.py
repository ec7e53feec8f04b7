"""The layout in which every quantized weight reaches the kernels, whatever format its checkpoint has."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from kvrelay.results import Quantization

GROUP_MULTIPLE = 32
"""A group that is not a whole row has a multiple of this many columns."""
WeightKind = Quantization | Literal["mxfp4"]
"""MXFP4 has E2M1 values, groups of 32 columns whose scales are powers of two, and no zeros or input order."""
VALUE_DTYPES: dict[WeightKind, torch.dtype] = {
    "int8": torch.int8,
    "int4": torch.uint8,
    "fp8": torch.float8_e4m3fn,
    "mxfp4": torch.uint8,
}
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight [outputs, inputs] whose entries are `(value - zero) * scale`, with a scale for each group of a row."""

    kind: WeightKind
    values: Tensor
    """[outputs, columns] of `VALUE_DTYPES[kind]`. A byte of a 4-bit kind has two codes, the low nibble first."""
    scales: Tensor
    """[outputs, groups], in any float type. A scale may be zero or negative."""
    zeros: Tensor | None
    """int8 [outputs, groups]. Without them, the zero is 8 for int4 and 0 for int8. fp8 never has them."""
    group: int
    """The columns that share a scale. The last group may be shorter, and a single group may have any size."""
    inputs: int
    input_order: Tensor | None = None
    """int32 [columns]: the input that each column multiplies. Without it, column i multiplies input i.

    GPTQ's activation order needs it. An input may recur in padding columns, whose weights are zero.
    """

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.inputs

    @property
    def columns(self) -> int:
        return self.inputs if self.input_order is None else len(self.input_order)

    def __getitem__(self, outputs: slice | Tensor) -> "QuantizedWeight":
        zeros = None if self.zeros is None else self.zeros[outputs]
        return replace(self, values=self.values[outputs], scales=self.scales[outputs], zeros=zeros)

    def unpacked(self) -> Tensor:
        """Return the values as [outputs, columns], with one in each element."""
        if self.kind not in ("int4", "mxfp4"):
            return self.values
        codes = torch.stack((self.values & 15, self.values >> 4), dim=2).flatten(1)[:, : self.columns]
        return codes if self.kind == "int4" else torch.tensor(E2M1_VALUES, device=codes.device)[codes.int()]

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        def by_column(by_group: Tensor) -> Tensor:
            return by_group.float().repeat_interleave(self.group, dim=1)[:, : self.columns]

        zeros = (8 if self.kind == "int4" else 0) if self.zeros is None else by_column(self.zeros)
        weight = (self.unpacked().float() - zeros) * by_column(self.scales)
        if self.input_order is not None:
            weight = weight.new_zeros(self.shape).index_add_(1, self.input_order, weight)
        return weight.to(dtype)


def pack_nibbles(values: Tensor) -> Tensor:
    """Pack [outputs, columns] of 0 to 15 as `QuantizedWeight.values` holds int4. An odd row gets a spare nibble."""
    even = torch.nn.functional.pad(values.to(torch.uint8), (0, values.shape[1] % 2))
    return even[:, 0::2] | even[:, 1::2] << 4
