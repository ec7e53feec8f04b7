"""A decoder's shape and behaviour, with each family's own vocabulary gone.

serialization.py lists the fields that enter cache keys.
"""

from dataclasses import dataclass, field
from typing import Literal

from kvrelay.kernels.batch import Rotary
from kvrelay.kernels.interface import Activation


@dataclass(frozen=True)
class LayerSpec:
    attention_scale: float
    window: int | None = None


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    vocab_size: int
    max_positions: int
    unscaled_positions: int | None = None
    """The config's own length, where linear RoPE scaling extends it to `max_positions`. Cache keys hash this one."""
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerSpec, ...]
    activation: Activation
    gated_mlp: bool
    norm_eps: float
    centered_norm: bool
    tied_embedding: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    rotary: Rotary | None = field(repr=False)
    """None where positions are learned. Its last bits vary by processor, so the fingerprint leaves it out."""
    rotary_settings: str = ""
    query_key_norm: bool = False
    parallel_residual: bool = False
    """Whether the MLP reads the layer's input rather than attention's result."""


@dataclass(frozen=True, kw_only=True)
class MLASpec:
    """A key is `plain_dim` values made from the latent, and `rotated_dim` that all heads share."""

    rank: int
    query_rank: int | None
    plain_dim: int
    rotated_dim: int
    value_dim: int
    interleaved: bool
    """Whether the checkpoint rotates neighbours together, where the kernels pair the first half with the second."""


@dataclass(frozen=True, kw_only=True)
class MoESpec:
    count: int
    active: int
    size: int
    shared: int
    first_layer: int
    scoring: Literal["softmax", "sigmoid"]
    groups: int
    active_groups: int
    group_judges: int
    """A group is ranked by the sum of so many of its best experts' scores."""
    normalized: bool
    scale: float


@dataclass(frozen=True, kw_only=True)
class DeepSeekSpec(ModelSpec):
    latent: MLASpec
    experts: MoESpec
