"""A linear layer, and a norm that none can fuse, on the compiled CPU kernels."""

from array import array
from dataclasses import dataclass, replace
from functools import cached_property
from typing import get_args

import torch
from torch import Tensor

from kvrelay.kernels import _vector
from kvrelay.kernels.interface import Activation, Norm
from kvrelay.kernels.lora import AdapterRows
from kvrelay.kernels.vector_calls import Target, checked_address, in_float32, norm_fields, optional_address
from kvrelay.kernels.vector_lora import adapter_table
from kvrelay.kernels.vector_panels import Storage, input_padding, packed_from

ACTIVATIONS = get_args(Activation)
NO_SITE = -1


@dataclass(frozen=True)
class VectorLinear:
    """`panels` holds each panel's address in `weights`. vector_panels.py packs them."""

    target: Target
    dtype: torch.dtype
    weights: Tensor
    panels: Tensor
    storage: Storage
    bias: Tensor | None
    norm: Norm | None
    inputs: int
    outputs: int
    activation: Activation
    gated: bool
    result_dtype: torch.dtype
    vnni: bool
    site: int | None
    first_output: int = 0
    """`last_outputs` has dropped this many rows of the weight, which adapters still count."""

    def __call__(self, x: Tensor, residual: Tensor | None = None, adapters: AdapterRows | None = None) -> Tensor:
        rows, dtype = x.shape[0], self.dtype
        y = torch.empty(rows, self.outputs, dtype=self.result_dtype)
        added = 0 if residual is None else checked_address(residual, (rows, self.outputs), dtype)
        tensors = (checked_address(x, (rows, self.inputs), dtype), added, y.data_ptr())
        table = adapter_table(adapters, self.target)
        _vector.linear(self.target.fields, self.fields, table.fields, *tensors, rows)
        return y

    def last_outputs(self, outputs: int) -> "VectorLinear":
        width = 2 * self.target.lanes
        skipped = (self.outputs - outputs) // width * width
        return replace(
            self,
            panels=self.panels[skipped // width :],
            bias=None if self.bias is None else self.bias[skipped:],
            outputs=self.outputs - skipped,
            first_output=self.first_output + skipped,
        )

    def weight_rows(self, indices: Tensor) -> Tensor:
        outputs = array("q", indices.tolist())
        if outputs and not 0 <= min(outputs) <= max(outputs) < self.outputs:
            raise IndexError(f"rows {min(outputs)} to {max(outputs)} are not all among a layer's {self.outputs}")
        columns, order = self.storage.columns, self.storage.input_order
        dtype = torch.float32 if self.storage.kind else packed_from(self.dtype)
        rows = torch.empty(len(outputs), columns + input_padding(columns, dtype), dtype=dtype)
        row_bytes = rows.stride(0) * rows.itemsize
        _vector.weight_rows(self.target.fields, self.fields, *outputs.buffer_info(), rows.data_ptr(), row_bytes)
        if order is not None:
            rows = rows.new_zeros(len(rows), self.inputs).index_add_(1, order, rows[:, :columns])
        return rows[:, : self.inputs].to(self.dtype).contiguous()

    @cached_property
    def fields(self) -> tuple[object, ...]:
        weights = (self.panels.data_ptr(), optional_address(self.bias), self.inputs, self.outputs)
        finish = (ACTIVATIONS.index(self.activation), self.gated, self.result_dtype == torch.float32)
        site = (NO_SITE if self.site is None else self.site, self.first_output)
        return (*weights, *finish, norm_fields(self.norm), self.storage.fields(self.vnni), *site)


class VectorNorm:
    def __init__(self, target: Target, norm: Norm, dtype: torch.dtype) -> None:
        self._target = target
        self._dtype = dtype
        self._norm = in_float32(norm)
        self.width = len(norm.weight)
        self.fields = norm_fields(self._norm)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        shape = (x.shape[0], self.width)
        y = torch.empty(shape, dtype=self._dtype)
        added = 0 if residual is None else checked_address(residual, shape, self._dtype)
        tensors = (checked_address(x, shape, self._dtype), added, y.data_ptr())
        _vector.norm(self._target.fields, self.fields, self.width, *tensors, shape[0])
        return y
