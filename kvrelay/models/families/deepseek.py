"""DeepSeek-V2 and V3: multi-head latent attention, and routed experts in groups beside shared ones."""

import math
from dataclasses import replace
from typing import Any

from kvrelay.models.config_fields import llama_spec, read_experts, require
from kvrelay.models.families.family import Family
from kvrelay.models.layers.layer import LayerLayout
from kvrelay.models.layers.mla import MLALayout
from kvrelay.models.layers.mlp import MlpLayout
from kvrelay.models.layers.moe import MoELayout
from kvrelay.models.spec import LayerSpec, MLASpec, ModelSpec, MoESpec


class DeepSeekV2(Family):
    model_types = ("deepseek_v2",)
    architectures = ("DeepseekV2ForCausalLM",)

    def spec(self, config: Any) -> ModelSpec:
        require(config, "topk_method", "greedy", "group_limited_greedy")
        require(config, "scoring_func", "softmax")
        require(config, "norm_topk_prob", False, None)
        if getattr(config, "topk_method", "greedy") == "greedy":
            return _spec(config, _experts(config), interleaved=True)
        experts = _experts(config, groups=config.n_group, active_groups=config.topk_group)
        return _spec(config, experts, interleaved=True)

    def layer(self, spec: ModelSpec, index: int) -> LayerLayout:
        return _layer(spec, index, MoELayout(shared="mlp.shared_experts"))


class DeepSeekV3(Family):
    model_types = ("deepseek_v3",)
    architectures = ("DeepseekV3ForCausalLM",)

    def spec(self, config: Any) -> ModelSpec:
        require(config, "topk_method", "noaux_tc")
        require(config, "scoring_func", "sigmoid")
        experts = _experts(
            config,
            scoring="sigmoid",
            groups=config.n_group,
            active_groups=config.topk_group,
            scores_per_group=min(2, config.n_routed_experts // config.n_group),
        )
        return _spec(config, experts, interleaved=bool(config.rope_interleave))

    def layer(self, spec: ModelSpec, index: int) -> LayerLayout:
        moe = MoELayout(shared="mlp.shared_experts", choice_bias="mlp.gate.e_score_correction_bias")
        return _layer(spec, index, moe)


def _layer(spec: ModelSpec, index: int, moe: MoELayout) -> LayerLayout:
    assert spec.latent
    return LayerLayout(MLALayout(spec.latent), moe if spec.has_experts(index) else MlpLayout())


def _spec(config: Any, experts: MoESpec, interleaved: bool) -> ModelSpec:
    require(config, "attention_bias", False, None)
    require(config, "mlp_bias", False, None)
    latent = MLASpec(
        kv_lora_rank=config.kv_lora_rank,
        q_lora_rank=config.q_lora_rank,
        nope_dim=config.qk_nope_head_dim,
        rope_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        interleaved=interleaved,
    )
    spec = llama_spec(config, latent=latent, experts=experts)
    rope = config.rope_parameters
    scale = (latent.nope_dim + latent.rope_dim) ** -0.5
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2
    return replace(spec, layers=(LayerSpec(scale),) * len(spec.layers))


def _experts(config: Any, **routing: Any) -> MoESpec:
    require(config, "moe_layer_freq", 1)
    return read_experts(
        config,
        config.n_routed_experts,
        config.moe_intermediate_size,
        shared_size=(config.n_shared_experts or 0) * config.moe_intermediate_size,
        dense_layers=tuple(range(config.first_k_dense_replace)),
        normalized=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
        **routing,
    )
