"""A linear layer on the compiled CPU kernels."""

from array import array
from dataclasses import dataclass, replace
from functools import cached_property
from typing import get_args

import torch
from torch import Tensor

from kvrelay.kernels import _vector
from kvrelay.kernels.interface import Activation, Norm
from kvrelay.kernels.lora import AdapterRows
from kvrelay.kernels.vector_calls import Target, checked_address, norm_fields, optional_address
from kvrelay.kernels.vector_panels import Storage, input_padding, packed_from

ACTIVATIONS = get_args(Activation)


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

    def __call__(self, x: Tensor, residual: Tensor | None = None, adapters: AdapterRows | None = None) -> Tensor:
        rows, dtype = x.shape[0], self.dtype
        y = torch.empty(rows, self.outputs, dtype=self.result_dtype)
        added = 0 if residual is None else checked_address(residual, (rows, self.outputs), dtype)
        _vector.linear(
            self.target.fields, self.fields, checked_address(x, (rows, self.inputs), dtype), added, y.data_ptr(), rows
        )
        return y

    def last_outputs(self, outputs: int) -> "VectorLinear":
        width = 2 * self.target.lanes
        skipped = (self.outputs - outputs) // width
        bias = None if self.bias is None else self.bias[skipped * width :]
        return replace(self, panels=self.panels[skipped:], bias=bias, outputs=self.outputs - skipped * width)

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
        return (*weights, *finish, norm_fields(self.norm), self.storage.fields(self.vnni))
