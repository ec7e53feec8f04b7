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
    recurrent: bool = False
    """Whether the layer keeps a state of fixed size for each sequence."""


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
    """Each token uses `active` of `count` routed experts, each `size` wide. `RouterSpec` explains the routing."""

    count: int
    active: int
    size: int
    shared_size: int = 0
    """The total width of the shared experts, which every token uses."""
    dense_layers: tuple[int, ...] = ()
    """The layers with these indices have a dense MLP in place of experts."""
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    groups: int = 1
    active_groups: int = 1
    scores_per_group: int = 1
    normalized: bool = True
    scale: float = 1.0


@dataclass(frozen=True, kw_only=True)
class DeltaSpec:
    """The sizes of a gated-delta layer. Each key head serves an equal group of the value heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """The length of the causal convolution."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    vocab_size: int
    max_positions: int
    unscaled_positions: int | None = None
    """The config's length, if linear RoPE scaling extends it to `max_positions`. Cache keys hash this length."""
    hidden_size: int
    mlp_size: int
    """The width of a dense MLP."""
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
    window_rotary: Rotary | None = field(default=None, repr=False)
    """The RoPE of the layers that have a window, if it is not `rotary`. `rotary_settings` covers both."""
    embedding_scale: float = 1.0
    norm_offset: float = 0.0
    """A norm multiplies by its stored weight plus this."""
    gated_attention: bool = False
    attention_sinks: bool = False
    latent: MLASpec | None = None
    experts: MoESpec | None = None
    delta: DeltaSpec | None = None
    switch_over_tokens: int | None = None
    """Power retention's `switch_over_seq_len`, which limits the tokens between two folds."""

    @property
    def is_recurrent(self) -> bool:
        return any(layer.recurrent for layer in self.layers)

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer not in self.experts.dense_layers
