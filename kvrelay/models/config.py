"""Reads config.json into a ModelSpec, and refuses by name any setting that the tuned decoder does not implement.

transformers is imported on use. It takes seconds, and a worker that is handed its spec does not need it.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch

from kvrelay.errors import ModelError
from kvrelay.kernels.batch import Rotary
from kvrelay.kernels.interface import Activation
from kvrelay.models.config_file import ROPE_TYPES, read_config
from kvrelay.models.hub import read_json
from kvrelay.models.quantization.config import read_quantization
from kvrelay.models.spec import DeepSeekSpec, LayerSpec, MLASpec, ModelSpec, MoESpec

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "gpt_neox": "GPTNeoXForCausalLM",
    "deepseek_v2": "DeepseekV2ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
}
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
UNSERVABLE_WHEN_SET = {
    "add_cross_attention": "cross-attention layers",
    "is_encoder_decoder": "encoder-decoder models",
    "use_bidirectional_attention": "models that attend to later tokens",
}
UNTUNED_WHEN_SET = {
    "rope_interleaved": "interleaved RoPE",
    "attn_logit_softcapping": "capped attention scores",
    "final_logit_softcapping": "capped logits",
    "attention_chunk_size": "chunked attention masks",
    "dual_chunk_attention_config": "chunked attention masks",
    "clip_qkv": "clipped queries, keys and values",
    "no_rope_layers": "layers without RoPE",
    "logits_scaling": "scaled logits",
    "logit_scale": "scaled logits",
    "attention_multiplier": "rescaled attention scores",
    "embedding_multiplier": "scaled embeddings",
    "residual_multiplier": "scaled residuals",
    "per_layer_config": "layers with configs of their own",
}


class NotTunedError(ModelError):
    """The tuned decoder does not implement this config, so the model falls back to the general back end."""


def read_spec(folder: Path) -> ModelSpec:
    from transformers import AutoConfig

    path = folder / "config.json"
    raw_config = read_config(folder)
    try:
        refuse_unservable(raw_config)
        quantization = read_quantization(raw_config)
        _refuse_untuned(raw_config)
        config = AutoConfig.for_model(**raw_config)
        readers = {"gpt2": _gpt2, "deepseek_v2": _deepseek, "deepseek_v3": _deepseek}
        return replace(readers.get(config.model_type, _rope_family)(config), quantization=quantization)
    except ModelError:
        raise
    except Exception as error:  # transformers' validation errors have no common base class.
        raise ModelError(f"{path} is not a valid {raw_config['model_type']} config: {error}") from error


def read_end_tokens(folder: Path) -> frozenset[int]:
    """Return the EOS token ids. As in transformers, generation_config.json takes precedence over config.json."""
    for path in (folder / "generation_config.json", folder / "config.json"):
        if path.exists() and (ids := read_json(path).get("eos_token_id")) is not None:
            try:
                listed = msgspec.convert(ids if isinstance(ids, list) else [ids], list[int | None], strict=False)
            except msgspec.ValidationError as error:
                raise ModelError(f"{path} has eos_token_id = {ids}, which should be token ids") from error
            return frozenset(token for token in listed if token is not None)
    return frozenset()


def refuse_unservable(raw_config: dict[str, Any]) -> None:
    for key, feature in UNSERVABLE_WHEN_SET.items():
        if raw_config.get(key):
            raise ModelError(f"config.json sets {key}, and {feature} are not supported")
    if raw_config.get("is_causal") is False:
        raise ModelError("config.json has is_causal = False, and models that attend to later tokens are not supported")


def _refuse_untuned(raw_config: dict[str, Any]) -> None:
    family = str(raw_config.get("model_type"))
    if family not in ARCHITECTURES:
        raise _not_one_of("model_type", family, ARCHITECTURES)
    for key, feature in UNTUNED_WHEN_SET.items():
        if raw_config.get(key):
            raise NotTunedError(f"config.json sets {key}, and the tuned decoder has no {feature}")
    architectures = raw_config.get("architectures") or [ARCHITECTURES[family]]
    if ARCHITECTURES[family].lower() not in map(str.lower, architectures):
        raise _not_one_of("architectures", architectures, [ARCHITECTURES[family]])


def _gpt2(config: Any) -> ModelSpec:
    head_dim = config.n_embd // config.n_head
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    return ModelSpec(
        family="gpt2",
        vocab_size=config.vocab_size,
        max_positions=config.n_positions,
        hidden_size=config.n_embd,
        mlp_size=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        layers=tuple(
            LayerSpec(scale / (index + 1) if config.scale_attn_by_inverse_layer_idx else scale, window)
            for index, window in enumerate(_windows(config))
        ),
        activation=_activation(config, "activation_function"),
        gated_mlp=False,
        norm_eps=config.layer_norm_epsilon,
        centered_norm=True,
        tied_embedding=config.tie_word_embeddings,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        rotary=None,
    )


def _rope_family(config: Any) -> ModelSpec:
    family = config.model_type
    heads = config.num_attention_heads
    neox = family == "gpt_neox"
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = heads if neox else config.num_key_value_heads or heads
    if heads % kv_heads:
        raise ModelError(f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})")
    attention_bias = getattr(config, "attention_bias", False)
    return ModelSpec(
        family=family,
        vocab_size=config.vocab_size,
        rotary=_rotary(config, head_dim),
        rotary_settings=repr(sorted(config.rope_parameters.items())),
        max_positions=max_rope_positions(config),
        unscaled_positions=config.max_position_embeddings if config.rope_parameters["rope_type"] == "linear" else None,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        layers=tuple(LayerSpec(head_dim**-0.5, window) for window in _windows(config)),
        activation=_activation(config, "hidden_act"),
        gated_mlp=not neox,
        norm_eps=config.layer_norm_eps if neox else config.rms_norm_eps,
        centered_norm=neox,
        tied_embedding=config.tie_word_embeddings,
        qkv_bias=attention_bias or family == "qwen2",
        out_bias=attention_bias and family != "qwen2",
        mlp_bias=neox or getattr(config, "mlp_bias", False),
        query_key_norm=family == "qwen3",
        parallel_residual=neox and config.use_parallel_residual,
    )


def _deepseek(config: Any) -> DeepSeekSpec:
    for key in ("attention_bias", "mlp_bias"):
        if getattr(config, key, False):
            raise _not_one_of(key, True, [False])
    if getattr(config, "moe_layer_freq", 1) != 1:
        raise _not_one_of("moe_layer_freq", config.moe_layer_freq, [1])
    mla = MLASpec(
        kv_lora_rank=config.kv_lora_rank,
        q_lora_rank=config.q_lora_rank,
        nope_dim=config.qk_nope_head_dim,
        rope_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        interleaved=config.model_type == "deepseek_v2" or bool(config.rope_interleave),
    )
    base_spec = _rope_family(config)
    rope = config.rope_parameters
    scale = (mla.nope_dim + mla.rope_dim) ** -0.5
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2
    base_spec = replace(base_spec, layers=(LayerSpec(scale),) * len(base_spec.layers))
    return DeepSeekSpec(**vars(base_spec), latent=mla, experts=_experts(config))


def _experts(config: Any) -> MoESpec:
    is_v3 = config.model_type == "deepseek_v3"
    scoring: Literal["softmax", "sigmoid"] = "sigmoid" if is_v3 else "softmax"
    methods = ["noaux_tc"] if is_v3 else ["greedy", "group_limited_greedy"]
    method = getattr(config, "topk_method", methods[0])
    if method not in methods:
        raise _not_one_of("topk_method", method, methods)
    if getattr(config, "scoring_func", scoring) != scoring:
        raise _not_one_of("scoring_func", config.scoring_func, [scoring])
    if config.norm_topk_prob and not is_v3:
        raise _not_one_of("norm_topk_prob", True, [False])
    groups, active_groups = (1, 1) if method == "greedy" else (config.n_group, config.topk_group)
    count = config.n_routed_experts
    active = config.num_experts_per_tok
    if count % groups or not 0 < active <= count // groups * active_groups:
        raise ModelError(
            f"num_experts_per_tok ({active}) cannot be taken from topk_group ({active_groups}) of n_group ({groups}) "
            f"equal groups of n_routed_experts ({count})"
        )
    return MoESpec(
        count=count,
        active=active,
        size=config.moe_intermediate_size,
        shared=config.n_shared_experts or 0,
        first_layer=config.first_k_dense_replace,
        scoring=scoring,
        groups=groups,
        active_groups=active_groups,
        scores_per_group=min(2 if is_v3 else 1, count // groups),
        normalized=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
    )


def _activation(config: Any, key: str) -> Activation:
    from transformers.activations import ACT2CLS

    if (name := getattr(config, key)) not in ACT2CLS:
        raise ModelError(f"config.json has {key} = {name!r}, which is no activation that transformers knows")
    if name not in ACTIVATIONS:
        raise _not_one_of(key, name, ACTIVATIONS)
    return ACTIVATIONS[name]


def _windows(config: Any) -> list[int | None]:
    window = getattr(config, "sliding_window", None)
    if window and window < config.max_position_embeddings and config.model_type not in ("mistral", "qwen2", "qwen3"):
        raise NotTunedError(f"config.json sets sliding_window, which the tuned decoder lacks for {config.model_type}")
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    window_of = {"full_attention": None, "sliding_attention": window}
    if unknown := set(kinds) - window_of.keys():
        raise _not_one_of("layer_types", sorted(unknown), window_of)
    return [window_of[kind] for kind in kinds]


def _rotary(config: Any, head_dim: int) -> Rotary:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    if (kind := rope["rope_type"]) not in ROPE_TYPES:
        raise _not_one_of("rope_type", kind, ROPE_TYPES)
    if unknown := {key for key, value in rope.items() if value is not None} - ROPE_KEYS:
        raise NotTunedError(f"config.json sets the RoPE parameter {min(unknown)}, which the tuned decoder lacks")
    rotary_fraction = rope.get("partial_rotary_factor", 1.0)
    if not 0 <= rotary_fraction <= 1:
        raise ModelError(f"config.json has partial_rotary_factor or rotary_pct = {rotary_fraction}; it must be 0 to 1")
    if rotary_fraction != 1 and config.model_type != "gpt_neox":
        raise _not_one_of("partial_rotary_factor", rotary_fraction, [1])
    if kind == "default":
        width = int(head_dim * rotary_fraction)
        return Rotary(tuple((1 / rope["rope_theta"] ** (torch.arange(0, width, 2) / width)).tolist()))
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    return Rotary(tuple(frequencies.tolist()), scale)


def max_rope_positions(config: Any) -> int:
    """Return the context length over which the RoPE frequencies stay fixed.

    Beyond it, dynamic and longrope scaling change the frequencies, which would invalidate the whole KV cache.
    """
    rope = config.rope_parameters
    positions = int(config.max_position_embeddings)
    if rope["rope_type"] == "longrope":
        return min(positions, int(rope["original_max_position_embeddings"]))
    if rope["rope_type"] in ("linear", "yarn") and rope["factor"]:
        return max(positions, int(rope["factor"] * (rope.get("original_max_position_embeddings") or positions)))
    return positions


def _not_one_of(key: str, value: object, supported: Any) -> NotTunedError:
    return NotTunedError(
        f"config.json has {key} = {value}, and the tuned decoder takes {', '.join(map(str, supported))}"
    )
