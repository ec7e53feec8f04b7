"""Qwen3-Next: gated-delta layers between layers of gated attention, and experts beside a gated shared one."""

from typing import Any

from kvrelay.errors import ModelError
from kvrelay.models.config_fields import (
    NotTunedError,
    llama_spec,
    not_one_of,
    read_head_dim,
    read_layer_types,
    read_rotary,
    require,
)
from kvrelay.models.families.family import Family
from kvrelay.models.families.qwen3_moe import read_qwen_experts
from kvrelay.models.layers.attention import AttentionLayout
from kvrelay.models.layers.gated_delta import GatedDeltaLayout
from kvrelay.models.layers.layer import LayerLayout
from kvrelay.models.layers.mlp import MlpLayout
from kvrelay.models.layers.moe import MoELayout
from kvrelay.models.spec import DeltaSpec, LayerSpec, ModelSpec

MULTIMODAL_ROPE_KEYS = ("mrope_section", "mrope_interleaved")
"""These give each frequency to one of three axes. Text has one position on all three, so they change nothing."""


class Qwen3Next(Family):
    model_types = ("qwen3_next",)
    architectures = ("Qwen3NextForCausalLM",)

    def spec(self, config: Any) -> ModelSpec:
        return hybrid_spec(config, experts=read_qwen_experts(config, config.shared_expert_intermediate_size))

    def layer(self, spec: ModelSpec, index: int) -> LayerLayout:
        return hybrid_layer(spec, index, by_key_head=True)


def hybrid_spec(config: Any, **changes: Any) -> ModelSpec:
    require(config, "hidden_act", "silu", "swish")  # The convolution has this activation too.
    delta = DeltaSpec(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
    )
    if delta.value_heads % delta.key_heads:
        raise ModelError(
            f"linear_num_key_heads ({delta.key_heads}) must divide linear_num_value_heads ({delta.value_heads})"
        )
    if delta.taps < 2:
        raise not_one_of("linear_conv_kernel_dim", delta.taps, ["2 or more"])
    if (experts := changes.get("experts")) and not experts.shared_size:
        raise not_one_of("shared_expert_intermediate_size", 0, ["1 or more"])
    kinds = read_layer_types(config, ("full_attention", "linear_attention"))
    if "full_attention" not in kinds:
        raise NotTunedError("config.json has no full_attention layer, and the tuned decoder needs one")
    return llama_spec(
        config,
        layers=tuple(LayerSpec(read_head_dim(config) ** -0.5, recurrent=kind == "linear_attention") for kind in kinds),
        rotary=read_rotary(config, may_be_partial=True, ignored_keys=MULTIMODAL_ROPE_KEYS),
        norm_offset=1.0,
        query_key_norm=True,
        gated_attention=True,
        mlp_bias=False,
        delta=delta,
        **changes,
    )


def hybrid_layer(spec: ModelSpec, index: int, by_key_head: bool) -> LayerLayout:
    assert spec.delta
    moe = MoELayout(shared="mlp.shared_expert", shared_gate="mlp.shared_expert_gate")
    return LayerLayout(
        GatedDeltaLayout(spec.delta, by_key_head) if spec.layers[index].recurrent else AttentionLayout(),
        moe if spec.has_experts(index) else MlpLayout(),
    )
