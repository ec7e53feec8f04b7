"""GPT-2: learned positions, LayerNorm, and weights that are stored transposed."""

from typing import Any

from kvrelay.models.config_fields import read_activation, read_windows, refuse_window
from kvrelay.models.families.family import Family
from kvrelay.models.layers.attention import AttentionLayout
from kvrelay.models.layers.layer import LayerLayout
from kvrelay.models.layers.mlp import MlpLayout
from kvrelay.models.layers.vocabulary import VocabularyLayout
from kvrelay.models.spec import LayerSpec, ModelSpec


class Gpt2(Family):
    model_types = ("gpt2",)
    architectures = ("GPT2LMHeadModel",)
    prefixes = ("transformer.",)
    layers = "h"
    vocabulary = VocabularyLayout(embedding="wte", positions="wpe", final_norm="ln_f")

    def spec(self, config: Any) -> ModelSpec:
        refuse_window(config)
        head_dim = config.n_embd // config.n_head
        scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
        return ModelSpec(
            family="gpt2",
            vocab_size=config.vocab_size,
            max_positions=config.n_positions,
            hidden_size=config.n_embd,
            mlp_size=config.n_inner or 4 * config.n_embd,
            heads=config.n_head,
            kv_heads=config.n_head,
            head_dim=head_dim,
            layers=tuple(
                LayerSpec(scale / (index + 1) if config.scale_attn_by_inverse_layer_idx else scale, window)
                for index, window in enumerate(read_windows(config))
            ),
            activation=read_activation(config, "activation_function"),
            gated_mlp=False,
            norm_eps=config.layer_norm_epsilon,
            centered_norm=True,
            tied_embedding=config.tie_word_embeddings,
            qkv_bias=True,
            out_bias=True,
            mlp_bias=True,
            rotary=None,
        )

    def layer(self, spec: ModelSpec, index: int) -> LayerLayout:
        return LayerLayout(
            AttentionLayout(norm="ln_1", qkv="attn.c_attn", out="attn.c_proj", transposed=True),
            MlpLayout(norm="ln_2", up=["mlp.c_fc"], down="mlp.c_proj", transposed=True),
        )
