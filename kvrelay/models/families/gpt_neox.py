"""GPT-NeoX and Pythia: partial RoPE, LayerNorm, and an MLP that may run beside attention."""

from typing import Any

from kvrelay.models.config_fields import llama_spec, read_rotary
from kvrelay.models.families.family import Family
from kvrelay.models.layers.attention import AttentionLayout
from kvrelay.models.layers.layer import LayerLayout
from kvrelay.models.layers.mlp import MlpLayout
from kvrelay.models.layers.vocabulary import VocabularyLayout
from kvrelay.models.spec import ModelSpec


class GptNeoX(Family):
    model_types = ("gpt_neox",)
    architectures = ("GPTNeoXForCausalLM",)
    prefixes = ("gpt_neox.",)
    vocabulary = VocabularyLayout(embedding="embed_in", final_norm="final_layer_norm", head="embed_out")

    def spec(self, config: Any) -> ModelSpec:
        return llama_spec(
            config,
            kv_heads=config.num_attention_heads,
            rotary=read_rotary(config, may_be_partial=True),
            gated_mlp=False,
            mlp_bias=True,
            norm_eps=config.layer_norm_eps,
            centered_norm=True,
            parallel_residual=config.use_parallel_residual,
        )

    def layer(self, spec: ModelSpec, index: int) -> LayerLayout:
        return LayerLayout(
            AttentionLayout(qkv="attention.query_key_value", qkv_order="by head", out="attention.dense"),
            MlpLayout(up=["mlp.dense_h_to_4h"], down="mlp.dense_4h_to_h"),
        )
