"""Counts the bytes of a model's weights in memory, under its quantization."""

from statistics import fmean
from typing import NamedTuple

from kvrelay.models.quantization.spec import QuantizationSpec
from kvrelay.models.shape import Shape

MIXER_MODULES = ("self_attn.q_proj", "self_attn.o_proj")
MLP_MODULES = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
EXPERT_MODULES = ("mlp.experts.0.gate_proj", "mlp.experts.0.up_proj", "mlp.experts.0.down_proj")
MAX_LAYERS = 256
"""A config may claim any number of layers, so only this many are looked up."""


class WeightBytes(NamedTuple):
    total: int
    experts: int
    """This much of the total is in routed experts."""


def weight_bytes(shape: Shape, quantization: QuantizationSpec | None, value_bytes: int) -> WeightBytes:
    """Return an estimate, in which a few modules under Llama's names stand for all of their kind.

    A weight that is not quantized takes `value_bytes`.
    """
    if quantization is None:
        return WeightBytes(shape.weights * value_bytes, shape.expert_weights * value_bytes)

    def each_weight(module: str) -> float:
        scheme = quantization.scheme_of(module)
        return scheme.bytes_per_weight if scheme else value_bytes

    def mean_over_layers(modules: tuple[str, ...]) -> float:
        layers = range(min(shape.layers, MAX_LAYERS))
        return fmean(each_weight(f"model.layers.{layer}.{module}") for layer in layers for module in modules)

    untied_embedding = shape.weights - shape.mixer_weights - shape.mlp_weights - shape.output_weights
    experts = shape.expert_weights * mean_over_layers(EXPERT_MODULES)
    others = (
        shape.mixer_weights * mean_over_layers(MIXER_MODULES)
        + (shape.mlp_weights - shape.expert_weights) * mean_over_layers(MLP_MODULES)
        + shape.output_weights * each_weight("lm_head")
        + untied_embedding * each_weight("model.embed_tokens")
    )
    return WeightBytes(round(others + experts), round(experts))
