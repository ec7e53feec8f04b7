"""Runs many layers in one native call. Between separate calls, all cores would idle while Python ran."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from kvrelay.kernels import _vector
from kvrelay.kernels.batch import Batch
from kvrelay.kernels.interface import LayerParts
from kvrelay.kernels.vector_attention import VectorAttention
from kvrelay.kernels.vector_calls import Target, checked_address, norm_fields
from kvrelay.kernels.vector_linear import VectorLinear
from kvrelay.kernels.vector_lora import adapter_table


class VectorStack:
    def __init__(self, target: Target, layers: Sequence[LayerParts], parallel_residual: bool) -> None:
        self._target = target
        self._parallel_residual = parallel_residual
        self._attentions = [cast(VectorAttention, layer.attention) for layer in layers]
        self._linears = [cast(Sequence[VectorLinear], layer[1:]) for layer in layers]
        self._fields = [
            (attention.fields, qkv.fields, out.fields, (up.fields, down.fields), norm_fields(None), norm_fields(None))
            for attention, (qkv, out, up, down) in zip(self._attentions, self._linears, strict=True)
        ]
        widths = [(qkv.outputs, out.inputs, out.outputs, up.outputs) for qkv, out, up, _ in self._linears]
        self._widths = [max(column) for column in zip(*widths, strict=True)]

    def __call__(self, x: Tensor, batch: Batch, pages: Sequence[Tensor], layers: range) -> Tensor:
        if not layers:
            return x
        first = self._linears[0][0]
        hidden = x.clone()
        tokens = pages[0].shape[3]
        scratch = [hidden.new_empty(batch.rows, width) for width in self._widths]
        buffers = (checked_address(hidden, (batch.rows, first.inputs), first.dtype), *(b.data_ptr() for b in scratch))
        last = self._attentions[layers[-1]]  # Every layer has the same heads, so what fits the last fits them all.
        prefixes = last.prefixes_of(batch, tokens)
        tables = last.tables_of(batch, prefixes)
        states: list[tuple[object, ...]] = [
            (tables, self._attentions[index].address_of(pages[index], tokens), tokens) for index in layers
        ]
        adapters = adapter_table(batch.adapters, self._target)
        model = (self._fields[layers.start : layers.stop], states, self._parallel_residual)
        _vector.stack(self._target.fields, *model, adapters.fields, buffers, batch.rows)
        return hidden
