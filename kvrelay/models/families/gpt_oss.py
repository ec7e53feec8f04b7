"""gpt-oss: windowed and full layers with attention sinks, and experts with biases and a clamped SwiGLU."""

from typing import Any

from kvrelay.kernels.interface import SWIGLU_ALPHA, SWIGLU_LIMIT
from kvrelay.models.config_fields import attention_layers, llama_spec, read_experts, read_required_windows, require
from kvrelay.models.families.family import Family
from kvrelay.models.layers.attention import AttentionLayout
from kvrelay.models.layers.layer import LayerLayout
from kvrelay.models.layers.moe import MoELayout
from kvrelay.models.spec import ModelSpec


class GptOss(Family):
    model_types = ("gpt_oss",)
    architectures = ("GptOssForCausalLM",)

    def spec(self, config: Any) -> ModelSpec:
        require(config, "swiglu_alpha", SWIGLU_ALPHA)
        require(config, "swiglu_limit", SWIGLU_LIMIT)
        return llama_spec(
            config,
            layers=attention_layers(config, read_required_windows(config)),
            attention_sinks=True,
            activation="clamped_swiglu",
            mlp_bias=True,
            experts=read_experts(config, config.num_local_experts, config.intermediate_size),
        )

    def layer(self, spec: ModelSpec, index: int) -> LayerLayout:
        return LayerLayout(
            AttentionLayout(),
            MoELayout(
                router="mlp.router", router_bias="mlp.router.bias", expert=None, interleaved=True, transposed=True
            ),
        )
