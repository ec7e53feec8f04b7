"""The Python side of the compiled CPU kernels. It checks each tensor before passing its address.

The indices in spans, block tables and prefixes are not checked, because they come only from the scheduler.
A batch must have a span.
"""

from array import array
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from kvrelay.kernels import _vector
from kvrelay.kernels.batch import Batch
from kvrelay.kernels.interface import (
    AttentionSpec,
    GatedDeltaSpec,
    Kernels,
    LatentAttentionSpec,
    LayerParts,
    LinearSpec,
    MoEKernelSpec,
    Norm,
)
from kvrelay.kernels.memory import HugePageArena, huge_page_bytes
from kvrelay.kernels.reference import ReferenceNorm
from kvrelay.kernels.reference_delta import ReferenceGatedDelta
from kvrelay.kernels.reference_experts import ReferenceMoE
from kvrelay.kernels.reference_latent import ReferenceLatentAttention
from kvrelay.kernels.sampling import RESULT_WORDS, SETTINGS, SamplingState
from kvrelay.kernels.vector_attention import VectorAttention
from kvrelay.kernels.vector_calls import DTYPES, Target, checked_address, in_float32
from kvrelay.kernels.vector_linear import VectorLinear
from kvrelay.kernels.vector_panels import in_panel_order, pack

LANES = {"avx512-bf16": 16, "amx": 16, "avx512": 16, "avx2": 8}
"""The kernel sets in order of preference. `amx` is not first, because it has run only under emulation."""


def runnable() -> list[str]:
    """Return the names of the kernel sets that this processor can run, in order of preference."""
    return [name for index, name in enumerate(LANES) if _vector.supported() >> index & 1]


class VectorStack:
    """Runs many layers in one native call. Between separate calls, all cores would idle while Python ran."""

    def __init__(self, target: Target, layers: Sequence[LayerParts], parallel_residual: bool) -> None:
        self._target = target
        self._parallel_residual = parallel_residual
        self._attentions = [cast(VectorAttention, layer.attention) for layer in layers]
        self._linears = [cast(Sequence[VectorLinear], layer[1:]) for layer in layers]
        self._fields = tuple(
            (attention.fields, *(linear.fields for linear in linears))
            for attention, linears in zip(self._attentions, self._linears, strict=True)
        )
        widths = [(qkv.outputs, out.inputs, out.outputs, up.outputs) for qkv, out, up, _ in self._linears]
        self._widths = [max(column) for column in zip(*widths, strict=True)]

    def __call__(self, x: Tensor, batch: Batch, pages: Sequence[Tensor], layers: range) -> Tensor:
        if not layers:
            return x
        first = self._linears[0][0]
        hidden = x.clone()
        block_tokens = pages[0].shape[3]
        scratch = [hidden.new_empty(batch.rows, width) for width in self._widths]
        buffers = (checked_address(hidden, (batch.rows, first.inputs), first.dtype), *(b.data_ptr() for b in scratch))
        addresses = array("q", [self._attentions[index].address_of(pages[index], block_tokens) for index in layers])
        model = (self._target.fields, self._fields[layers.start : layers.stop], self._parallel_residual)
        last = self._attentions[layers[-1]]  # Every layer has the same heads, so what fits the last fits them all.
        prefixes = last.prefixes_of(batch, block_tokens)
        tables = last.tables_of(batch, prefixes)
        _vector.stack(*model, tables, addresses.buffer_info()[0], block_tokens, buffers, batch.rows)
        return hidden


class VectorKernels(Kernels):
    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.name = name
        self.device = torch.device("cpu")
        self.dtype = dtype
        self._target = Target(list(LANES).index(name), LANES[name], DTYPES.index(dtype))
        self.vnni = bool(_vector.with_vnni() >> self._target.instruction_set & 1)
        self._arena = HugePageArena()

    def linear(self, spec: LinearSpec) -> VectorLinear:
        outputs, inputs = spec.weight.shape
        panels = pack(spec.weight, spec.gated, self._target, self._allocate)
        weights = self.keep(panels.content)
        bias = None if spec.bias is None else in_panel_order(spec.bias[:, None].float(), spec.gated, self._target.lanes)
        return VectorLinear(
            self._target,
            self.dtype,
            weights,
            weights.data_ptr() + panels.offsets,
            panels.storage,
            bias=None if bias is None else bias.flatten(),
            norm=in_float32(spec.norm),
            inputs=inputs,
            outputs=outputs // 2 if spec.gated else outputs,
            activation=spec.activation,
            gated=spec.gated,
            result_dtype=torch.float32 if spec.float_output else self.dtype,
            vnni=self.vnni,
        )

    def attention(self, spec: AttentionSpec) -> VectorAttention:
        return VectorAttention(self._target, spec, self.dtype)

    def latent_attention(self, spec: LatentAttentionSpec) -> ReferenceLatentAttention:
        return ReferenceLatentAttention(spec)

    def gated_delta(self, spec: GatedDeltaSpec) -> ReferenceGatedDelta:
        return ReferenceGatedDelta(spec)

    def moe(self, spec: MoEKernelSpec) -> ReferenceMoE:
        return ReferenceMoE(spec, self)

    def norm(self, norm: Norm) -> ReferenceNorm:
        return ReferenceNorm(norm)

    def stack(self, layers: Sequence[LayerParts], parallel_residual: bool) -> VectorStack:
        return VectorStack(self._target, layers, parallel_residual)

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, state: SamplingState) -> Tensor:
        rows, (slot_count, vocabulary) = logits.shape[0], state.counts.shape
        results = torch.empty(rows, RESULT_WORDS, dtype=torch.int32)
        inputs = (
            checked_address(logits, (rows, vocabulary), torch.float32),
            checked_address(slots, (rows,), torch.int32),
            checked_address(positions, (rows,), torch.int32),
        )
        tables = (
            checked_address(state.settings, (slot_count, SETTINGS.itemsize // 4), torch.int32),
            checked_address(state.last_tokens, (slot_count,), torch.int32),
            checked_address(state.counts, (slot_count, vocabulary), torch.int32),
            checked_address(state.biases, (slot_count, vocabulary), torch.float32),
        )
        _vector.sample(self._target.fields, *inputs, tables, results.data_ptr(), rows, vocabulary, slot_count)
        return results

    def _allocate(self, size: int) -> Tensor:
        """Return zeroed bytes. Those that will move to shared memory stay out of the arena, so that they are freed."""
        return huge_page_bytes(size) if self.shared_weights else self._arena.zeros((size,), torch.uint8)
