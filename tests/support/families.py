"""Tiny models of the families whose state is not plain keys and values, or that transformers' own code runs."""

import functools

import torch

from tests.support import tiny
from tests.support.engines import transformers_greedy
from tests.support.retention import random_brumby

LATENT = {"kv_lora_rank": 24, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10, "num_key_value_heads": 4}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "first_k_dense_replace": 1}
GROUPS = {"n_group": 4, "topk_group": 2}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 64}
AWKWARD = {"hidden_size": 72, "num_attention_heads": 6, "head_dim": 24, "tie_word_embeddings": False}
WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
SHARED_EXPERT = {"shared_expert_intermediate_size": 26}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 10, "linear_value_head_dim": 12}
HYBRID = AWKWARD | DELTA | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
MULTIMODAL_ROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 2, 2], "mrope_interleaved": True}
TUNED = {
    "deepseek_v3": ("deepseek_v3", LATENT | EXPERTS | GROUPS | {"q_lora_rank": 20}),
    "deepseek_v3 yarn, in halves": (
        "deepseek_v3",
        LATENT
        | EXPERTS
        | GROUPS
        | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "v_head_dim": 28}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "deepseek_v2": (
        "deepseek_v2",
        LATENT | EXPERTS | GROUPS | {"q_lora_rank": 20, "topk_method": "group_limited_greedy"},
    ),
    "deepseek_v2 lite": ("deepseek_v2", LATENT | EXPERTS | {"q_lora_rank": None, "routed_scaling_factor": 2.0}),
    "gemma3_text": ("gemma3_text", AWKWARD | WINDOWS | {"query_pre_attn_scalar": 90, "rope_parameters": GEMMA_ROPE}),
    "mixtral": ("mixtral", AWKWARD | {"num_local_experts": 5, "intermediate_size": 44}),
    "qwen3_moe": ("qwen3_moe", AWKWARD | QWEN_EXPERTS | {"mlp_only_layers": [1]}),
    "gpt_oss": (
        "gpt_oss",
        AWKWARD
        | WINDOWS
        | {"hidden_size": 96, "intermediate_size": 96, "num_local_experts": 5, "num_experts_per_tok": 3}
        | {"rope_parameters": YARN | {"truncate": False}},
    ),
    "qwen3_next": ("qwen3_next", HYBRID | QWEN_EXPERTS | SHARED_EXPERT | {"mlp_only_layers": [0]}),
    "qwen3_5": (
        "qwen3_5_text",
        HYBRID
        | {"layer_types": ["linear_attention", "linear_attention", "full_attention"], "linear_conv_kernel_dim": 3}
        | {"rope_parameters": MULTIMODAL_ROPE | {"partial_rotary_factor": 0.5}},
    ),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID | QWEN_EXPERTS | SHARED_EXPERT),
    "brumby": ("brumby", {"head_dim": 6, "num_attention_heads": 6, "hidden_size": 72, "switch_over_seq_len": 32}),
}
"""Two ranks can split each of these."""
GENERAL = {
    "gemma2": ("gemma2", WINDOWS | {"head_dim": 16, "tie_word_embeddings": False, "attn_logit_softcapping": None}),
    "olmoe": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
    "llama with mish": ("llama", {"hidden_act": "mish"}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention", "conv"], "tie_word_embeddings": False}),
    "mamba": ("mamba", {"max_position_embeddings": 2048, "state_size": 8, "tie_word_embeddings": False}),
    "mamba2": ("mamba2", {"state_size": 8, "num_heads": 8, "head_dim": 16, "n_groups": 2, "chunk_size": 16}),
    "rwkv": ("rwkv", {"attention_hidden_size": 64}),
    "recurrent_gemma": (
        "recurrent_gemma",
        {"lru_width": 64, "attention_window_size": 24, "tie_word_embeddings": False},
    ),
}
FAMILIES = TUNED | GENERAL
ONE_OF_EACH = [name for name in TUNED if not name.startswith("deepseek")] + ["deepseek_v3"]
"""This names one tuned model of each family that has experts, windows or recurrent layers."""


@functools.cache
def peer(name, seed=0):
    """Return transformers' own model. It has no `brumby`, so that one is the tests' quadratic form."""
    family, changes = FAMILIES[name]
    if family == "brumby":
        return random_brumby(seed, **changes)
    model = tiny.random_model(family, seed, **changes)
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith("e_score_correction_bias"):
            torch.nn.init.normal_(buffer, std=0.2)
    return model


def saved(name, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / "families" / name
    return folder if folder.exists() else tiny.save(peer(name), folder)


def expected(name, prompt, count):
    return transformers_greedy(peer(name), list(prompt), count)
