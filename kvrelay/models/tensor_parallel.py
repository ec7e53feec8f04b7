"""Tensor parallelism inside the decoder: which part of each layer a rank has, and how the ranks join their results."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.models.spec import DeepSeekSpec, ModelSpec


def state_heads(spec: ModelSpec) -> int:
    """All heads of latent attention share one vector."""
    return 1 if isinstance(spec, DeepSeekSpec) else spec.kv_heads


def degrees(spec: ModelSpec) -> list[int]:
    """Each rank gets as many query heads, and either as many K and V heads or one that it shares with others."""
    kv, narrowest = state_heads(spec), spec.experts.size if isinstance(spec, DeepSeekSpec) else spec.mlp_size
    candidates = range(1, min(spec.heads, narrowest) + 1)
    return [degree for degree in candidates if spec.heads % degree == 0 and 0 in (kv % degree, degree % kv)]


class TensorParallelGroup:
    """One rank's view of its worker. Every rank must make the same calls in the same order. Alone, they do nothing."""

    def __init__(self, rank: int = 0, degree: int = 1) -> None:
        self.rank = rank
        self.degree = degree
        self.is_leader = rank == 0
        self.process_group: Any = None
        """A back end of torch.distributed, once the ranks have met."""

    def shard_range(self, count: int, rank: int | None = None) -> range:
        """Its share of so many things. Where they are fewer than the ranks, neighbours have the same one."""
        rank = self.rank if rank is None else rank
        start = rank * count // self.degree
        return range(start, max(start + 1, (rank + 1) * count // self.degree))

    def shard_slice(self, count: int, width: int = 1) -> slice:
        """The same, where each thing is `width` neighbouring values."""
        part = self.shard_range(count)
        return slice(part.start * width, part.stop * width)

    def on_leader(self, term: Tensor | None) -> Tensor | None:
        """For what must enter a sum once, and not once for each rank."""
        return term if self.is_leader else None

    def all_reduce(self, partial: Tensor) -> Tensor:
        """In place."""
        if self.degree > 1:
            self.process_group.allreduce([partial]).wait()
        return partial

    def broadcast(self, tensor: Tensor) -> Tensor:
        """The leader's, which overwrites the others'."""
        if self.degree > 1:
            self.process_group.broadcast([tensor]).wait()
        return tensor

    def gather(self, columns: Tensor, count: int) -> Tensor:
        """From each rank's `part` of so many columns, the leader gets them all."""
        if self.degree == 1:
            return columns
        padded = functional.pad(columns, (0, -(-count // self.degree) - columns.shape[1]))
        with torch.inference_mode(False):  # gloo fills them on a thread of its own
            parts = [torch.empty_like(padded) for _ in range(self.degree * self.is_leader)]
        self.process_group.gather([parts] if self.is_leader else [], [padded]).wait()
        if not self.is_leader:
            return columns
        return torch.cat([part[:, : len(self.shard_range(count, rank))] for rank, part in enumerate(parts)], dim=1)

    def barrier(self, device: torch.device) -> None:
        """The device goes no further until every rank's has come this far."""
        if self.degree > 1:
            self.all_reduce(torch.zeros(1, device=device))
