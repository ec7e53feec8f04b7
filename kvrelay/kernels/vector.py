"""The Python side of the compiled CPU kernels. It checks each tensor before passing its address.

The indices in spans, block tables and prefixes are not checked, because they come only from the scheduler.
A batch must have a span.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from kvrelay.kernels import _vector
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
from kvrelay.kernels.lora import LowRank
from kvrelay.kernels.memory import HugePageArena, huge_page_bytes
from kvrelay.kernels.sampling import RESULT_WORDS, SETTINGS, SamplingState
from kvrelay.kernels.vector_attention import VectorAttention
from kvrelay.kernels.vector_calls import DTYPES, Target, checked_address, in_float32
from kvrelay.kernels.vector_delta import VectorGatedDelta
from kvrelay.kernels.vector_latent import VectorLatentAttention
from kvrelay.kernels.vector_linear import VectorLinear, VectorNorm
from kvrelay.kernels.vector_lora import VectorAdapter, pack_adapter
from kvrelay.kernels.vector_moe import VectorMoE
from kvrelay.kernels.vector_panels import in_panel_order, pack
from kvrelay.kernels.vector_stack import StackedLayer, VectorStack

LANES = {"avx512-bf16": 16, "amx": 16, "avx512": 16, "avx2": 8}
"""The kernel sets in order of preference. `amx` is not first, because it has run only under emulation."""


def runnable() -> list[str]:
    """Return the names of the kernel sets that this processor can run, in order of preference."""
    return [name for index, name in enumerate(LANES) if _vector.supported() >> index & 1]


class VectorKernels(Kernels):
    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.name = name
        self.device = torch.device("cpu")
        self.dtype = dtype
        self._target = Target(list(LANES).index(name), LANES[name], DTYPES.index(dtype))
        self.vnni = bool(_vector.with_vnni() >> self._target.instruction_set & 1)
        self._arena = HugePageArena()

    def linear(self, spec: LinearSpec) -> VectorLinear:
        return self._linear(spec, self.dtype)

    def attention(self, spec: AttentionSpec) -> VectorAttention:
        return VectorAttention(self._target, spec, self.dtype)

    def latent_attention(self, spec: LatentAttentionSpec) -> VectorLatentAttention:
        return VectorLatentAttention(self._target, spec, self.dtype, self.linear)

    def gated_delta(self, spec: GatedDeltaSpec) -> VectorGatedDelta:
        return VectorGatedDelta(self._target, spec, self.dtype)

    def moe(self, spec: MoEKernelSpec) -> VectorMoE:
        return VectorMoE(self._target, spec, self._linear)

    def norm(self, norm: Norm) -> VectorNorm:
        return VectorNorm(self._target, norm, self.dtype)

    def adapter(self, updates: Mapping[int, tuple[LowRank, ...]]) -> VectorAdapter:
        return pack_adapter(updates, self._target)

    def stack(self, layers: Sequence[LayerParts], parallel_residual: bool) -> VectorStack | None:
        stacked = [layer for layer in map(StackedLayer.of, layers) if layer]
        return VectorStack(self._target, stacked, parallel_residual) if len(stacked) == len(layers) else None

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

    def _linear(self, spec: LinearSpec, dtype: torch.dtype) -> VectorLinear:
        if spec.activation == "clamped_swiglu" and not spec.gated:
            raise ValueError("clamped_swiglu needs a gated layer")
        target = self._target._replace(dtype=DTYPES.index(dtype))
        outputs, inputs = spec.weight.shape
        panels = pack(spec.weight, spec.gated, target, self._allocate)
        weights = self.keep(panels.content)
        bias = None if spec.bias is None else in_panel_order(spec.bias[:, None].float(), spec.gated, target.lanes)
        return VectorLinear(
            target,
            dtype,
            weights,
            weights.data_ptr() + panels.offsets,
            panels.storage,
            bias=None if bias is None else bias.flatten(),
            norm=in_float32(spec.norm),
            inputs=inputs,
            outputs=outputs // 2 if spec.gated else outputs,
            activation=spec.activation,
            gated=spec.gated,
            result_dtype=torch.float32 if spec.float_output else dtype,
            vnni=self.vnni,
            site=spec.site,
        )

    def _allocate(self, size: int) -> Tensor:
        """Return zeroed bytes. Those that will move to shared memory stay out of the arena, so that they are freed."""
        return huge_page_bytes(size) if self.shared_weights else self._arena.zeros((size,), torch.uint8)
