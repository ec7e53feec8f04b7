"""Qwen3.5: Qwen3-Next's layers with separate input modules, and either dense MLPs or experts throughout."""

from typing import Any

from kvrelay.models.config_fields import read_experts
from kvrelay.models.families.family import MULTIMODAL_PREFIXES, Family
from kvrelay.models.families.qwen3_next import hybrid_layer, hybrid_spec
from kvrelay.models.layers.layer import LayerLayout
from kvrelay.models.spec import ModelSpec


class Qwen35(Family):
    model_types = ("qwen3_5_text", "qwen3_5")
    architectures = ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
    prefixes = MULTIMODAL_PREFIXES

    def spec(self, config: Any) -> ModelSpec:
        return hybrid_spec(config)

    def layer(self, spec: ModelSpec, index: int) -> LayerLayout:
        return hybrid_layer(spec, index, by_key_head=False)


class Qwen35MoE(Qwen35):
    model_types = ("qwen3_5_moe_text", "qwen3_5_moe")
    architectures = ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")

    def spec(self, config: Any) -> ModelSpec:
        shared_size = config.shared_expert_intermediate_size
        experts = read_experts(config, config.num_experts, config.moe_intermediate_size, shared_size=shared_size)
        return hybrid_spec(config, mlp_size=0, experts=experts)
