"""Qwen3-MoE: Qwen3 with a mixture of experts in some or all layers."""

from typing import Any

from kvrelay.models.config_fields import attention_layers, llama_spec, read_experts
from kvrelay.models.families.family import Family
from kvrelay.models.layers.attention import AttentionLayout
from kvrelay.models.layers.layer import LayerLayout
from kvrelay.models.layers.mlp import MlpLayout
from kvrelay.models.layers.moe import MoELayout
from kvrelay.models.spec import ModelSpec, MoESpec


class Qwen3MoE(Family):
    model_types = ("qwen3_moe",)
    architectures = ("Qwen3MoeForCausalLM",)

    def spec(self, config: Any) -> ModelSpec:
        return llama_spec(
            config,
            layers=attention_layers(config, [config.sliding_window] * config.num_hidden_layers),
            query_key_norm=True,
            mlp_bias=False,
            experts=read_qwen_experts(config),
        )

    def layer(self, spec: ModelSpec, index: int) -> LayerLayout:
        return LayerLayout(AttentionLayout(), MoELayout() if spec.has_experts(index) else MlpLayout())


def read_qwen_experts(config: Any, shared_size: int = 0) -> MoESpec | None:
    if not config.num_experts:
        return None
    dense_layers = tuple(
        index
        for index in range(config.num_hidden_layers)
        if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
    )
    return read_experts(
        config,
        config.num_experts,
        config.moe_intermediate_size,
        shared_size=shared_size,
        dense_layers=dense_layers,
        normalized=bool(config.norm_topk_prob),
    )
