"""What a decoder asks of a set of kernels.

Weights are handed over once, so that each set can lay them out its own way. Pages have one layout
everywhere, [block, kv head, key or value, token, head_dim], so that any two workers can exchange them.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from kvrelay.kernels.batch import Batch

Activation = Literal["none", "silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Norm:
    """RMSNorm, or LayerNorm when `centered`."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool


@dataclass(frozen=True)
class LinearSpec:
    """`activation(norm(x) @ weight.T + bias)`, with `weight` as [outputs, inputs].

    When `gated`, only the first half of the outputs is activated, and it multiplies the second.
    """

    weight: Tensor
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


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Map [rows, inputs] to a new [rows, outputs], plus `residual`."""

    def ending(self, outputs: int) -> "Linear":
        """A cheaper layer on the same weights, whose result ends with this ungated one's last `outputs`."""

    def weight_rows(self, indices: Tensor) -> Tensor:
        """Rows of an ungated weight, so that a tied embedding needs no copy of its own."""


class Attention(Protocol):
    """One layer's attention. A row of `qkv` starts with its queries and ends with its keys, then values."""

    def store(self, qkv: Tensor, batch: Batch, pages: Tensor) -> None:
        """Norm and rotate the keys, and write them and the values to their pages. No queries are needed."""

    def attend(self, qkv: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        """Attend to what is stored, giving [rows, heads * head_dim]."""


class LayerParts(NamedTuple):
    attention: Attention
    qkv: Callable[[Tensor], Tensor]
    out: Linear
    up: Linear
    down: Linear


Stack = Callable[[Tensor, Batch, Sequence[Tensor]], Tensor]
"""From the first layer's input through as many layers as it is given pages for, which it writes."""


class Copier(Protocol):
    """For some contiguous layers of pages."""

    def copy(self, layers: range, blocks: Sequence[int], tokens: int, packed: Tensor, unpack: bool) -> None:
        """Copy the first `tokens` tokens in `blocks` to the bytes `packed`, or from them, before returning.

        Each layer's full pages come first, and then only the used slots of each layer's last page.
        """


class Kernels(Protocol):
    name: str
    device: torch.device
    dtype: torch.dtype
    replayable: bool
    """Whether they learn of a FixedBatch from its tensors alone, so that a step can be recorded."""

    def linear(self, spec: LinearSpec) -> Linear: ...

    def attention(self, spec: AttentionSpec) -> Attention: ...

    def stack(self, layers: Sequence[LayerParts], parallel_residual: bool) -> Stack | None:
        """These kernels' own layers as one call, if that is faster. Its results are those of the parts."""

    def copy_stream(self) -> AbstractContextManager[object]:
        """Memory that is taken inside this may be written by a copier at once, whatever a step has queued."""

    def copier(self, layers: Sequence[Tensor]) -> Copier: ...
