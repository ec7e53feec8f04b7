"""The layers and the small models with which the check tries experts, windows, MLA, the gated delta rule and LoRA."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvrelay.bench.gpu.random_models import SERVED_FORMATS, ModelConfig, WeightFormat
from kvrelay.kernels.interface import Activation


@dataclass(frozen=True)
class ExpertsShape:
    hidden: int
    width: int
    count: int
    router: Mapping[str, Any] = field(default_factory=dict)
    """These are fields of RouterSpec."""
    weight_format: WeightFormat | None = None
    held: int | None = None
    activation: Activation = "silu"
    has_biases: bool = False
    has_shared: bool = False


class AttentionShape(NamedTuple):
    """A layer with a window has sinks, and one without has an output gate."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None


class LatentShape(NamedTuple):
    heads: int
    fp8_cache: bool = False
    nope_dim: int = 128
    rope_dim: int = 64
    latent_dim: int = 512
    value_dim: int = 128


class FamilyShapes(NamedTuple):
    experts: Mapping[str, ExpertsShape]
    attention: Mapping[str, AttentionShape]
    latent: Mapping[str, LatentShape]
    delta: tuple[int, int, int, int]
    """The key heads, the value heads, and the size of each kind."""
    lora_ranks: tuple[int, ...]
    models: Mapping[str, ModelConfig]


DEEPSEEK_ROUTER = {"scoring": "sigmoid", "active": 8, "groups": 8, "active_groups": 4, "scores_per_group": 2}
MXFP4 = WeightFormat("mxfp4", 32)

# Every expert of a small model is active, since a near tie in a router would go each way in different dtypes.
SMALL: ModelConfig = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts_per_tok": 2,
    "vocab_size": 320,
    "max_position_embeddings": 4096,
}
WINDOWS: ModelConfig = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID: ModelConfig = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "num_experts": 2,
    "shared_expert_intermediate_size": 128,
}
DEEPSEEK: ModelConfig = {"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
MODELS: Mapping[str, ModelConfig] = {
    "gpt-oss": {**SMALL, **WINDOWS, "model_type": "gpt_oss", "num_local_experts": 2},
    "Gemma 3": {**SMALL, **WINDOWS, "model_type": "gemma3_text"},
    "Qwen3-Next": {**SMALL, **HYBRID, "model_type": "qwen3_next"},
    "DeepSeek-V3": {**SMALL, **DEEPSEEK, "model_type": "deepseek_v3", "num_key_value_heads": 4},
}

REAL = FamilyShapes(
    experts={
        "Qwen3-30B-A3B": ExpertsShape(2048, 768, 128, {"active": 8}),
        "Qwen3-30B-A3B in int4": ExpertsShape(2048, 768, 128, {"active": 8}, SERVED_FORMATS["int4"]),
        "Qwen3-Next in int8": ExpertsShape(2048, 512, 512, {"active": 10}, SERVED_FORMATS["int8"], has_shared=True),
        "gpt-oss-20b": ExpertsShape(2880, 2880, 32, {"active": 4}, MXFP4, activation="clamped_swiglu", has_biases=True),
        "an eighth of DeepSeek-V3": ExpertsShape(7168, 2048, 256, DEEPSEEK_ROUTER, WeightFormat("fp8", 128), held=32),
    },
    attention={"gpt-oss": AttentionShape(64, 8, 64, 128), "Qwen3-Next": AttentionShape(16, 2, 256, None)},
    latent={"16 heads": LatentShape(16), "128 heads": LatentShape(128), "16 heads in fp8": LatentShape(16, True)},
    delta=(16, 32, 128, 128),
    lora_ranks=(8, 16, 16, 64),
    models=MODELS,
)

SHRUNK: ModelConfig = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 32, "head_dim": 16}
SHRUNK_DELTA: ModelConfig = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "num_key_value_heads": 1}
DRY_RUN = FamilyShapes(
    experts={"tiny": ExpertsShape(64, 32, 3, {"active": 2}, MXFP4, 2, "clamped_swiglu", True, True)},
    attention={"tiny": AttentionShape(2, 1, 16, 5)},
    latent={"tiny": LatentShape(2, False, 8, 4, 16, 8)},
    delta=(1, 1, 16, 16),
    lora_ranks=(3,),
    models={"Qwen3-Next": {**MODELS["Qwen3-Next"], **SHRUNK, **SHRUNK_DELTA, "linear_num_value_heads": 1}},
)
