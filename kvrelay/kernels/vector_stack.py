"""Runs many layers in one native call. Between separate calls, all cores would idle while Python ran."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from kvrelay.kernels import _vector
from kvrelay.kernels.batch import Batch
from kvrelay.kernels.interface import LayerParts
from kvrelay.kernels.vector_attention import VectorAttention
from kvrelay.kernels.vector_calls import DTYPES, Target, checked_address, norm_fields
from kvrelay.kernels.vector_delta import VectorGatedDelta
from kvrelay.kernels.vector_latent import VectorLatentAttention
from kvrelay.kernels.vector_linear import VectorLinear, VectorNorm
from kvrelay.kernels.vector_lora import adapter_table
from kvrelay.kernels.vector_moe import VectorMoE

MIXERS = (VectorAttention, VectorLatentAttention, VectorGatedDelta)
Fields = tuple[object, ...]


@dataclass(frozen=True)
class StackedLayer:
    """`fields` has addresses of the tensors that `parts` holds."""

    parts: LayerParts
    mixer: VectorAttention | VectorLatentAttention | VectorGatedDelta
    fields: Fields
    widths: tuple[int, int, int, int]
    """These are the widths of the layer's QKV, its heads' output, its hidden state, and a dense MLP's activations."""

    @classmethod
    def of(cls, parts: LayerParts) -> Self | None:
        """Return None if any of the parts runs in Python."""
        mixer, qkv, out = parts.attention, parts.qkv, parts.out
        if not (isinstance(mixer, MIXERS) and isinstance(qkv, VectorLinear) and isinstance(out, VectorLinear)):
            return None
        match parts.mlp:
            case VectorMoE() as moe:
                mlp, inner_width = (True, moe.fields), 0
            case (VectorLinear() as up, VectorLinear() as down):
                mlp, inner_width = (False, (up.fields, down.fields)), up.outputs
            case _:
                return None
        norms = []
        for norm in (parts.out_norm, parts.mlp_norm):
            if not isinstance(norm, VectorNorm | None):
                return None
            norms.append(norm.fields if norm else norm_fields(None))
        fields = (MIXERS.index(type(mixer)), mixer.fields, qkv.fields, out.fields, *mlp, *norms)
        return cls(parts, mixer, fields, (qkv.outputs, out.inputs, out.outputs, inner_width))


class VectorStack:
    def __init__(self, target: Target, layers: Sequence[StackedLayer], parallel_residual: bool) -> None:
        self._target = target
        self._layers = layers
        self._parallel_residual = parallel_residual
        self._fields = [layer.fields for layer in layers]
        self._widths = [max(column) for column in zip(*(layer.widths for layer in layers), strict=True)]
        _, _, self._hidden_size, _ = self._widths

    def __call__(self, x: Tensor, batch: Batch, pages: Sequence[Tensor], layers: range) -> Tensor:
        if not layers:
            return x
        hidden = x.clone()
        scratch = [hidden.new_empty(batch.rows, width) for width in self._widths]
        address = checked_address(hidden, (batch.rows, self._hidden_size), DTYPES[self._target.dtype])
        buffers = (address, *(buffer.data_ptr() for buffer in scratch))
        # The last layer comes first, because a compacted prefix that has its keys has every earlier layer's too.
        tables = _StepTables(batch)
        states = [tables.state_of(self._layers[index], pages[index]) for index in reversed(layers)][::-1]
        adapters = adapter_table(batch.adapters, self._target)
        model = (self._fields[layers.start : layers.stop], states, self._parallel_residual)
        _vector.stack(self._target.fields, *model, adapters.fields, buffers, batch.rows)
        return hidden


class _StepTables:
    """Gives each layer its arguments for one batch. They are valid while this object lives."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._by_windowed: dict[bool, tuple[Fields, array[int]]] = {}

    def state_of(self, layer: StackedLayer, pages: Tensor) -> Fields:
        mixer, windowed = layer.mixer, layer.parts.windowed
        batch = self._batch.windowed if windowed else self._batch
        if isinstance(mixer, VectorGatedDelta):
            return (batch.recurrences.data_ptr(), len(batch.recurrences), *mixer.slots_of(pages))
        block_tokens = pages.shape[3]
        address = mixer.address_of(pages, block_tokens)
        if isinstance(mixer, VectorLatentAttention):
            return (mixer.tables_of(batch), address, block_tokens)
        if windowed not in self._by_windowed:  # Every layer has the same heads, so what fits one fits them all.
            prefixes = mixer.prefixes_of(batch, block_tokens)
            self._by_windowed[windowed] = (mixer.tables_of(batch, prefixes), prefixes)
        tables, _ = self._by_windowed[windowed]
        return (tables, address, block_tokens)
