"""Says which features a tuned model cannot have, and why. None of this needs weights."""

import torch

from kvrelay.errors import SetupError
from kvrelay.models.options import ModelOptions
from kvrelay.models.quantization.config import served_quantization
from kvrelay.models.spec import ModelSpec
from kvrelay.models.tensor_parallel import valid_degrees
from kvrelay.results import PoolForm


def check_tuned_options(spec: ModelSpec, options: ModelOptions) -> None:
    served_quantization(spec.quantization, options.quantization)
    if options.enable_expert_parallel and not spec.experts:
        raise SetupError(f"enable_expert_parallel is set, but this {spec.family} model has no experts")
    if options.kv_cache_dtype == "fp8" and spec.is_recurrent and not spec.delta:
        raise SetupError(
            "kv_cache_dtype fp8 is not for power retention: its pages also hold each token's gate, "
            "which FP8 would round too coarsely"
        )
    if options.pool_form != "kv" and (reason := _unlike_plain_attention(spec)):
        raise SetupError(f"pool_form {options.pool_form} is not for this model: {reason}")


def check_degree(setting: str, degree: int, spec: ModelSpec, expert_parallel: bool) -> None:
    degrees = valid_degrees(spec, expert_parallel)
    if degree in degrees:
        return
    parts = f"{spec.heads} query heads and {spec.kv_heads} KV heads"
    if spec.delta:
        parts += f", and its {spec.delta.key_heads} key heads of linear attention"
    if spec.experts:
        parts += f", and its {spec.experts.count} experts of width {spec.experts.size}"
    raise SetupError(
        f"{setting} is {degree}, which does not divide this model's {parts}; these do: {', '.join(map(str, degrees))}"
    )


def check_pool_saves_memory(spec: ModelSpec, form: PoolForm, dtype: torch.dtype) -> None:
    kv_bytes = len(spec.layers) * 2 * spec.kv_heads * spec.head_dim * dtype.itemsize
    hidden_bytes = len(spec.layers) * spec.hidden_size * (1 if form == "hidden-fp8" else dtype.itemsize)
    if form != "kv" and hidden_bytes >= kv_bytes:
        raise SetupError(
            f"pool_form {form} would save no memory on this model: it takes {hidden_bytes:,} bytes a token, "
            f"and the KV cache takes {kv_bytes:,}"
        )


def obstacle_to_compaction(spec: ModelSpec, form: PoolForm, degree: int) -> str | None:
    if any(layer.window and layer.window < spec.max_positions for layer in spec.layers):
        return "it has layers with a sliding window"
    if reason := _unlike_plain_attention(spec):
        return reason
    if form != "kv":
        return f"--pool-form {form} keeps no keys or values"
    return "its KV heads are divided among tensor-parallel ranks" if degree > 1 else None


def _unlike_plain_attention(spec: ModelSpec) -> str | None:
    """Compaction and pools of hidden states each compute attention in their own way, which has none of these."""
    if spec.latent:
        return "its KV cache is MLA's latent, and not keys and values for each head"
    if spec.is_recurrent:
        return "it has recurrent layers"
    if spec.attention_sinks:
        return "its attention has sinks"
    if spec.gated_attention:
        return "its attention has output gates"
    return "its windowed layers have a RoPE of their own" if spec.window_rotary else None
