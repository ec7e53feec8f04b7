"""The model families that can be counted from a config, and how transformers reads each one's config.

A test compares every entry with the model that transformers builds, with each key changed or left out.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from kvrelay.errors import ModelError

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Family:
    defaults: Config = field(default_factory=dict)
    """The values that transformers gives to keys that the config leaves out, where they differ from Llama's."""
    mixer: Literal["attention", "latent", "mamba", "mamba2", "delta_net", "retention"] = "attention"
    mlp: Literal["gated", "plain", "none", "mixtral", "qwen_moe", "deepseek_moe", "llama4_moe"] = "gated"
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The family's own names for a config key. An empty tuple means that the family ignores the key."""
    windowed_layers: Literal["all", "from_max_window_layers", "even", "by_pattern"] | None = None
    """These layers have the sliding window unless the config lists `layer_types`.

    It is None if the tuned back end serves no window of this family.
    """


def _defaults(kv_heads: int | None = None, head_dim: int | None = None, tied: bool = False, **others: Any) -> Config:
    return {"num_key_value_heads": kv_heads, "head_dim": head_dim, "tie_word_embeddings": tied, **others}


_MULTI_HEAD = {"num_key_value_heads": (), "head_dim": ()}
_GPT2 = _MULTI_HEAD | {
    "hidden_size": ("n_embd", "hidden_size"),
    "num_hidden_layers": ("n_layer", "num_hidden_layers"),
    "num_attention_heads": ("n_head", "num_attention_heads"),
    "max_position_embeddings": ("n_positions", "max_position_embeddings"),
    "intermediate_size": ("n_inner",),
}
_EXPERTS = {"num_experts": ("num_local_experts", "num_experts")}
_LOCAL_EXPERTS = {"num_experts": ("num_local_experts",)}
_ROUTED_EXPERTS = {"num_experts": ("n_routed_experts", "num_local_experts")}
_NO_SHARED_EXPERT = {"shared_expert_intermediate_size": ()}
_ALWAYS_SPARSE = {"decoder_sparse_step": (), "mlp_only_layers": ()}
# Gemma 3's published configs leave out whatever equals these.
_GEMMA_3 = _defaults(
    4, 256, tied=True, num_attention_heads=8, vocab_size=262_208, max_position_embeddings=131_072, sliding_window=4096
)
_QWEN_WINDOW = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}

FAMILIES = {
    "brumby": Family(_defaults(32, 128), "retention"),
    "cohere": Family(_defaults(tied=True)),
    "cohere2": Family(_defaults(tied=True)),
    "deepseek_v2": Family(
        {"q_lora_rank": 1536, "n_shared_experts": 2},
        "latent",
        "deepseek_moe",
        {"num_experts": ("n_routed_experts", "num_experts")},
    ),
    "deepseek_v3": Family(
        {"q_lora_rank": 1536, "n_shared_experts": 1, "first_k_dense_replace": 3},
        "latent",
        "deepseek_moe",
        _ROUTED_EXPERTS,
    ),
    "ernie4_5": Family(_defaults(2, 128, tied=True)),
    "exaone4": Family(_defaults(32)),
    "falcon_mamba": Family(_defaults(tied=True), "mamba", "none"),
    "gemma": Family(_defaults(16, 256, tied=True)),
    "gemma2": Family(_defaults(4, 256, tied=True)),
    "gemma3_text": Family(_GEMMA_3, windowed_layers="by_pattern"),
    "glm": Family(_defaults(2, 128)),
    "glm4": Family(_defaults(2, 128)),
    "glm4_moe": Family(
        _defaults(8, n_shared_experts=1, first_k_dense_replace=1), mlp="deepseek_moe", aliases=_ROUTED_EXPERTS
    ),
    "gpt2": Family(_defaults(tied=True), mlp="plain", aliases=_GPT2),
    "gpt_neox": Family(mlp="plain", aliases=_MULTI_HEAD),
    "gpt_oss": Family(_defaults(8, 64, sliding_window=128), mlp="mixtral", aliases=_EXPERTS, windowed_layers="even"),
    "gptj": Family(mlp="plain", aliases=_GPT2),
    "granite": Family(),
    "granitemoe": Family(mlp="mixtral", aliases=_LOCAL_EXPERTS),
    "llama": Family(),
    "llama4_text": Family(_defaults(8, 128), mlp="llama4_moe", aliases=_LOCAL_EXPERTS),
    "mamba": Family(_defaults(tied=True), "mamba", "none"),
    "mamba2": Family(mixer="mamba2", mlp="none"),
    "minimax_m2": Family(_defaults(8, 128), mlp="mixtral", aliases=_EXPERTS),
    "ministral3": Family(_defaults(8, 128)),
    "mistral": Family(_defaults(8, sliding_window=4096), windowed_layers="all"),
    "mixtral": Family(_defaults(8), mlp="mixtral", aliases=_EXPERTS, windowed_layers="all"),
    "olmo": Family(),
    "olmo2": Family(),
    "olmo3": Family(),
    "olmoe": Family(mlp="mixtral", aliases=_EXPERTS),
    "opt": Family(_defaults(tied=True), mlp="plain", aliases=_MULTI_HEAD | {"intermediate_size": ("ffn_dim",)}),
    "phi": Family(mlp="plain"),
    "phi3": Family(),
    "phimoe": Family(_defaults(8), mlp="mixtral", aliases=_LOCAL_EXPERTS),
    "qwen2": Family({**_defaults(32), **_QWEN_WINDOW}, windowed_layers="from_max_window_layers"),
    "qwen2_moe": Family(_defaults(16, shared_expert_intermediate_size=5632), mlp="qwen_moe"),
    "qwen3": Family({**_defaults(32, 128), **_QWEN_WINDOW}, windowed_layers="from_max_window_layers"),
    "qwen3_5_moe_text": Family(
        _defaults(2, 256, shared_expert_intermediate_size=512), "delta_net", "qwen_moe", _ALWAYS_SPARSE
    ),
    "qwen3_5_text": Family(_defaults(4, 256), "delta_net"),
    "qwen3_moe": Family(
        {**_defaults(4), **_QWEN_WINDOW}, mlp="qwen_moe", aliases=_EXPERTS | _NO_SHARED_EXPERT, windowed_layers="all"
    ),
    "qwen3_next": Family(_defaults(2, 256, shared_expert_intermediate_size=512), "delta_net", "qwen_moe"),
    "seed_oss": Family(_defaults(8, 128)),
    "smollm3": Family(_defaults(4, tied=True)),
    "stablelm": Family(_defaults(32), aliases={"head_dim": ()}),
    "starcoder2": Family(_defaults(2, tied=True), mlp="plain"),
}
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "llama4": "llama4_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
"""Families whose `text_config` describes a decoder, each with the decoder's family if that config omits it."""


def read_family(config: Config) -> tuple[Family, Config]:
    """Return the config's family, and its decoder's config with canonical key names and defaults filled in."""
    name = str(config.get("model_type"))
    if name in MULTIMODAL and isinstance(config.get("text_config"), dict):
        tied = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {}
        config = {"model_type": MULTIMODAL[name], **config["text_config"], **tied}
        name = str(config["model_type"])
    if not (family := FAMILIES.get(name)):
        known = ", ".join(sorted({*FAMILIES, *MULTIMODAL}))
        raise ModelError(f"config.json has model_type = {name!r:.80}, and only these can be planned: {known}")
    for key in _foreign_keys(family):
        if config.get(key):
            raise ModelError(f"config.json sets {key}, which cannot be planned for a {name} model")
    canonical = {key: value for key, value in config.items() if key not in family.aliases}
    for key, names in family.aliases.items():
        values = [config[name] for name in names if name in config]
        if any(value != values[0] for value in values):
            raise ModelError(f"config.json has different values for {' and '.join(names)}, which mean the same")
        if values:
            canonical[key] = values[0]
    return family, {**family.defaults, **canonical}


def _foreign_keys(family: Family) -> list[str]:
    """Return the keys that would show a config to be of another architecture than its model_type says."""
    keys = ["is_encoder_decoder", "add_cross_attention", "per_layer_config", "mamba_d_state"]
    if family.mixer != "latent":
        keys.append("kv_lora_rank")
    if family.mlp in ("gated", "plain", "none"):
        keys += ["num_experts", "num_local_experts", "n_routed_experts"]
    return keys
