"""Counts the weights, cache and FLOPs of a layer's token mixer: attention, MLA, Mamba or Gated DeltaNet."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvrelay.errors import ModelError
from kvrelay.models.shape_families import Config, Family


@dataclass(frozen=True)
class ConfigReader:
    """Reads sizes from a config, and names the key of any that is missing or invalid."""

    config: Config

    def __call__(self, key: str, default: int | None = None) -> int:
        if (value := self.config.get(key)) is None:
            if default is None:
                raise ModelError(f"config.json lacks {key}, which planning needs")
            return default
        least = 0 if default == 0 else 1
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
    """The convolution's state, which is its last few inputs."""
    recurrent_values: int = 0


def count_mixers(family: Family, count: ConfigReader, layers: int, width: int) -> Mixer:
    """Return the mixers' counts, summed over all layers."""
    kinds = count.listed("layer_types") or []
    if family.mixer == "delta_net":
        attention_layers = (
            kinds.count("full_attention") if kinds else layers // count("full_attention_interval", default=4)
        )
        mixers = {
            _attention(count, width, gated=True): attention_layers,
            _delta_net(count, width): layers - attention_layers,
        }
    else:
        counters: dict[str, Callable[[ConfigReader, int], Mixer]]
        counters = {"attention": _attention, "latent": _mla, "mamba": _mamba, "mamba2": _mamba2}
        mixers = {counters[family.mixer](count, width): layers}
    return Mixer._make(
        sum(mixer[i] * layer_count for mixer, layer_count in mixers.items()) for i in range(len(Mixer._fields))
    )


def _attention(count: ConfigReader, width: int, gated: bool = False) -> Mixer:
    heads = count("num_attention_heads")
    head_dim = count("head_dim", default=max(1, width // heads))
    queries = heads * head_dim
    kv_values = 2 * count("num_key_value_heads", default=heads) * head_dim
    query_sized_matrices = 3 if gated else 2  # They are the query, the output and any output gate.
    return Mixer(width * (query_sized_matrices * queries + kv_values), kv_values, 4 * queries, 4 * queries)


def _mla(count: ConfigReader, width: int) -> Mixer:
    heads = count("num_attention_heads")
    latent = count("kv_lora_rank")
    q_lora = count("q_lora_rank", default=0)
    nope, rope, value = count("qk_nope_head_dim"), count("qk_rope_head_dim"), count("v_head_dim")
    queries = heads * (nope + rope)
    weights = q_lora * (width + queries) if q_lora else width * queries
    weights += width * (latent + rope) + latent * heads * (nope + value) + heads * value * width
    return Mixer(weights, latent + rope, 2 * (queries + heads * value), 2 * heads * (2 * latent + rope))


def _mamba(count: ConfigReader, width: int) -> Mixer:
    inner = count("intermediate_size", default=count("expand", default=2) * width)
    state = count("state_size")
    dt_rank = -(-width // 16) if count.config.get("time_step_rank", "auto") == "auto" else count("time_step_rank")
    conv_state = inner * count("conv_kernel")
    weights = inner * (3 * width + 2 * dt_rank + 3 * state) + conv_state
    return Mixer(weights, conv_state_values=conv_state, recurrent_values=inner * state)


def _mamba2(count: ConfigReader, width: int) -> Mixer:
    inner = count("expand", default=2) * width
    state = count("state_size")
    convolved = inner + 2 * count("n_groups") * state
    conv_state = convolved * count("conv_kernel")
    weights = width * (2 * inner + convolved + count("num_heads")) + conv_state
    return Mixer(weights, conv_state_values=conv_state, recurrent_values=inner * state)


def _delta_net(count: ConfigReader, width: int) -> Mixer:
    heads, key_dim = count("linear_num_value_heads"), count("linear_key_head_dim")
    values = heads * count("linear_value_head_dim")
    convolved = 2 * count("linear_num_key_heads") * key_dim + values
    conv_state = convolved * count("linear_conv_kernel_dim")
    weights = width * (convolved + 2 * values + 2 * heads) + conv_state
    return Mixer(weights, conv_state_values=conv_state, recurrent_values=values * key_dim)
