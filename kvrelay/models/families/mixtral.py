"""Mixtral: Mistral with a mixture of experts in every layer."""

from typing import Any

from kvrelay.kernels.interface import Kernels
from kvrelay.models.config_fields import attention_layers, llama_spec, read_experts
from kvrelay.models.families.family import Family
from kvrelay.models.layers.attention import AttentionLayout
from kvrelay.models.layers.layer import LayerLayout
from kvrelay.models.layers.mixer import LayerContext
from kvrelay.models.layers.mlp import FeedForward, MlpLayout
from kvrelay.models.layers.moe import MoELayout
from kvrelay.models.spec import ModelSpec
from kvrelay.models.weights import Weights

PUBLISHED = MoELayout(
    router="block_sparse_moe.gate",
    experts="block_sparse_moe.experts",
    expert=MlpLayout(norm=None, up=["w1", "w3"], down="w2"),
)


class MixtralMoELayout(MoELayout):
    """A state_dict from transformers has the usual names, and a published checkpoint has Mixtral's own."""

    def load(self, context: LayerContext, weights: Weights, kernels: Kernels) -> FeedForward:
        if weights.checkpoint.has_module(context.prefix + PUBLISHED.router):
            return PUBLISHED.load(context, weights, kernels)
        return super().load(context, weights, kernels)


class Mixtral(Family):
    model_types = ("mixtral",)
    architectures = ("MixtralForCausalLM",)

    def spec(self, config: Any) -> ModelSpec:
        return llama_spec(
            config,
            layers=attention_layers(config, [config.sliding_window] * config.num_hidden_layers),
            qkv_bias=False,
            out_bias=False,
            mlp_bias=False,
            experts=read_experts(config, config.num_local_experts, config.intermediate_size),
        )

    def layer(self, spec: ModelSpec, index: int) -> LayerLayout:
        return LayerLayout(AttentionLayout(), MixtralMoELayout())
