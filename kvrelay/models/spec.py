"""The tuned decoder's description of a model, in the same terms for every family.

serialization.py lists the fields that enter cache keys.
"""

from dataclasses import dataclass, field
from typing import Literal

from kvrelay.kernels.batch import Rotary
from kvrelay.kernels.interface import Activation
from kvrelay.models.quantization.spec import QuantizationSpec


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
    """The config's length, if linear RoPE scaling extends it to `max_positions`. Cache keys hash this length."""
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
    """Learned position embeddings have no RoPE. Cache keys omit this field, whose last bits vary by processor."""
    rotary_settings: str = ""
    query_key_norm: bool = False
    parallel_residual: bool = False
    """Whether the MLP reads the layer's input instead of the attention output, as in GPT-NeoX."""
    quantization: QuantizationSpec | None = None
    """The checkpoint's own quantization. `--quantization` does not change this field."""


@dataclass(frozen=True, kw_only=True)
class MLASpec:
    """Multi-head latent attention. A key is `nope_dim` values from the latent, then `rope_dim` shared by all heads."""

    kv_lora_rank: int
    q_lora_rank: int | None
    nope_dim: int
    rope_dim: int
    value_dim: int
    interleaved: bool
    """Whether the checkpoint's RoPE pairs adjacent values. The kernels pair the first half with the second."""


@dataclass(frozen=True, kw_only=True)
class MoESpec:
    """From layer `first_layer` on, each token uses `active` of `count` routed experts, and all `shared` experts."""

    count: int
    active: int
    size: int
    shared: int
    first_layer: int
    scoring: Literal["softmax", "sigmoid"]
    groups: int
    active_groups: int
    scores_per_group: int
    """The router scores an expert group by the sum of this many of its highest expert scores."""
    normalized: bool
    scale: float


@dataclass(frozen=True, kw_only=True)
class DeepSeekSpec(ModelSpec):
    latent: MLASpec
    experts: MoESpec
