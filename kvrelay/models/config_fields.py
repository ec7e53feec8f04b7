"""Reads the settings that many families share, from a config that transformers has parsed."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from kvrelay.errors import ModelError
from kvrelay.kernels.batch import Rotary
from kvrelay.kernels.interface import Activation
from kvrelay.models.config_file import ROPE_TYPES
from kvrelay.models.spec import LayerSpec, ModelSpec, MoESpec

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
ROPE_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"),
    *("short_factor", "long_factor", "low_freq_factor", "high_freq_factor"),
}


class NotTunedError(ModelError):
    """The tuned decoder does not implement this config, so the model falls back to the general back end."""


def not_one_of(key: str, value: object, supported: Iterable[object]) -> NotTunedError:
    return NotTunedError(
        f"config.json has {key} = {value}, and the tuned decoder takes {', '.join(map(str, supported))}"
    )


def require(config: Any, key: str, *supported: object) -> None:
    """Refuse a setting that is present with none of the supported values."""
    if (value := getattr(config, key, supported[0])) not in supported:
        raise not_one_of(key, value, supported)


def llama_spec(config: Any, **changes: Any) -> ModelSpec:
    """Read a config that has Llama's keys. The keys behind the spec's fields in `changes` are not read."""
    heads, head_dim = config.num_attention_heads, read_head_dim(config)
    attention_bias = getattr(config, "attention_bias", False)
    readers: dict[str, Callable[[], object]] = {
        "kv_heads": lambda: config.num_key_value_heads or heads,
        "mlp_size": lambda: config.intermediate_size,
        "layers": lambda: attention_layers(config, _no_windows(config)),
        "activation": lambda: read_activation(config, "hidden_act"),
        "norm_eps": lambda: config.rms_norm_eps,
        "rotary": lambda: read_rotary(config),
        "rotary_settings": lambda: repr(sorted(config.rope_parameters.items())),
        "max_positions": lambda: max_rope_positions(config),
    }
    is_stretched = config.rope_parameters.get("rope_type") == "linear"
    fields = {
        "family": config.model_type,
        "vocab_size": config.vocab_size,
        "unscaled_positions": config.max_position_embeddings if is_stretched else None,
        "hidden_size": config.hidden_size,
        "heads": heads,
        "head_dim": head_dim,
        "gated_mlp": True,
        "centered_norm": False,
        "tied_embedding": config.tie_word_embeddings,
        "qkv_bias": attention_bias,
        "out_bias": attention_bias,
        "mlp_bias": getattr(config, "mlp_bias", False),
    }
    fields |= {name: read() for name, read in readers.items() if name not in changes}
    spec = ModelSpec(**fields | changes)
    if heads % spec.kv_heads:
        raise ModelError(f"num_key_value_heads ({spec.kv_heads}) must divide num_attention_heads ({heads})")
    return spec


def read_head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def attention_layers(config: Any, windows: Sequence[int | None], scale: float | None = None) -> tuple[LayerSpec, ...]:
    if (shortest := min((window or 0 for window in windows), default=0)) < 0:
        raise ModelError(f"config.json has sliding_window = {shortest}; it must be positive")
    return tuple(LayerSpec(scale or read_head_dim(config) ** -0.5, window) for window in windows)


def read_layer_types(config: Any, supported: Sequence[str]) -> list[str]:
    """Return each layer's type. A config that lists none has layers of the first supported type."""
    kinds = getattr(config, "layer_types", None) or [supported[0]] * config.num_hidden_layers
    if unknown := set(kinds).difference(supported):
        raise not_one_of("layer_types", sorted(unknown), supported)
    return kinds


def read_windows(config: Any) -> list[int | None]:
    window = getattr(config, "sliding_window", None)
    kinds = read_layer_types(config, ("sliding_attention", "full_attention"))
    return [window if kind == "sliding_attention" else None for kind in kinds]


def read_required_windows(config: Any) -> list[int | None]:
    """Read the windows of a family whose `sliding_attention` layers cannot do without one."""
    if not config.sliding_window and "sliding_attention" in config.layer_types:
        raise ModelError("config.json has sliding_attention layers, but no sliding_window")
    return read_windows(config)


def refuse_window(config: Any) -> None:
    window = getattr(config, "sliding_window", None)
    if window and window < config.max_position_embeddings:
        raise NotTunedError(f"config.json sets sliding_window, which the tuned decoder lacks for {config.model_type}")


def _no_windows(config: Any) -> list[int | None]:
    """A window that covers the whole context changes nothing, but it is part of cache keys."""
    refuse_window(config)
    return read_windows(config)


def read_experts(config: Any, count: int, size: int, **fields: Any) -> MoESpec:
    experts = MoESpec(count=count, active=config.num_experts_per_tok, size=size, **fields)
    if count % experts.groups or not 0 < experts.active <= count // experts.groups * experts.active_groups:
        source = f"{count} experts"
        if experts.groups > 1:
            source = f"topk_group ({experts.active_groups}) of n_group ({experts.groups}) equal groups of {source}"
        raise ModelError(f"num_experts_per_tok ({experts.active}) cannot be taken from {source}")
    return experts


def read_activation(config: Any, key: str) -> Activation:
    from transformers.activations import ACT2CLS

    if (name := getattr(config, key)) not in ACT2CLS:
        raise ModelError(f"config.json has {key} = {name!r}, which is no activation that transformers knows")
    if name not in ACTIVATIONS:
        raise not_one_of(key, name, ACTIVATIONS)
    return ACTIVATIONS[name]


def read_rotary(
    config: Any, layer_type: str | None = None, may_be_partial: bool = False, ignored_keys: Collection[str] = ()
) -> Rotary:
    """Read RoPE's frequencies, or those of one `layer_type` if the config has RoPE parameters for each."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if (kind := rope["rope_type"]) not in ROPE_TYPES:
        raise not_one_of("rope_type", kind, ROPE_TYPES)
    if unknown := {key for key, value in rope.items() if value is not None}.difference(ROPE_KEYS, ignored_keys):
        raise NotTunedError(f"config.json sets the RoPE parameter {min(unknown)}, which the tuned decoder lacks")
    rotary_fraction = rope.get("partial_rotary_factor", 1.0)
    if not 0 <= rotary_fraction <= 1:
        raise ModelError(f"config.json has partial_rotary_factor or rotary_pct = {rotary_fraction}; it must be 0 to 1")
    if rotary_fraction != 1 and not may_be_partial:
        raise not_one_of("partial_rotary_factor", rotary_fraction, [1])
    if kind == "default":
        width = int(read_head_dim(config) * rotary_fraction)
        return Rotary(tuple((1 / rope["rope_theta"] ** (torch.arange(0, width, 2) / width)).tolist()))
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    return Rotary(tuple(frequencies.tolist()), scale)


def max_rope_positions(config: Any, layer_type: str | None = None) -> int:
    """Return the context length over which the RoPE frequencies stay fixed.

    Beyond it, dynamic and longrope scaling change the frequencies, which would invalidate the whole KV cache.
    """
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    positions = int(config.max_position_embeddings)
    if rope["rope_type"] == "longrope":
        return min(positions, int(rope["original_max_position_embeddings"]))
    if rope["rope_type"] in ("linear", "yarn") and rope["factor"]:
        return max(positions, int(rope["factor"] * (rope.get("original_max_position_embeddings") or positions)))
    return positions
