"""Gemma 3: windowed layers with a RoPE of their own between full ones, and norms after attention and the MLP."""

from typing import Any

from kvrelay.models.config_fields import (
    attention_layers,
    llama_spec,
    max_rope_positions,
    read_activation,
    read_required_windows,
    read_rotary,
)
from kvrelay.models.families.family import MULTIMODAL_PREFIXES, Family
from kvrelay.models.layers.attention import AttentionLayout
from kvrelay.models.layers.layer import LayerLayout
from kvrelay.models.layers.mlp import MlpLayout
from kvrelay.models.spec import ModelSpec

LAYER_TYPES = ("full_attention", "sliding_attention")


class Gemma3(Family):
    model_types = ("gemma3_text", "gemma3")
    architectures = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
    prefixes = MULTIMODAL_PREFIXES
    overflows_float16 = True

    def spec(self, config: Any) -> ModelSpec:
        # Gemma's `max_position_embeddings` already includes the RoPE scaling.
        limits = [config.max_position_embeddings, *(max_rope_positions(config, kind) for kind in LAYER_TYPES)]
        return llama_spec(
            config,
            layers=attention_layers(config, read_required_windows(config), scale=config.query_pre_attn_scalar**-0.5),
            rotary=read_rotary(config, "full_attention"),
            window_rotary=read_rotary(config, "sliding_attention"),
            rotary_settings=repr([sorted(config.rope_parameters[kind].items()) for kind in LAYER_TYPES]),
            max_positions=min(limits),
            activation=read_activation(config, "hidden_activation"),
            embedding_scale=config.hidden_size**0.5,
            norm_offset=1.0,
            query_key_norm=True,
            mlp_bias=False,
        )

    def layer(self, spec: ModelSpec, index: int) -> LayerLayout:
        return LayerLayout(
            AttentionLayout(),
            MlpLayout(norm="pre_feedforward_layernorm"),
            mixer_output_norm="post_attention_layernorm",
            mlp_output_norm="post_feedforward_layernorm",
        )
