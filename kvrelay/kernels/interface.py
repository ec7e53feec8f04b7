"""The interface that every kernel set implements.

A set receives each layer's weights once, and may repack them. The paged KV cache has the same layout in every set,
[block, KV head, key or value, token, head_dim], so that any two workers can exchange pages.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.kernels import reference_sampler
from kvrelay.kernels.batch import Batch
from kvrelay.kernels.copying import PageCopier, Region
from kvrelay.kernels.quantized import QuantizedWeight
from kvrelay.kernels.sampling import SamplingState
from kvrelay.kernels.shared_weights import SharedWeights

Activation = Literal["none", "silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or LayerNorm when `centered`. Only LayerNorm may have a bias."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool


@dataclass(frozen=True)
class LinearSpec:
    """`activation(norm(x) @ weight.T + bias)`, with `weight` as [outputs, inputs].

    When `gated`, only the first half of the outputs is activated, and it multiplies the second.
    """

    weight: Tensor | QuantizedWeight
    bias: Tensor | None = None
    norm: Norm | None = None
    activation: Activation = "none"
    gated: bool = False
    float_output: bool = False


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    fp8_cache: bool = False
    """Whether the pages are FP8 E4M3, with no scale. A value beyond that type's range is stored as its largest."""
    layer: int = 0
    """This index selects the layer's keys in a compacted prefix."""

    def cache_dtype(self, model_dtype: torch.dtype) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8_cache else model_dtype


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Map [rows, inputs] to a new tensor [rows, outputs], and add `residual`."""

    def last_outputs(self, outputs: int) -> "Linear":
        """Return a cheaper layer that shares these ungated weights. Its result ends with this one's last `outputs`."""

    def weight_rows(self, indices: Tensor) -> Tensor:
        """Return rows of an ungated weight, so that a tied embedding needs no copy of its own."""


class Attention(Protocol):
    """One layer's paged attention. A row of `qkv` starts with the queries, and ends with the keys and then values."""

    def store(self, qkv: Tensor, batch: Batch, pages: Tensor) -> None:
        """Apply the key norm and RoPE, and write keys and values to the KV cache. `qkv` need not hold queries."""

    def attend(self, qkv: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        """Attend to the KV cache and to each span's compacted prefix, and return [rows, heads * head_dim]."""


class LayerParts(NamedTuple):
    attention: Attention
    qkv: Callable[[Tensor], Tensor]
    out: Linear
    up: Linear
    down: Linear


Stack = Callable[[Tensor, Batch, Sequence[Tensor], range], Tensor]
"""Runs a range of layers in one call, writes their KV cache, and returns the last one's output."""


class Copier(Protocol):
    """Copies KV cache to and from a store's layers, each of which is a contiguous tensor of pages."""

    copies_from_pools: bool
    """Whether `copy_from_pool` works."""

    def copy(self, layers: range, blocks: Sequence[int], tokens: int, packed: Tensor, unpack: bool) -> None:
        """Copy the first `tokens` tokens in `blocks` to `packed`, or from it if `unpack`. The copy is synchronous.

        `packed` holds every layer's full pages, and then the used slots of every layer's partial last page.
        """

    def write_block(self, block: int, content: NDArray[np.uint8]) -> None:
        """Unpack every layer of one full block from host memory. This is synchronous and thread-safe."""

    def copy_from_pool(self, source: Sequence[Region], source_blocks: Sequence[int], blocks: Sequence[int]) -> None:
        """Copy whole blocks from the layers of another pool, whose pages are of the same size. This is synchronous."""


Action = Callable[[], object]
Recorder = Callable[[Action], Action]
"""A recorder captures an action, and returns a function that repeats its device work on the same memory."""


class Kernels(Protocol):
    name: str
    device: torch.device
    dtype: torch.dtype
    new_recorder: Callable[[], Recorder] | None = None
    """Kernels have this if they read a FixedBatch only through its tensors, so that a CUDA graph can capture them."""
    shared_weights: SharedWeights | None = None
    """On a CPU, a worker with neighbours sets this before it loads a model."""
    shares_pool: bool = True
    """Whether a pool in host memory is shared memory, which an old Linux keeps on small pages."""

    def keep(self, weight: Tensor) -> Tensor:
        """Return the tensor that a model should hold in place of `weight`, which is shared if it can be."""
        return self.shared_weights.share(weight) if self.shared_weights else weight

    @contextmanager
    def loading(self, folder: Path) -> Iterator[None]:
        """The body loads one version of the weights from this folder."""
        if self.shared_weights:
            self.shared_weights.begin_load(folder)
        try:
            yield
        finally:
            if self.shared_weights:
                self.shared_weights.end_load()

    def linear(self, spec: LinearSpec) -> Linear: ...

    def attention(self, spec: AttentionSpec) -> Attention: ...

    def stack(self, layers: Sequence[LayerParts], parallel_residual: bool) -> Stack | None:
        """Fuse this set's layers into one call with identical results, or return None if that is no faster."""
        return None

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, state: SamplingState) -> Tensor:
        """Sample each row of float32 `logits`, and return int32 [rows, RESULT_WORDS]. See sampling.py.

        `slots` and `positions` are int32 [rows]. Each token is also recorded in its slot of `state`.
        """
        return reference_sampler.sample(logits, slots, positions, state)

    def copy_stream(self) -> AbstractContextManager[object]:
        """Enter the copy stream. A Copier may write memory allocated here at once, whatever a step has queued."""
        return nullcontext()

    def copier(self, layers: Sequence[Tensor]) -> Copier:
        return PageCopier(layers)
