"""The config.json of published models, recalled by a model and not downloaded."""

COMMON = {"attention_dropout": 0.0, "initializer_range": 0.02, "torch_dtype": "bfloat16", "use_cache": True}
QWEN = COMMON | {"attention_bias": False, "hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
QWEN3 = QWEN | {"vocab_size": 151936, "rope_scaling": None, "use_sliding_window": False, "eos_token_id": 151645}
QWEN_ROUTER = {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True, "output_router_logits": False}
DELTA = {"linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
DELTA |= {"linear_num_key_heads": 16, "full_attention_interval": 4, "max_position_embeddings": 262144}
MROPE = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default", "rope_theta": 10000000}
QWEN35 = QWEN | DELTA | {"attn_output_gate": True, "mlp_only_layers": [], "mamba_ssm_dtype": "float32"}
QWEN35 |= {"mtp_num_hidden_layers": 1, "rope_parameters": MROPE | {"partial_rotary_factor": 0.25}, "vocab_size": 248320}
GEMMA = COMMON | {
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "head_dim": 256,
    "vocab_size": 262144,
}
GEMMA |= {"hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 32768, "query_pre_attn_scalar": 256}
GEMMA |= {"rope_local_base_freq": 10000, "rope_scaling": None, "rope_theta": 1000000, "sliding_window": 512}
GEMMA_LARGE = {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
GEMMA_LARGE |= {"sliding_window": 1024}
DEEPSEEK = COMMON | {"attention_bias": False, "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000}
DEEPSEEK |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
DEEPSEEK |= {"max_position_embeddings": 163840, "moe_layer_freq": 1, "tie_word_embeddings": False}
DEEPSEEK |= {"auto_map": {"AutoConfig": "configuration_deepseek.DeepseekConfig"}}
DEEPSEEK_YARN = {
    "type": "yarn",
    "factor": 40,
    "beta_fast": 32,
    "beta_slow": 1,
    "original_max_position_embeddings": 4096,
}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def sizes(layers, hidden, heads, kv_heads, mlp=None):
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
    return {name: size for name, size in zip(names, (layers, hidden, heads, kv_heads, mlp), strict=True) if size}


def config(model_type, architecture, *parts):
    return {"model_type": model_type, "architectures": [architecture]} | {k: v for p in parts for k, v in p.items()}


def qwen35(model_type, architecture, *parts, tied=False):
    text = config(f"{model_type}_text", None, QWEN35, *parts)
    del text["architectures"], text["tie_word_embeddings"]
    text["layer_types"] = [*["linear_attention"] * 3, "full_attention"] * (text["num_hidden_layers"] // 4)
    outer = {"text_config": text, "vision_config": {"model_type": model_type}, "tie_word_embeddings": tied}
    return config(model_type, architecture, outer)


def gemma_with_vision(*parts):
    text = GEMMA_LARGE | {key: value for part in parts for key, value in part.items()}
    outer = {"text_config": text, "vision_config": {"model_type": "siglip_vision_model"}, "eos_token_id": [1, 106]}
    return config("gemma3", "Gemma3ForConditionalGeneration", outer)


CONFIGS = {
    "Qwen3-30B-A3B": config(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        QWEN3 | QWEN_ROUTER | sizes(48, 2048, 32, 4, 6144),
        {"head_dim": 128, "max_position_embeddings": 40960, "max_window_layers": 48, "sliding_window": None},
        {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "rope_theta": 1000000.0},
    ),
    "Mixtral-8x7B": config(
        "mixtral",
        "MixtralForCausalLM",
        COMMON | sizes(32, 4096, 32, 8, 14336),
        {"hidden_act": "silu", "max_position_embeddings": 32768, "num_experts_per_tok": 2, "num_local_experts": 8},
        {"rms_norm_eps": 1e-5, "rope_theta": 1000000.0, "sliding_window": None, "vocab_size": 32000},
    ),
    "gpt-oss-20b": config(
        "gpt_oss",
        "GptOssForCausalLM",
        sizes(24, 2880, 64, 8, 2880) | {"layer_types": ["sliding_attention", "full_attention"] * 12},
        {"attention_bias": True, "head_dim": 64, "hidden_act": "silu", "sliding_window": 128, "swiglu_limit": 7.0},
        {"experts_per_token": 4, "num_experts_per_tok": 4, "num_local_experts": 32, "vocab_size": 201088},
        {"initial_context_length": 4096, "max_position_embeddings": 131072, "rope_theta": 150000},
        {
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 32.0,
                "original_max_position_embeddings": 4096,
                "truncate": False,
            }
        },
        {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}},
    ),
    "gemma-3-270m": config(
        "gemma3_text",
        "Gemma3ForCausalLM",
        GEMMA | sizes(18, 640, 4, 1, 2048) | {"_sliding_window_pattern": 6, "use_bidirectional_attention": False},
        {"layer_types": [*["sliding_attention"] * 5, "full_attention"] * 3},
    ),
    "gemma-3-1b": config(
        "gemma3_text",
        "Gemma3ForCausalLM",
        GEMMA | sizes(26, 1152, 4, 1, 6912) | {"cache_implementation": "hybrid", "sliding_window_pattern": 6},
    ),
    "gemma-3-4b": gemma_with_vision(sizes(34, 2560, None, None, 10240)),
    "gemma-3-27b": gemma_with_vision(sizes(62, 5376, 32, 16, 21504), {"head_dim": 128, "query_pre_attn_scalar": 168}),
    "Qwen3-Next-80B-A3B": config(
        "qwen3_next",
        "Qwen3NextForCausalLM",
        QWEN3 | QWEN_ROUTER | DELTA | sizes(48, 2048, 16, 2, 5120),
        {"linear_num_value_heads": 32, "partial_rotary_factor": 0.25, "rope_theta": 10000000, "num_experts": 512},
        {"moe_intermediate_size": 512, "num_experts_per_tok": 10, "shared_expert_intermediate_size": 512},
    ),
    "Qwen3.5-0.8B": qwen35(
        "qwen3_5",
        "Qwen3_5ForConditionalGeneration",
        sizes(24, 1024, 8, 2, 3584),
        {"linear_num_value_heads": 16},
        tied=True,
    ),
    "Qwen3.5-27B": qwen35(
        "qwen3_5", "Qwen3_5ForConditionalGeneration", sizes(64, 5120, 24, 4, 17408), {"linear_num_value_heads": 48}
    ),
    "Qwen3.5-35B-A3B": qwen35(
        "qwen3_5_moe",
        "Qwen3_5MoeForConditionalGeneration",
        sizes(40, 2048, 16, 2) | {"linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8},
        {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    ),
    "DeepSeek-V2-Lite": config(
        "deepseek_v2",
        "DeepseekV2ForCausalLM",
        DEEPSEEK | sizes(27, 2048, 16, 16, 10944) | {"q_lora_rank": None, "vocab_size": 102400},
        {"first_k_dense_replace": 1, "moe_intermediate_size": 1408, "n_routed_experts": 64, "n_shared_experts": 2},
        {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "num_experts_per_tok": 6, "topk_method": "greedy"},
        {"rope_scaling": DEEPSEEK_YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
        {"routed_scaling_factor": 1.0, "scoring_func": "softmax"},
    ),
    "DeepSeek-V3": config(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        DEEPSEEK | sizes(61, 7168, 128, 128, 18432) | {"q_lora_rank": 1536, "vocab_size": 129280},
        {"first_k_dense_replace": 3, "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1},
        {"n_group": 8, "topk_group": 4, "norm_topk_prob": True, "num_experts_per_tok": 8, "topk_method": "noaux_tc"},
        {"rope_scaling": DEEPSEEK_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "num_nextn_predict_layers": 1},
        {"routed_scaling_factor": 2.5, "scoring_func": "sigmoid", "quantization_config": FP8},
    ),
    "Brumby-14B": config(
        "brumby",
        "BrumbyForCausalLM",
        QWEN3 | sizes(40, 5120, 40, 8, 17408) | {"auto_map": {"AutoConfig": "configuration_brumby.BrumbyConfig"}},
        {"head_dim": 128, "max_position_embeddings": 32768, "rope_theta": 1000000, "sliding_window": None},
        {"chunk_size": 64, "switch_over_seq_len": 8192, "prefill_chunk_size": 1024, "p": 2, "use_exp": False},
    ),
}
