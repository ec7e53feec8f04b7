"""Serializes a model's configuration to the text that cache keys hash.

This is a stored format. Disk caches and contexts.sqlite hold keys that were made from it, so a change to any name,
order or spelling in this file orphans users' caches. The names are labels of the format, and do not follow the classes.

A new field that affects the KV cache must be written only where it differs from the behaviour before it existed.
"""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from itertools import count
from typing import Any

from kvrelay.cache.pages import LayerState
from kvrelay.models.options import ModelOptions
from kvrelay.models.quantization.config import served_quantization
from kvrelay.models.quantization.spec import RECIPE_VERSION, QuantizationSpec
from kvrelay.models.spec import DeltaSpec, LayerSpec, MLASpec, ModelSpec, MoESpec


class Record:
    """A labelled list of fields, which is written as `Label(name=value, ...)`.

    A value must be plain data, a dtype or another Record. A class's own `repr` would put its names into the keys.
    """

    def __init__(self, label: str, **fields: object) -> None:
        self._text = f"{label}({', '.join(f'{name}={value!r}' for name, value in fields.items())})"

    def __repr__(self) -> str:
        return self._text


def tuned_config_hash(spec: ModelSpec, options: ModelOptions) -> str:
    fields = {
        "family": spec.family,
        "vocab_size": spec.vocab_size,
        "max_positions": spec.unscaled_positions or spec.max_positions,
        "hidden_size": spec.hidden_size,
        "mlp_size": spec.mlp_size,
        "heads": spec.heads,
        "kv_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "layers": tuple(map(_layer, spec.layers)),
        "activation": spec.activation,
        "gated_mlp": spec.gated_mlp,
        "norm_eps": spec.norm_eps,
        "centered_norm": spec.centered_norm,
        "tied_embedding": spec.tied_embedding,
        "qkv_bias": spec.qkv_bias,
        "out_bias": spec.out_bias,
        "mlp_bias": spec.mlp_bias,
        "rotary_settings": spec.rotary_settings,
        "query_key_norm": spec.query_key_norm,
        "parallel_residual": spec.parallel_residual,
    }
    if quantization := served_quantization(spec.quantization, options.quantization):
        fields["quantization"] = _quantization(quantization)
    if options.kv_cache_dtype != "auto":
        fields["kv_cache_dtype"] = options.kv_cache_dtype
    if spec.embedding_scale != 1:
        fields["embedding_scale"] = spec.embedding_scale
    where_set = {
        "norm_offset": spec.norm_offset,
        "gated_attention": spec.gated_attention,
        "attention_sinks": spec.attention_sinks,
        "latent": spec.latent and _latent(spec.latent),
        "experts": spec.experts and _experts(spec.experts),
        "delta": spec.delta and _delta(spec.delta),
        "switch_over_tokens": spec.switch_over_tokens,
    }
    record = Record("DeepSeekSpec" if spec.latent else "ModelSpec", **fields, **_only_set(where_set))
    suffix = "" if options.pool_form == "kv" else options.pool_form
    return sha256(f"{record}{suffix}".encode()).hexdigest()


def general_config_hash(
    transformers_version: str,
    config: Mapping[str, Any],
    states: Sequence[LayerState],
    snapshot_states: Sequence[LayerState],
) -> str:
    """Hash a general model's config with transformers' version, whose code computes and lays out the KV cache."""
    settings = sorted(item for item in config.items() if item[0] not in ("_name_or_path", "name_or_path"))
    described = (transformers_version, settings, _states(states), _states(snapshot_states))
    return sha256(repr(described).encode()).hexdigest()


def _only_set(fields: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value}


def _layer(layer: LayerSpec) -> Record:
    where_set = _only_set({"recurrent": layer.recurrent})
    return Record("LayerSpec", attention_scale=layer.attention_scale, window=layer.window, **where_set)


def _quantization(spec: QuantizationSpec) -> Record:
    targets = [
        Record("Target", pattern=pattern, kind=one.kind, group=one.group, rows=one.block_rows, symmetric=one.symmetric)
        for pattern, one in spec.targets
    ]
    recipe = RECIPE_VERSION if spec.method == "on load" else None
    return Record("Quantization", method=spec.method, targets=targets, recipe=recipe)


def _latent(latent: MLASpec) -> Record:
    return Record(
        "Latent",
        rank=latent.kv_lora_rank,
        query_rank=latent.q_lora_rank,
        plain_dim=latent.nope_dim,
        rotated_dim=latent.rope_dim,
        value_dim=latent.value_dim,
        interleaved=latent.interleaved,
    )


def _experts(experts: MoESpec) -> Record:
    shared, shared_remainder = divmod(experts.shared_size, experts.size)
    first_layer = next(index for index in count() if index not in experts.dense_layers)
    return Record(
        "Experts",
        count=experts.count,
        active=experts.active,
        size=experts.size,
        shared=shared,
        first_layer=first_layer,
        scoring=experts.scoring,
        groups=experts.groups,
        active_groups=experts.active_groups,
        group_judges=experts.scores_per_group,
        normalized=experts.normalized,
        scale=experts.scale,
        **_only_set({"shared_remainder": shared_remainder, "later_dense_layers": experts.dense_layers[first_layer:]}),
    )


def _delta(delta: DeltaSpec) -> Record:
    return Record(
        "Delta",
        key_heads=delta.key_heads,
        value_heads=delta.value_heads,
        key_dim=delta.key_dim,
        value_dim=delta.value_dim,
        taps=delta.taps,
    )


def _states(states: Sequence[LayerState]) -> list[Record]:
    return [
        Record("LayerState", heads=state.heads, parts=state.parts, width=state.width, dtype=state.dtype)
        for state in states
    ]
