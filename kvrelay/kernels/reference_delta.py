"""The gated delta rule of Qwen3-Next and Qwen3.5 in plain torch, a token at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.batch import Batch
from kvrelay.kernels.interface import GatedDeltaSpec
from kvrelay.kernels.reference_steps import normalize

L2_EPS = 1e-6


@dataclass(frozen=True)
class ReferenceGatedDelta:
    spec: GatedDeltaSpec

    def __call__(self, projected: Tensor, batch: Batch, slots: Tensor) -> Tensor:
        spec = self.spec
        values_width = spec.value_heads * spec.value_dim
        inputs, gates, betas, steps = projected.float().split(
            [len(spec.convolution), values_width, spec.value_heads, spec.value_heads], 1
        )
        decays = (-spec.decay_rate * functional.softplus(steps + spec.step_bias)).exp()
        outputs = []
        for first, count, stored, slot, start in batch.recurrences.tolist():
            state = slots[slot].flatten(1)[:, : spec.state_size]
            rows = slice(first, first + count)
            outputs.append(self._advance(inputs[rows], betas[rows].sigmoid(), decays[rows], state, stored, start))
        gated = normalize(torch.cat(outputs), spec.norm).flatten(1) * functional.silu(gates)
        return gated.to(projected.dtype)

    def _advance(self, inputs: Tensor, betas: Tensor, decays: Tensor, state: Tensor, stored: int, start: int) -> Tensor:
        """Return one sequence's outputs [rows, value_heads, value_dim], and leave its state after `stored` rows."""
        spec, taps = self.spec, self.spec.convolution.shape[1]
        matrices = spec.group * spec.key_dim * spec.value_dim
        before = state.clone() if start else torch.zeros_like(state)
        memory = before[:, :matrices].reshape(spec.value_heads, spec.key_dim, spec.value_dim)
        history = before[:, matrices:].unflatten(1, (taps - 1, inputs.shape[1] // spec.key_heads)).transpose(0, 1)
        padded = torch.cat((history, self._by_key_head(inputs)))
        weights = self._by_key_head(spec.convolution.T)
        mixed = functional.silu((padded.unfold(0, taps, 1) * weights.permute(1, 2, 0)).sum(3))
        queries, keys, values = mixed.split([spec.key_dim, spec.key_dim, spec.group * spec.value_dim], 2)
        queries = _unit(queries).repeat_interleave(spec.group, 1) * spec.key_dim**-0.5
        keys, values = _unit(keys).repeat_interleave(spec.group, 1), values.reshape(len(inputs), spec.value_heads, -1)
        outputs = []
        for row, key in enumerate(keys[..., None]):
            memory = memory * decays[row, :, None, None]
            memory = memory + key * ((values[row] - (memory * key).sum(1)) * betas[row, :, None])[:, None]
            outputs.append((memory * queries[row, ..., None]).sum(1))
            if row + 1 == stored:
                state[:, :matrices] = memory.view(spec.key_heads, -1)
                state[:, matrices:] = padded[stored : stored + taps - 1].transpose(0, 1).flatten(1)
        return torch.stack(outputs)

    def _by_key_head(self, channels: Tensor) -> Tensor:
        """Regroup [rows, channels] as [rows, key_heads, width], with each key head's query, key and values."""
        spec = self.spec
        parts = channels.split([spec.key_heads * spec.key_dim] * 2 + [spec.value_heads * spec.value_dim], 1)
        return torch.cat([part.unflatten(1, (spec.key_heads, -1)) for part in parts], 2)


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()
