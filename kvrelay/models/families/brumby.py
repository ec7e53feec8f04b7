"""Brumby: Qwen3 with power retention in place of attention. transformers does not have this family."""

from dataclasses import replace
from typing import Any

from kvrelay.errors import ModelError
from kvrelay.models.config_fields import llama_spec
from kvrelay.models.families.family import Family
from kvrelay.models.layers.layer import LayerLayout
from kvrelay.models.layers.mlp import MlpLayout
from kvrelay.models.layers.retention import RetentionLayout
from kvrelay.models.spec import ModelSpec

SUPPORTED = {"p": 2, "use_exp": False, "use_sliding_window": False}
"""`p` is the power of the dot products, and `use_exp` asks for softmax attention instead."""


class Brumby(Family):
    model_types = ("brumby",)
    architectures = ("BrumbyForCausalLM",)

    def parse(self, raw_config: dict[str, Any]) -> Any:
        return super().parse(raw_config | {"model_type": "qwen3"})

    def spec(self, config: Any) -> ModelSpec:
        for key, supported in SUPPORTED.items():
            if (value := getattr(config, key, supported)) != supported:
                raise ModelError(f"config.json has {key} = {value}, and brumby is supported only with {supported}")
        switch_over = getattr(config, "switch_over_seq_len", None)
        if not (switch_over is None or (type(switch_over) is int and switch_over >= 0)):
            raise ModelError(f"config.json has switch_over_seq_len = {switch_over!r}, which is no count of tokens")
        spec = llama_spec(config, family="brumby", query_key_norm=True, switch_over_tokens=switch_over)
        return replace(spec, layers=tuple(replace(layer, recurrent=True) for layer in spec.layers))

    def layer(self, spec: ModelSpec, index: int) -> LayerLayout:
        return LayerLayout(RetentionLayout(), MlpLayout())
