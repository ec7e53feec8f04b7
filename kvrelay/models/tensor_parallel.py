"""Tensor parallelism in the tuned decoder: each rank's shard of a layer, and the collectives between ranks."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.quantized import GROUP_MULTIPLE
from kvrelay.models.spec import ModelSpec


def cached_heads(spec: ModelSpec) -> int:
    """Return the number of heads in the KV cache. Under MLA, all query heads share one latent."""
    return 1 if spec.latent else spec.kv_heads


def valid_degrees(spec: ModelSpec, expert_parallel: bool = False) -> list[int]:
    """Return the degrees that give each rank as many heads as any other, and a part of every MLP.

    KV heads may be replicated. A gated-delta layer's key heads may not, since each holds its value heads' state.
    """
    kv_heads = cached_heads(spec)
    split_heads = math.gcd(spec.heads, spec.delta.key_heads if spec.delta else 0)
    largest = min(split_heads, *_mlp_parts(spec, expert_parallel))
    candidates = [degree for degree in range(1, largest + 1) if split_heads % degree == 0]
    return [degree for degree in candidates if kv_heads % degree == 0 or degree % kv_heads == 0]


def _mlp_parts(spec: ModelSpec, expert_parallel: bool) -> Iterator[int]:
    """Yield the most parts that each kind of MLP in the model can be divided into."""
    if not all(map(spec.has_experts, range(len(spec.layers)))):
        yield spec.mlp_size
    if not (experts := spec.experts):
        return
    if experts.shared_size:
        yield experts.shared_size
    if expert_parallel:
        yield experts.count
    elif spec.quantization and spec.quantization.method == "mxfp4":
        yield experts.size // GROUP_MULTIPLE
    else:
        yield experts.size


class TensorParallelGroup:
    """One rank's handle on its group. All ranks must call the collectives in one order. At degree 1 they are no-ops."""

    def __init__(self, rank: int = 0, degree: int = 1) -> None:
        self.rank = rank
        self.degree = degree
        self.is_leader = rank == 0
        self.process_group: Any = None
        """The torch.distributed process group, which is set once all ranks have connected."""

    def shard_range(self, count: int, rank: int | None = None) -> range:
        """Return a rank's shard of `count` items. With fewer items than ranks, adjacent ranks replicate one item."""
        rank = self.rank if rank is None else rank
        start = rank * count // self.degree
        return range(start, max(start + 1, (rank + 1) * count // self.degree))

    def shard_slice(self, count: int, width: int = 1) -> slice:
        """Return this rank's `shard_range` as a slice of values, where each item is `width` adjacent values."""
        part = self.shard_range(count)
        return slice(part.start * width, part.stop * width)

    def aligned_slice(self, size: int) -> slice:
        """Return this rank's shard of `size` values, cut where it can be at the edges of quantization groups."""
        if size % GROUP_MULTIPLE or size < GROUP_MULTIPLE * self.degree:
            return self.shard_slice(size)
        return self.shard_slice(size // GROUP_MULTIPLE, GROUP_MULTIPLE)

    def on_leader(self, term: Tensor | None) -> Tensor | None:
        """Return `term` on the leader and None elsewhere, so that an all-reduce adds a bias or residual only once."""
        return term if self.is_leader else None

    def all_reduce(self, partial: Tensor) -> Tensor:
        """Sum `partial` over all ranks, in place."""
        if self.degree > 1:
            self.process_group.allreduce([partial]).wait()
        return partial

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite `tensor` on every rank with the leader's."""
        if self.degree > 1:
            self.process_group.broadcast([tensor]).wait()
        return tensor

    def gather(self, columns: Tensor, count: int) -> Tensor:
        """Return all `count` columns on the leader, given each rank's shard. Other ranks get their own shard back."""
        if self.degree == 1:
            return columns
        padded = functional.pad(columns, (0, -(-count // self.degree) - columns.shape[1]))
        with torch.inference_mode(False):  # gloo fills these on its own thread, which is not in inference mode.
            parts = [torch.empty_like(padded) for _ in range(self.degree)] if self.is_leader else []
        self.process_group.gather([parts] if self.is_leader else [], [padded]).wait()
        if not self.is_leader:
            return columns
        return torch.cat([part[:, : len(self.shard_range(count, rank))] for rank, part in enumerate(parts)], dim=1)

    def barrier(self, device: torch.device) -> None:
        """Block this rank's device until every rank's device has reached this point."""
        if self.degree > 1:
            self.all_reduce(torch.zeros(1, device=device))
