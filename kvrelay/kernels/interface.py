"""The interface that every kernel set implements.

A set receives each layer's weights once, and may repack them. The paged KV cache has the same layout in every set,
[block, KV head, key or value, token, head_dim], so that any two workers can exchange pages.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from kvrelay.kernels.lora import Adapter, AdapterRows, LowRank
from kvrelay.kernels.quantized import QuantizedWeight
from kvrelay.kernels.sampling import SamplingState
from kvrelay.kernels.shared_weights import SharedWeights

Activation = Literal["none", "silu", "gelu", "gelu_tanh", "relu", "clamped_swiglu"]
"""`clamped_swiglu` is gpt-oss's, and is always gated. With g = min(gate, limit), it gives
g * sigmoid(alpha * g) * (clamp(value, -limit, limit) + 1).
"""
SWIGLU_ALPHA = 1.702
SWIGLU_LIMIT = 7.0


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or LayerNorm when `centered`. Only LayerNorm may have a bias. An RMSNorm's weight may be float32."""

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
    site: int | None = None
    """A LoRA adapter names the layer by this number. A model numbers its sites from 0."""


class MlpSpec(NamedTuple):
    up: LinearSpec
    down: LinearSpec


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    """Picks `active` experts for each row. Every tensor is float32, and so is the arithmetic."""

    weight: Tensor
    """[experts, inputs]"""
    bias: Tensor | None = None
    choice_bias: Tensor | None = None
    """This is added to the scores that pick the experts, and not to those that weigh them."""
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    active: int
    groups: int = 1
    active_groups: int = 1
    scores_per_group: int = 1
    """A group of experts is scored by the sum of this many of its highest scores."""
    normalized: bool = True
    """Whether the chosen experts' weights are divided by their sum."""
    scale: float = 1.0


@dataclass(frozen=True, kw_only=True)
class MoEKernelSpec:
    """A mixture of gated MLPs, which have no norms or sites of their own, and no shared expert need be like them.

    The routed experts have one shape. Their `up` layers have one format, and so have their `down` layers.
    """

    norm: Norm
    router: RouterSpec
    held: range
    """This rank has these of the router's experts. A row's other experts add nothing to its result."""
    experts: Iterable[MlpSpec]
    """There is one for each of `held`. They may be read from the checkpoint as they are iterated, and only once."""
    shared: MlpSpec | None = None
    shared_gate: Tensor | None = None
    """float32 [inputs]: the shared expert's output is multiplied by the sigmoid of this product with the input."""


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
    sinks: Tensor | None = None
    """float32 [heads]: each head's softmax has one more score, which belongs to no value."""
    gated: bool = False
    """Whether a gate for each output follows the queries in a row of `qkv`. Its sigmoid multiplies that output."""

    def cache_dtype(self, model_dtype: torch.dtype) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8_cache else model_dtype


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec:
    """Multi-head latent attention (MLA). A page is [block, 1, 1, token, latent_dim + rope_dim].

    A row of `qkv` starts with each head's query, whose last `rope_dim` values are rotated. It ends with the latent
    and then the RoPE key. `store` reads only that end, and `attend` only that start.
    """

    attention: AttentionSpec
    """Its `head_dim` is that of a query, and it has one KV head."""
    rope_dim: int
    latent_norm: Norm
    keys: Tensor
    """[heads, head_dim - rope_dim, latent_dim] expands a latent to the unrotated part of each head's key."""
    values: Tensor
    """[heads, value_dim, latent_dim] expands a latent to each head's value."""

    @property
    def latent_dim(self) -> int:
        return self.keys.shape[2]

    @property
    def max_absorbed_queries(self) -> int:
        """Up to this many queries, absorption takes fewer FLOPs than expanding the keys and values."""
        expanded = self.keys.shape[1] + self.values.shape[1]
        return self.latent_dim * expanded // max(1, 2 * self.latent_dim - expanded)


@dataclass(frozen=True, kw_only=True)
class GatedDeltaSpec:
    """Linear attention by the gated delta rule, with its causal convolution and its gated norm. Tensors are float32.

    A row of the input has every head's query, then the keys, the values, the output gates, the logits of the write
    strengths (beta), and the time steps. The last two have one number for each value head.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution: Tensor
    """[channels, taps] covers the queries, keys and values, with the oldest tap first. SiLU follows it."""
    decay_rate: Tensor
    """[value_heads]: each token multiplies the state by exp(-decay_rate * softplus(step + step_bias))."""
    step_bias: Tensor
    norm: Norm
    """This RMSNorm applies to each value head's output, before its gate."""

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def state_size(self) -> int:
        """The float32 values of one key head's state.

        They are its value heads' matrices [group, key_dim, value_dim], and then the convolution's last inputs
        [taps - 1, width], each with the head's query, key and values.
        """
        channels, taps = self.convolution.shape
        return self.group * self.key_dim * self.value_dim + (taps - 1) * channels // self.key_heads


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None, adapters: AdapterRows | None = None) -> Tensor:
        """Map [rows, inputs] to a new tensor [rows, outputs], with each row's adapter, and add `residual`."""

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


class GatedDelta(Protocol):
    def __call__(self, projected: Tensor, batch: Batch, slots: Tensor) -> Tensor:
        """Advance the state of each of `batch.recurrences`, and return [rows, value_heads * value_dim].

        `slots` is float32 [slot, key_heads, ...]. A head's first `state_size` values are its state.
        """


class Residual(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Map [rows, hidden_size] to a new tensor of that shape, and add `residual`."""


class LayerParts(NamedTuple):
    attention: Attention | GatedDelta
    qkv: Callable[[Tensor], Tensor]
    out: Linear
    mlp: tuple[Linear, Linear] | Residual
    """This is the up and the down layer, or a mixture of experts."""
    out_norm: Residual | None = None
    """This norm follows `out`, and adds the residual in its place. `mlp_norm` does the same for the MLP."""
    mlp_norm: Residual | None = None
    windowed: bool = False
    """Whether the layer reads `Batch.windowed`."""


Stack = Callable[[Tensor, Batch, Sequence[Tensor], range], Tensor]
"""Runs a range of layers in one call, with the batch's adapters, and returns the last one's output.

It takes one tensor for each of its layers, and writes to it: the layer's pages, or a gated-delta layer's slots.
"""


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

    def moe(self, spec: MoEKernelSpec) -> Residual: ...

    def norm(self, norm: Norm) -> Residual:
        """Return a norm that follows a layer, and so cannot be fused into the next product."""

    def adapter(self, updates: Mapping[int, tuple[LowRank, ...]]) -> Adapter:
        """Return an adapter that this set's linear layers take. This may run while another thread is in a step."""
        return Adapter(updates)

    def attention(self, spec: AttentionSpec) -> Attention:
        """A windowed layer reads no block that lies wholly behind the window of its span's first row."""

    def latent_attention(self, spec: LatentAttentionSpec) -> Attention: ...

    def gated_delta(self, spec: GatedDeltaSpec) -> GatedDelta: ...

    def stack(self, layers: Sequence[LayerParts], parallel_residual: bool) -> Stack | None:
        """Fuse the layers into one call with identical results. Return None if this set cannot, or is no faster so."""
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
