"""Counts the weights, cache and FLOPs of a layer's token mixer: attention, MLA or a recurrent layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvrelay.cache.keys import BLOCK_TOKENS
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
    """The convolution's last few inputs, where they are kept in the model's dtype."""
    recurrent_values: int = 0
    padding_values: int = 0
    """The tuned back end stores each head's recurrent state as one block, so it pads that to a multiple of 16."""
    windowed_values: int = 0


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
    elif family.mixer == "attention":
        full, windowed_layers = _attention(count, width), _windowed_layers(family, count, layers)
        mixers = {full: layers - windowed_layers, full._replace(windowed_values=full.kv_values): windowed_layers}
    else:
        counters: dict[str, Callable[[ConfigReader, int], Mixer]]
        counters = {"latent": _mla, "mamba": _mamba, "mamba2": _mamba2, "retention": _retention}
        mixers = {counters[family.mixer](count, width): layers}
    return Mixer._make(
        sum(mixer[i] * layer_count for mixer, layer_count in mixers.items()) for i in range(len(Mixer._fields))
    )


def sliding_window(family: Family, count: ConfigReader) -> int | None:
    """Return the size of the window, if the tuned back end would free what is behind it."""
    is_off = "use_sliding_window" in family.defaults and not count.config["use_sliding_window"]
    size = 0 if is_off or not family.windowed_layers else count("sliding_window", default=0)
    return size if 0 < size < count("max_position_embeddings", default=size + 1) else None


def _windowed_layers(family: Family, count: ConfigReader, layers: int) -> int:
    if sliding_window(family, count) is None:
        return 0
    if kinds := count.listed("layer_types"):
        return kinds[:layers].count("sliding_attention")
    match family.windowed_layers:
        case "from_max_window_layers":
            full_layers = count("max_window_layers", default=0)
        case "even":
            full_layers = layers // 2
        case "by_pattern":
            full_layers = layers // count("sliding_window_pattern", default=6)
        case _:
            full_layers = 0
    return max(0, layers - full_layers)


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
    key_heads, taps = count("linear_num_key_heads"), count("linear_conv_kernel_dim")
    convolved = 2 * key_heads * key_dim + values
    weights = width * (convolved + 2 * values + 2 * heads) + convolved * taps
    head_state = (values * key_dim + (taps - 1) * convolved) // key_heads
    return Mixer(weights, recurrent_values=key_heads * head_state, padding_values=key_heads * _padding(head_state))


def _retention(count: ConfigReader, width: int) -> Mixer:
    """Power retention is attention with a gate for each KV head, whose logit is kept beside a recent token's key."""
    attention, heads = _attention(count, width), count("num_attention_heads")
    kv_heads, head_dim = count("num_key_value_heads", default=heads), count("head_dim", default=max(1, width // heads))
    head_state = head_dim * (head_dim + 1) // 2 * (head_dim + 1)
    return attention._replace(
        weights=attention.weights + width * kv_heads,
        kv_values=attention.kv_values + kv_heads,
        windowed_values=attention.kv_values + kv_heads,
        recurrent_values=kv_heads * head_state,
        padding_values=kv_heads * _padding(head_state),
    )


def _padding(head_values: int) -> int:
    return -head_values % BLOCK_TOKENS
