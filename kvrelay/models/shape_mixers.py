"""Counts the first half of a layer, which mixes tokens: attention of some kind, or a recurrence."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvrelay.errors import ModelError
from kvrelay.models.shape_families import Config, Family


@dataclass(frozen=True)
class ConfigReader:
    config: Config

    def __call__(self, key: str, default: int | None = None) -> int:
        if (value := self.config.get(key)) is None:
            if default is None:
                raise ModelError(f"config.json lacks {key}, which planning needs")
            return default
        least = int(default != 0)
        if type(value) is not int or not least <= value < 2**31:
            raise ModelError(f"config.json has {key} = {value!r:.80}, which should be a whole number from {least}")
        return value

    def listed(self, key: str) -> list[Any] | None:
        if not isinstance(value := self.config.get(key), list | None):
            raise ModelError(f"config.json has {key} = {value!r:.80}, which should be a list")
        return value


class Mixer(NamedTuple):
    weights: int
    kv_values: int = 0
    prefill_pair_flops: int = 0
    decode_pair_flops: int = 0
    conv_state_values: int = 0
    """The last few inputs of a convolution."""
    recurrent_values: int = 0


def count_mixers(family: Family, count: ConfigReader, layers: int, width: int) -> Mixer:
    """Those of all layers together."""
    kinds = count.listed("layer_types") or []
    if family.mixer == "delta_net":
        attending = kinds.count("full_attention") if kinds else layers // count("full_attention_interval", default=4)
        mixers = {_attention(count, width, gated=True): attending, _delta_net(count, width): layers - attending}
    else:
        counters: dict[str, Callable[[ConfigReader, int], Mixer]]
        counters = {"attention": _attention, "latent": _latent_attention, "mamba": _mamba, "mamba2": _mamba2}
        mixers = {counters[family.mixer](count, width): layers}
    return Mixer._make(sum(mixer[i] * many for mixer, many in mixers.items()) for i in range(len(Mixer._fields)))


def _attention(count: ConfigReader, width: int, gated: bool = False) -> Mixer:
    heads = count("num_attention_heads")
    head_dim = count("head_dim", default=max(1, width // heads))
    queries, kv_values = heads * head_dim, 2 * count("num_key_value_heads", default=heads) * head_dim
    return Mixer(width * ((2 + gated) * queries + kv_values), kv_values, 4 * queries, 4 * queries)


def _latent_attention(count: ConfigReader, width: int) -> Mixer:
    heads, latent, query_rank = count("num_attention_heads"), count("kv_lora_rank"), count("q_lora_rank", default=0)
    plain, rotated, value = count("qk_nope_head_dim"), count("qk_rope_head_dim"), count("v_head_dim")
    queries = heads * (plain + rotated)
    weights = query_rank * (width + queries) if query_rank else width * queries
    weights += width * (latent + rotated) + latent * heads * (plain + value) + heads * value * width
    return Mixer(weights, latent + rotated, 2 * (queries + heads * value), 2 * heads * (2 * latent + rotated))


def _mamba(count: ConfigReader, width: int) -> Mixer:
    inner, state = count("intermediate_size", default=count("expand", default=2) * width), count("state_size")
    rank = -(-width // 16) if count.config.get("time_step_rank", "auto") == "auto" else count("time_step_rank")
    window = inner * count("conv_kernel")
    return Mixer(inner * (3 * width + 2 * rank + 3 * state) + window, 0, 0, 0, window, inner * state)


def _mamba2(count: ConfigReader, width: int) -> Mixer:
    inner, state = count("expand", default=2) * width, count("state_size")
    convolved = inner + 2 * count("n_groups") * state
    window = convolved * count("conv_kernel")
    return Mixer(width * (2 * inner + convolved + count("num_heads")) + window, 0, 0, 0, window, inner * state)


def _delta_net(count: ConfigReader, width: int) -> Mixer:
    heads, key_dim = count("linear_num_value_heads"), count("linear_key_head_dim")
    values = heads * count("linear_value_head_dim")
    convolved = 2 * count("linear_num_key_heads") * key_dim + values
    window = convolved * count("linear_conv_kernel_dim")
    return Mixer(width * (convolved + 2 * values + 2 * heads) + window, 0, 0, 0, window, values * key_dim)
