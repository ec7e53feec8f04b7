"""The configs of well-known models, as far as planning reads them, so that a plan needs no access to the hub."""

from kvrelay.models.shape_families import Config

PUBLISHERS = ("meta-llama/", "deepseek-ai/", "mistralai/", "qwen/", "openai/", "google/")
SUFFIXES = ("-hf", "-v0.1", "-instruct", "-chat", "-it")
"""These endings of a name, in this order, name variants that have the same shape."""

_LLAMA_3: Config = {
    "model_type": "llama",
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 8192,
}
BUILT_IN: dict[str, Config] = {
    "llama-2-7b": {
        "model_type": "llama",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "intermediate_size": 11_008,
        "vocab_size": 32_000,
        "max_position_embeddings": 4096,
    },
    "llama-3-8b": {
        **_LLAMA_3,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "intermediate_size": 14_336,
    },
    "llama-3-70b": {
        **_LLAMA_3,
        "num_hidden_layers": 80,
        "hidden_size": 8192,
        "num_attention_heads": 64,
        "intermediate_size": 28_672,
    },
    "deepseek-v3": {
        "model_type": "deepseek_v3",
        "num_hidden_layers": 61,
        "hidden_size": 7168,
        "num_attention_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "intermediate_size": 18_432,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "vocab_size": 129_280,
        "max_position_embeddings": 163_840,
    },
}
BUILT_IN |= {
    f"llama-{version}-{size}": {**BUILT_IN[f"llama-3-{size}"], "max_position_embeddings": 131_072}
    for version, size in (("3.1", "8b"), ("3.1", "70b"), ("3.3", "70b"))
}
BUILT_IN["deepseek-r1"] = BUILT_IN["deepseek-v3"]

_QWEN_3_MOE: Config = {
    "model_type": "qwen3_moe",
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "vocab_size": 151_936,
    "max_position_embeddings": 40_960,
}
_GPT_OSS: Config = {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "intermediate_size": 2880,
    "num_experts_per_tok": 4,
    "vocab_size": 201_088,
    "max_position_embeddings": 131_072,
    "quantization_config": {"quant_method": "mxfp4"},
}
_QWEN_HYBRID: Config = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "max_position_embeddings": 262_144,
}
BUILT_IN |= {
    "mixtral-8x7b": {
        "model_type": "mixtral",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "intermediate_size": 14_336,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "vocab_size": 32_000,
        "max_position_embeddings": 32_768,
    },
    "qwen3-30b-a3b": {
        **_QWEN_3_MOE,
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "moe_intermediate_size": 768,
    },
    "qwen3-235b-a22b": {
        **_QWEN_3_MOE,
        "num_hidden_layers": 94,
        "hidden_size": 4096,
        "num_attention_heads": 64,
        "moe_intermediate_size": 1536,
    },
    "gpt-oss-20b": {**_GPT_OSS, "num_hidden_layers": 24, "num_local_experts": 32},
    "gpt-oss-120b": {**_GPT_OSS, "num_hidden_layers": 36, "num_local_experts": 128},
    "gemma-3-27b": {
        "model_type": "gemma3",
        "text_config": {
            "num_hidden_layers": 62,
            "hidden_size": 5376,
            "num_attention_heads": 32,
            "num_key_value_heads": 16,
            "head_dim": 128,
            "sliding_window": 1024,
            "intermediate_size": 21_504,
        },
    },
    "qwen3-next-80b-a3b": {
        **_QWEN_HYBRID,
        "model_type": "qwen3_next",
        "num_hidden_layers": 48,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "vocab_size": 151_936,
    },
    "qwen3.5-35b-a3b": {
        "model_type": "qwen3_5_moe",
        "text_config": {
            **_QWEN_HYBRID,
            "num_hidden_layers": 40,
            "num_experts": 256,
            "num_experts_per_tok": 8,
            "vocab_size": 248_320,
        },
    },
}


def built_in_config(model: str) -> Config | None:
    """Return the config of a built-in model, under any spelling of its name or of its name on the hub."""
    name = model.lower().replace("_", "-").replace(" ", "-")
    for publisher in PUBLISHERS:
        name = name.removeprefix(publisher)
    for suffix in SUFFIXES:
        name = name.removesuffix(suffix)
    name = name.removeprefix("meta-").replace("-", "")
    return next((config for key, config in BUILT_IN.items() if key.replace("-", "") == name), None)
