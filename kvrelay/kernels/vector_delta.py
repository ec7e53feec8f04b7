"""The gated delta rule on the compiled CPU kernels."""

import torch
from torch import Tensor

from kvrelay.kernels import _vector
from kvrelay.kernels.batch import Batch
from kvrelay.kernels.interface import GatedDeltaSpec
from kvrelay.kernels.vector_calls import Target, checked_address, norm_fields


class VectorGatedDelta:
    def __init__(self, target: Target, spec: GatedDeltaSpec, dtype: torch.dtype) -> None:
        if spec.value_heads % spec.key_heads:
            raise ValueError(f"{spec.key_heads} key heads cannot share {spec.value_heads} value heads evenly")
        self._target = target
        self._dtype = dtype
        self._spec = spec
        self._state_size = spec.state_size
        self.outputs = spec.value_heads * spec.value_dim
        self.inputs = len(spec.convolution) + self.outputs + 2 * spec.value_heads

        parts = spec.convolution.split([spec.key_heads * spec.key_dim] * 2 + [self.outputs])
        by_key_head = torch.cat([part.unflatten(0, (spec.key_heads, -1)) for part in parts], dim=1)
        self._convolution = by_key_head.mT.float().contiguous()
        checked_address(spec.norm.weight, (spec.value_dim,), torch.float32)
        self.fields = (
            *(spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, spec.convolution.shape[1]),
            self._convolution.data_ptr(),
            checked_address(spec.decay_rate, (spec.value_heads,), torch.float32),
            checked_address(spec.step_bias, (spec.value_heads,), torch.float32),
            norm_fields(spec.norm),
        )

    def __call__(self, projected: Tensor, batch: Batch, slots: Tensor) -> Tensor:
        y = torch.empty(batch.rows, self.outputs, dtype=self._dtype)
        sequences = (batch.recurrences.data_ptr(), len(batch.recurrences))
        x = checked_address(projected, (batch.rows, self.inputs), self._dtype)
        _vector.gated_delta(self._target.fields, self.fields, *sequences, *self.slots_of(slots), x, y.data_ptr())
        return y

    def slots_of(self, slots: Tensor) -> tuple[int, int]:
        """Return the slots' address, and the number of floats from one key head's state to the next."""
        head_shape = slots.shape[2:]
        if (floats := head_shape.numel()) < self._state_size:
            raise ValueError(f"a key head's state takes {self._state_size} floats, and a slot has only {floats} for it")
        return checked_address(slots, (slots.shape[0], self._spec.key_heads, *head_shape), torch.float32), floats
